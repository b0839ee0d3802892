// The entry points of a kernel library: the XLA FFI handlers, and the other functions that Python
// loads. A handler has operands.h check its operands and build a call struct, gives that to the
// backend, and returns any exception as an XLA error.
//
// A Backend has a static function for each kernel, which takes the Context that XLA gives for the
// backend's ContextTag. The backends are in cpu/handlers.cc and cuda/backend.h.
//
// To follow a lookup, read Handlers::Lookup, LookupCall in common/features.h, and then
// cpu/lookup.cc or cuda/lookup.cu. To follow an update, read Handlers::Write, WriteCall in
// common/calls.h, and then cpu/write.cc or cuda/write.cu.
#pragma once

#include "common/faults.h"
#include "xla/operands.h"

namespace jzch {

template <class Backend>
struct Handlers {
  using Context = typename Backend::Context;
  using Args = ffi::RemainingArgs;
  using Rets = ffi::RemainingRets;

  static auto BindInitialize() { return ffi::Ffi::BindInitialize(); }

  static auto Bind() {
    return ffi::Ffi::Bind().Ctx<typename Backend::ContextTag>().RemainingArgs().RemainingRets();
  }

  // Binds the attributes that a lookup and a search share.
  static auto BindRead() {
    return Bind().template Attr<Words>("stacks").template Attr<bool>("frozen").template Attr<bool>(
        "alone");
  }

  // XLA may record a capturable handler's launches in a command buffer, and replay them.
  template <class Binding, class Function>
  static ffi::Ffi* Finish(Binding binding, Function function) {
    if (Backend::kCapturable) {
      return binding.To(function, {ffi::Traits::kCmdBufferCompatible}).release();
    }
    return binding.To(function).release();
  }

  // XLA runs this stage for every call of a program before it runs any of them, or any collective.
  static ffi::Error Initialize() { return Guarded(Backend::Initialize); }

  // Reads and pools every feature of a collection. `stacks` has a StackSettings for each stack, and
  // `features` a Feature for each feature. `inputs` is a bit mask of the input arrays that are
  // given, and `records` asks for the results that a gradient needs.
  static ffi::Error Lookup(Context context, Args args, Rets rets, Words stacks, bool frozen,
                           bool alone, Words features, uint32_t inputs, bool records,
                           bool unseen_zeros) {
    return Guarded([&] {
      const auto look_up = [&](auto stored) {
        Operands operands(args, rets);
        auto call = operands.Lookup<decltype(stored)>(Structs<StackSettings>(stacks, "stacks"),
                                                      Structs<Feature>(features, "features"),
                                                      inputs, records);
        call.unseen_zeros = unseen_zeros;
        call.alone = alone;
        Backend::Lookup(context, call, operands.ReadBytes());
      };
      frozen ? look_up(FrozenTable{}) : look_up(Table{});
    });
  }

  // Not every backend has this kernel, so JZCH_DEFINE_LIBRARY leaves it to the backend to export.
  static ffi::Error Search(Context context, Args args, Rets rets, Words stacks, bool frozen,
                           bool alone, int32_t table_index) {
    return Guarded([&] {
      Operands operands(args, rets);
      const auto search = [&](const auto& table) {
        Backend::Search(context, operands.Search(table, table_index, alone));
      };
      if (!frozen) return search(operands.ReadTable(false));
      const Span<StackSettings> settings = Structs<StackSettings>(stacks, "stacks");
      Require(settings.size() == 1, "stacks", "must describe one");
      search(operands.ReadFrozen(settings[0]));
    });
  }

  static ffi::Error Locate(Context context, Args args, Rets rets, bool for_fetch) {
    return Guarded([&] { Backend::Locate(context, Operands(args, rets).Locate(for_fetch)); });
  }

  static ffi::Error Merge(Context context, Args args, Rets rets, int32_t segments, int32_t width) {
    return Guarded([&] {
      Operands operands(args, rets);
      const MergeCall call = operands.Merge(segments, width);
      Backend::Merge(context, call, operands.ReadBytes());
    });
  }

  // Runs one operation, such as an optimizer's update, in place on one or more stacks. `stacks` has
  // a WriteSettings for each. Any operands after those of the stacks are the tokens of earlier
  // reads. They are not read, and only make XLA run those reads first.
  template <Operation kOperation>
  static ffi::Error Write(Context context, Args args, Rets rets, Words stacks) {
    return Guarded([&] {
      Operands operands(args, rets);
      std::vector<WriteCall> calls;
      for (const WriteSettings& settings : Structs<WriteSettings>(stacks, "stacks")) {
        calls.push_back(operands.Write(kOperation, settings));
      }
      Backend::Write(context, calls, operands.ReadBytes());
    });
  }

  static ffi::Error Move(Context context, Args args, Rets rets, bool puts, bool is_state) {
    return Guarded([&] { Backend::Move(context, Operands(args, rets).Move(puts, is_state)); });
  }

  static ffi::Error Zeros(Context context, Args args, Rets rets) {
    return Guarded([&] { Backend::Zero(context, Operands(args, rets).ReadBytes()); });
  }
};

// This handler does nothing, but XLA believes that it overwrites its first operand. `call_in_place`
// in jzch/ffi/_calls.py puts one on each side of a kernel that writes to an unaliased array. It is
// not marked as capturable, since it would make an empty graph.
inline XLA_FFI_Error* NoOp(XLA_FFI_CallFrame* frame) {
  const auto nothing = [](ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); };
  static const auto* handler =
      ffi::Ffi::Bind().RemainingArgs().RemainingRets().To(nothing).release();
  return handler->Call(frame);
}

}  // namespace jzch

// NOLINTBEGIN(bugprone-macro-parentheses)
#define JZCH_HANDLER(symbol, Backend, function, binding)                                  \
  JZCH_EXPORT XLA_FFI_Error* symbol(XLA_FFI_CallFrame* frame) {                           \
    using Handlers = jzch::Handlers<Backend>;                                             \
    static const auto* handler = Handlers::Finish(Handlers::binding, Handlers::function); \
    return handler->Call(frame);                                                          \
  }
// NOLINTEND(bugprone-macro-parentheses)

#define JZCH_WRITE_HANDLER(symbol, Backend, operation)             \
  JZCH_HANDLER(symbol, Backend, Write<jzch::Operation::operation>, \
               Bind().Attr<jzch::Words>("stacks"))

// Defines everything that jzch/ffi/_library.py loads. Python sizes a call's scratch memory with the
// last three functions. For a write it sums over the stacks. For a lookup it sums over the
// features, and over the stacks that are in host memory.
#define JZCH_DEFINE_LIBRARY(Backend)                                                             \
  JZCH_HANDLER(jzch_initialize, Backend, Initialize, BindInitialize())                           \
  JZCH_HANDLER(jzch_lookup, Backend, Lookup,                                                     \
               BindRead()                                                                        \
                   .Attr<jzch::Words>("features")                                                \
                   .Attr<uint32_t>("inputs")                                                     \
                   .Attr<bool>("records")                                                        \
                   .Attr<bool>("unseen_zeros"))                                                  \
  JZCH_HANDLER(jzch_locate, Backend, Locate, Bind().Attr<bool>("for_fetch"))                     \
  JZCH_HANDLER(jzch_merge, Backend, Merge,                                                       \
               Bind().Attr<int32_t>("segments").Attr<int32_t>("width"))                          \
  JZCH_WRITE_HANDLER(jzch_update, Backend, kUpdate)                                              \
  JZCH_WRITE_HANDLER(jzch_admit, Backend, kAdmit)                                                \
  JZCH_WRITE_HANDLER(jzch_train, Backend, kTrain)                                                \
  JZCH_WRITE_HANDLER(jzch_prepare, Backend, kPrepare)                                            \
  JZCH_WRITE_HANDLER(jzch_assign, Backend, kAssign)                                              \
  JZCH_WRITE_HANDLER(jzch_erase, Backend, kErase)                                                \
  JZCH_WRITE_HANDLER(jzch_put, Backend, kPut)                                                    \
  JZCH_WRITE_HANDLER(jzch_audit, Backend, kAudit)                                                \
  JZCH_EXPORT XLA_FFI_Error* jzch_hold(XLA_FFI_CallFrame* frame) { return jzch::NoOp(frame); }   \
  JZCH_HANDLER(jzch_move, Backend, Move, Bind().Attr<bool>("puts").Attr<bool>("is_state"))       \
  JZCH_HANDLER(jzch_zeros, Backend, Zeros, Bind())                                               \
  JZCH_EXPORT int32_t jzch_ffi_major() { return XLA_FFI_API_MAJOR; }                             \
  JZCH_EXPORT int32_t jzch_ffi_minor() { return XLA_FFI_API_MINOR; }                             \
  JZCH_EXPORT const char* jzch_explain(uint32_t fault) { return jzch::Explain(fault); }          \
  JZCH_EXPORT int64_t jzch_scratch_bytes(int64_t ids, int64_t width, int64_t segments) {         \
    return Backend::ScratchBytes(ids, width, segments);                                          \
  }                                                                                              \
  JZCH_EXPORT int64_t jzch_lookup_scratch_bytes(int64_t ids, int64_t width, int64_t bags,        \
                                                int64_t jagged) {                                \
    return Backend::LookupScratchBytes(ids, width, bags, jagged != 0);                           \
  }                                                                                              \
  JZCH_EXPORT int64_t jzch_staging_scratch_bytes(int64_t ids, int64_t rows, int64_t row_bytes) { \
    return Backend::StagingScratchBytes(ids, rows, row_bytes);                                   \
  }
