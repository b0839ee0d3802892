#include "fiber.h"

#include <sys/mman.h>

#include <new>

#include "asan.h"

#if !defined(__x86_64__) || !defined(__linux__)
#error "The emulation switches stacks only on x86-64 Linux."
#endif

// Pushes the callee-saved registers, stores the stack pointer in `from`, and undoes that on the
// stack `to`. A new stack returns into Fiber::Main, which takes `fiber` as its argument.
extern "C" void jzch_switch_stacks(emulation::Fiber* fiber, void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden jzch_switch_stacks
  .globl jzch_switch_stacks
  .type jzch_switch_stacks, @function
jzch_switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rsi)
  mov %rdx, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

namespace emulation {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;
constexpr size_t kGuardBytes = 4096;

}  // namespace

Fiber::Fiber() {
  void* memory =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE) != 0) throw std::bad_alloc();
  stack_ = static_cast<char*>(memory);
  // Six registers, Main, and a null return address for it.
  void** frame = reinterpret_cast<void**>(stack_ + kStackBytes) - 8;
  frame[6] = reinterpret_cast<void*>(&Main);
  own_pointer_ = static_cast<void*>(frame);
}

Fiber::~Fiber() { munmap(stack_, kStackBytes); }

void Fiber::Resume() {
  [[maybe_unused]] void* saved = nullptr;
  UNDER_ASAN(__sanitizer_start_switch_fiber(&saved, stack_, kStackBytes));
  jzch_switch_stacks(this, &caller_pointer_, own_pointer_);
  UNDER_ASAN(__sanitizer_finish_switch_fiber(saved, nullptr, nullptr));
}

void Fiber::Pause() {
  [[maybe_unused]] void* saved = nullptr;
  UNDER_ASAN(__sanitizer_start_switch_fiber(&saved, caller_stack_, caller_size_));
  jzch_switch_stacks(this, &own_pointer_, caller_pointer_);
  UNDER_ASAN(__sanitizer_finish_switch_fiber(saved, &caller_stack_, &caller_size_));
}

void Fiber::Main(Fiber* fiber) {
  UNDER_ASAN(__sanitizer_finish_switch_fiber(nullptr, &fiber->caller_stack_, &fiber->caller_size_));
  for (;;) {
    fiber->task_();
    fiber->task_ = nullptr;
    fiber->Pause();
  }
}

}  // namespace emulation
