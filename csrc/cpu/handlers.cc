// The XLA FFI handlers of the CPU: check, run, report.
#include "common/faults.h"
#include "cpu/kernels.h"
#include "xla/operands.h"

namespace jzch::cpu {
namespace {

using Args = ffi::RemainingArgs;
using Rets = ffi::RemainingRets;

Workers Borrow(ffi::ThreadPool& pool) {
  return {Max<int64_t>(pool.num_threads(), 1),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

auto Binding() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets(); }

ffi::Error HandleLookup(ffi::ThreadPool pool, Args args, Rets rets, bool unseen_zeros) {
  return Guarded([&] { Lookup(Borrow(pool), Operands(args, rets).Lookup(unseen_zeros)); });
}

ffi::Error HandleLocate(ffi::ThreadPool pool, Args args, Rets rets) {
  return Guarded([&] { Locate(Borrow(pool), Operands(args, rets).Locate()); });
}

ffi::Error HandleMerge(ffi::ThreadPool pool, Args args, Rets rets, int32_t segments) {
  return Guarded([&] { Merge(Borrow(pool), Operands(args, rets).Merge(segments)); });
}

ffi::Error HandleWrite(ffi::ThreadPool pool, Args args, Rets rets, int32_t action) {
  return Guarded([&] { Write(Borrow(pool), Operands(args, rets).Write(action)); });
}

ffi::Error HandleZeros(ffi::ThreadPool pool, Args args, Rets rets) {
  return Guarded([&] {
    const Bytes out = Operands(args, rets).ReadBytes();
    Zero(Borrow(pool), out.data, out.size);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jzch_lookup, HandleLookup, Binding().Attr<bool>("unseen_zeros"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jzch_locate, HandleLocate, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jzch_merge, HandleMerge, Binding().Attr<int32_t>("segments"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jzch_write, HandleWrite, Binding().Attr<int32_t>("action"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jzch_zeros, HandleZeros, Binding());

extern "C" const char* jzch_explain(uint32_t fault) { return Explain(fault); }

// These kernels keep their working memory between calls, and want none from XLA.
extern "C" int64_t jzch_scratch_bytes(int64_t /*ids*/, int64_t /*width*/, int64_t /*segments*/) {
  return 0;
}

#pragma GCC visibility pop

}  // namespace jzch::cpu
