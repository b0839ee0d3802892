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

  static auto BindWrite() {
    return Bind()
        .template Attr<int32_t>("action")
        .template Attr<uint32_t>("eviction")
        .template Attr<uint32_t>("period")
        .template Attr<uint32_t>("admission")
        .template Attr<uint32_t>("threshold")
        .template Attr<bool>("timed");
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

  // Calls read(table). Only a call for a frozen table has the attributes `storage` and `narrow`.
  template <class Read>
  static void WithTable(Operands& operands, const ffi::Dictionary& attributes, int32_t width,
                        Read read) {
    if (attributes.contains("storage")) {
      read(operands.ReadFrozen(Attribute<int32_t>(attributes, "storage"),
                               Attribute<bool>(attributes, "narrow"), width));
    } else {
      read(operands.ReadTable(false));
    }
  }

  static ffi::Error Lookup(Context context, Args args, Rets rets, ffi::Dictionary attributes) {
    return Guarded([&] {
      Operands operands(args, rets);
      WithTable(operands, attributes, operands.PeekResultWidth(), [&](const auto& table) {
        const auto call = operands.Lookup(table, Attribute<bool>(attributes, "unseen_zeros"),
                                          Attribute<bool>(attributes, "alone"));
        Backend::Lookup(context, call, operands.ReadBytes());
      });
    });
  }

  // A backend need not have this kernel, and so exports it itself.
  static ffi::Error Search(Context context, Args args, Rets rets, ffi::Dictionary attributes) {
    return Guarded([&] {
      Operands operands(args, rets);
      WithTable(operands, attributes, operands.PeekQueryWidth(), [&](const auto& table) {
        Backend::Search(context, operands.Search(table, Attribute<int32_t>(attributes, "member"),
                                                 Attribute<bool>(attributes, "alone")));
      });
    });
  }

  static ffi::Error Locate(Context context, Args args, Rets rets, bool for_fetch) {
    return Guarded([&] { Backend::Locate(context, Operands(args, rets).Locate(for_fetch)); });
  }

  static ffi::Error Merge(Context context, Args args, Rets rets, int32_t segments) {
    return Guarded([&] {
      Operands operands(args, rets);
      const MergeCall call = operands.Merge(segments);
      Backend::Merge(context, call, operands.ReadBytes());
    });
  }

  template <bool kLent>
  static ffi::Error Write(Context context, Args args, Rets rets, int32_t action, uint32_t eviction,
                          uint32_t period, uint32_t admission, uint32_t threshold, bool timed) {
    return Guarded([&] {
      Operands operands(args, rets);
      const WriteCall call =
          operands.Write(action, {eviction, period, admission, threshold}, timed, kLent);
      Backend::Write(context, call, operands.ReadBytes());
    });
  }

  static ffi::Error Move(Context context, Args args, Rets rets, bool puts) {
    return Guarded([&] { Backend::Move(context, Operands(args, rets).Move(puts)); });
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

// Defines everything that jzch/ffi/_library.py loads.
#define JZCH_DEFINE_LIBRARY(Backend)                                                           \
  JZCH_HANDLER(jzch_initialize, Backend, Initialize, BindInitialize())                         \
  JZCH_HANDLER(jzch_lookup, Backend, Lookup, Bind().Attrs())                                   \
  JZCH_HANDLER(jzch_locate, Backend, Locate, Bind().Attr<bool>("for_fetch"))                   \
  JZCH_HANDLER(jzch_merge, Backend, Merge, Bind().Attr<int32_t>("segments"))                   \
  JZCH_HANDLER(jzch_write, Backend, Write<false>, BindWrite())                                 \
  JZCH_HANDLER(jzch_write_lent, Backend, Write<true>, BindWrite())                             \
  JZCH_EXPORT XLA_FFI_Error* jzch_hold(XLA_FFI_CallFrame* frame) { return jzch::Hold(frame); } \
  JZCH_HANDLER(jzch_move, Backend, Move, Bind().Attr<bool>("puts"))                            \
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
