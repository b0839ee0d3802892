// The CUDA kernels as a backend for the CPU platform. Results and scratch start out poisoned.
#include "xla/handlers.h"

#include "asan.h"
#include "cuda/kernels.h"

namespace jzch {
namespace {

using emulation::XlaStream;

template <class T>
void Poison(T* data, int64_t count) {
  if (count > 0) memset(data, emulation::kPoison, count * sizeof(T));
}

// Takes the red zones away again before XLA reuses the memory.
class Scratch {
 public:
  explicit Scratch(Bytes bytes) : bytes_(bytes) { Poison(data(), bytes_.size); }
  ~Scratch() { UNDER_ASAN(__asan_unpoison_memory_region(data(), bytes_.size)); }
  Bytes bytes() const { return bytes_; }

 private:
  char* data() const { return static_cast<char*>(bytes_.data); }

  Bytes bytes_;
};

struct Backend {
  using Context = ffi::ThreadPool;
  using ContextTag = ffi::ThreadPool;
  static constexpr bool kCapturable = false;
  static constexpr auto ScratchBytes = cuda::ScratchBytes;
  static constexpr auto LookupScratchBytes = cuda::LookupScratchBytes;
  static constexpr auto StagingScratchBytes = cuda::StagingScratchBytes;
  static constexpr auto Initialize = cuda::Initialize;

  template <class Stored>
  static void Lookup(Context& /*pool*/, const LookupCall<Stored>& call, Bytes scratch) {
    for (const Feature& feature : call.features) {
      const auto& [table, records] = call.stacks[feature.stack];
      const auto poison = [&](auto* words) {
        if (words != nullptr) Poison(words + feature.first_entry, feature.size);
      };
      for (int32_t* numbers : {records.rows, records.table_ids, records.bag_ids}) poison(numbers);
      for (uint32_t* words : {records.low, records.high}) poison(words);
      poison(records.scales);
      for (int32_t bag = 0; bag < feature.bags; ++bag) {
        const int32_t place = feature.PlaceOf(bag);
        call.out.bf16 ? Poison(call.out.template at<uint16_t>(place), table.width)
                      : Poison(call.out.template at<float>(place), table.width);
      }
    }
    Poison(call.token, 2);
    cuda::Lookup(XlaStream(), call, Scratch(scratch).bytes());
  }

  static void Locate(Context& /*pool*/, const LocateCall& call) {
    Poison(call.rows, call.batch.size);
    Poison(call.token, 2);
    cuda::Locate(XlaStream(), call);
  }

  static void Merge(Context& /*pool*/, const MergeCall& call, Bytes scratch) {
    const int64_t size = call.batch.size;
    for (uint32_t* words : {call.low, call.high}) Poison(words, size);
    for (int32_t* numbers : {call.table_ids, call.segments, call.inverse}) Poison(numbers, size);
    Poison(call.hashes, 2 * size);
    Poison(call.sums, int64_t{call.sum_count} * call.width);
    cuda::Merge(XlaStream(), call, Scratch(scratch).bytes());
  }

  static void Write(Context& /*pool*/, const std::vector<WriteCall>& calls, Bytes scratch) {
    Initialize();  // XLA has no such stage on the CPU.
    cuda::Write(XlaStream(), calls, Scratch(scratch).bytes());
  }

  static void Move(Context& /*pool*/, const MoveCall& call) {
    if (!call.puts) Poison(call.block, call.size * call.row_bytes);
    cuda::Move(XlaStream(), call);
  }

  static void Zero(Context& /*pool*/, Bytes buffer) {
    Poison(static_cast<char*>(buffer.data), buffer.size);
    cuda::Zero(XlaStream(), buffer);
  }
};

}  // namespace
}  // namespace jzch

JZCH_DEFINE_LIBRARY(jzch::Backend)
