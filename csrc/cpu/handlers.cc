// The CPU kernels as a backend of xla/handlers.h.
#include "xla/handlers.h"

#include "cpu/kernels.h"

namespace jzch::cpu {

struct Backend {
  using Context = ffi::ThreadPool;
  using ContextTag = ffi::ThreadPool;
  static constexpr bool kCapturable = false;

  static Workers Borrow(Context& pool) {
    return {Max<int64_t>(pool.num_threads(), 1),
            [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  }

  static void Initialize() {}
  static void Locate(Context& pool, const LocateCall& call) { cpu::Locate(Borrow(pool), call); }
  static void Move(Context& pool, const MoveCall& call) { cpu::Move(Borrow(pool), call); }
  static void Zero(Context& pool, Bytes buffer) { cpu::Zero(Borrow(pool), buffer); }

  // These kernels keep their working memory between calls, and want none from XLA.
  static int64_t ScratchBytes(int64_t /*ids*/, int64_t /*width*/, int64_t /*segments*/) {
    return 0;
  }
  static int64_t LookupScratchBytes(int64_t /*ids*/, int64_t /*width*/, int64_t /*bags*/,
                                    bool /*jagged*/) {
    return 0;
  }
  static int64_t StagingScratchBytes(int64_t /*ids*/, int64_t /*rows*/, int64_t /*row_bytes*/) {
    return 0;
  }
  template <class Call>
  static void Lookup(Context& pool, const Call& call, Bytes /*scratch*/) {
    cpu::Lookup(Borrow(pool), call);
  }
  template <class Call>
  static void Search(Context& pool, const Call& call) {
    cpu::Search(Borrow(pool), call);
  }
  static void Merge(Context& pool, const MergeCall& call, Bytes /*scratch*/) {
    cpu::Merge(Borrow(pool), call);
  }
  static void Write(Context& pool, const std::vector<WriteCall>& calls, Bytes /*scratch*/) {
    cpu::Write(Borrow(pool), calls);
  }
};

}  // namespace jzch::cpu

JZCH_DEFINE_LIBRARY(jzch::cpu::Backend)
JZCH_HANDLER(jzch_search, jzch::cpu::Backend, Search, BindRead().Attr<int32_t>("table_index"))

// Tells the tests which instruction set is in use, by its name in JZCH_SIMD.
JZCH_EXPORT const char* jzch_instruction_set() {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512"};
  return kNames[static_cast<int>(jzch::cpu::kInstructionSet)];
}
