// The XLA FFI handlers, and the rest of what a kernel library exports: check, run, report.
//
// A Backend has a static function for each kernel, which takes the Context that XLA gives for the
// backend's ContextTag.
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

  static ffi::Error Lookup(Context context, Args args, Rets rets, ffi::Dictionary attributes) {
    return Guarded([&] {
      const auto look_up = [&](auto stored) {
        Operands operands(args, rets);
        auto call = operands.Lookup<decltype(stored)>(Structs<StackSettings>(attributes, "stacks"),
                                                      Structs<Feature>(attributes, "features"),
                                                      Attribute<uint32_t>(attributes, "inputs"),
                                                      Attribute<bool>(attributes, "records"));
        call.unseen_zeros = Attribute<bool>(attributes, "unseen_zeros");
        call.alone = Attribute<bool>(attributes, "alone");
        Backend::Lookup(context, call, operands.ReadBytes());
      };
      Attribute<bool>(attributes, "frozen") ? look_up(FrozenTable{}) : look_up(Table{});
    });
  }

  // A backend need not have this kernel, and so exports it itself.
  static ffi::Error Search(Context context, Args args, Rets rets, ffi::Dictionary attributes) {
    return Guarded([&] {
      Operands operands(args, rets);
      const auto search = [&](const auto& table) {
        Backend::Search(context, operands.Search(table, Attribute<int32_t>(attributes, "member"),
                                                 Attribute<bool>(attributes, "alone")));
      };
      if (!Attribute<bool>(attributes, "frozen")) return search(operands.ReadTable(false));
      const Span<StackSettings> stacks = Structs<StackSettings>(attributes, "stacks");
      Require(stacks.size() == 1, "stacks", "must describe one");
      search(operands.ReadFrozen(stacks[0]));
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

  // Any operands after the stacks' are the tokens of earlier reads, which only order the call.
  template <Operation kOperation>
  static ffi::Error Write(Context context, Args args, Rets rets, ffi::Dictionary attributes) {
    return Guarded([&] {
      Operands operands(args, rets);
      std::vector<WriteCall> calls;
      for (const WriteSettings& settings : Structs<WriteSettings>(attributes, "stacks")) {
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

// Does nothing, but XLA believes that it overwrites its first operand. It is not capturable, since
// it would be an empty graph.
inline XLA_FFI_Error* Hold(XLA_FFI_CallFrame* frame) {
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

#define JZCH_WRITE_HANDLER(symbol, Backend, operation) \
  JZCH_HANDLER(symbol, Backend, Write<jzch::Operation::operation>, Bind().Attrs())

// Defines everything that jzch/ffi/_library.py loads. A call's scratch memory is the sum of what
// its stacks need, or for a lookup its features.
#define JZCH_DEFINE_LIBRARY(Backend)                                                           \
  JZCH_HANDLER(jzch_initialize, Backend, Initialize, BindInitialize())                         \
  JZCH_HANDLER(jzch_lookup, Backend, Lookup, Bind().Attrs())                                   \
  JZCH_HANDLER(jzch_locate, Backend, Locate, Bind().Attr<bool>("for_fetch"))                   \
  JZCH_HANDLER(jzch_merge, Backend, Merge,                                                     \
               Bind().Attr<int32_t>("segments").Attr<int32_t>("width"))                        \
  JZCH_WRITE_HANDLER(jzch_update, Backend, kUpdate)                                            \
  JZCH_WRITE_HANDLER(jzch_admit, Backend, kAdmit)                                              \
  JZCH_WRITE_HANDLER(jzch_train, Backend, kTrain)                                              \
  JZCH_WRITE_HANDLER(jzch_prepare, Backend, kPrepare)                                          \
  JZCH_WRITE_HANDLER(jzch_assign, Backend, kAssign)                                            \
  JZCH_WRITE_HANDLER(jzch_erase, Backend, kErase)                                              \
  JZCH_WRITE_HANDLER(jzch_put, Backend, kPut)                                                  \
  JZCH_WRITE_HANDLER(jzch_audit, Backend, kAudit)                                              \
  JZCH_EXPORT XLA_FFI_Error* jzch_hold(XLA_FFI_CallFrame* frame) { return jzch::Hold(frame); } \
  JZCH_HANDLER(jzch_move, Backend, Move, Bind().Attr<bool>("puts").Attr<bool>("is_state"))     \
  JZCH_HANDLER(jzch_zeros, Backend, Zeros, Bind())                                             \
  JZCH_EXPORT int32_t jzch_ffi_major() { return XLA_FFI_API_MAJOR; }                           \
  JZCH_EXPORT int32_t jzch_ffi_minor() { return XLA_FFI_API_MINOR; }                           \
  JZCH_EXPORT const char* jzch_explain(uint32_t fault) { return jzch::Explain(fault); }        \
  JZCH_EXPORT int64_t jzch_scratch_bytes(int64_t ids, int64_t width, int64_t segments) {       \
    return Backend::ScratchBytes(ids, width, segments);                                        \
  }                                                                                            \
  JZCH_EXPORT int64_t jzch_lookup_scratch_bytes(int64_t ids, int64_t width, int64_t bags,      \
                                                int64_t jagged) {                              \
    return Backend::LookupScratchBytes(ids, width, bags, jagged != 0);                         \
  }
