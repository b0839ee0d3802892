// Compiles one source for several instruction sets, and runs the widest that the CPU has.
#pragma once

#include <type_traits>

namespace jzch::cpu {

// The portable one is SSE2 on x86-64, and NEON on Arm.
enum class InstructionSet { kPortable, kAvx2, kAvx512 };

// The widest set that the CPU has, chosen as the library loads. JZCH_SIMD can limit it to portable,
// avx2 or avx512.
extern const InstructionSet kInstructionSet;

// `flatten` inlines a task's whole call tree, so that each copy is vectorised for its own target
// and no wide code is shared with a narrower one. With sanitizers that takes minutes to compile.
#ifdef JZCH_NO_FLATTEN
#define JZCH_FLATTEN __attribute__((noinline))
#else
#define JZCH_FLATTEN __attribute__((noinline, flatten))
#endif

// Put this before a loop in which no iteration writes what another reads. GCC then vectorises it
// without checks for aliasing.
#ifdef __clang__
#define JZCH_INDEPENDENT
#else
#define JZCH_INDEPENDENT _Pragma("GCC ivdep")
#endif

template <class Task>
JZCH_FLATTEN void RunPortable(const Task& task) {
  task();
}

#ifdef __x86_64__
template <class Task>
JZCH_FLATTEN __attribute__((target("avx2,fma,bmi,bmi2"))) void RunAvx2(const Task& task) {
  task();
}

template <class Task>
JZCH_FLATTEN __attribute__((target("avx512f,avx512vl,avx512bw,avx512dq,fma,bmi,bmi2"))) void
RunAvx512(const Task& task) {
  task();
}
#endif

// Calls task(), compiled for the chosen instruction set. It is never inlined into another task, so
// its callers share one copy of its code.
template <class Task>
void Vectorised(const Task& task) {
#ifdef __x86_64__
  if (kInstructionSet == InstructionSet::kAvx512) return RunAvx512(task);
  if (kInstructionSet == InstructionSet::kAvx2) return RunAvx2(task);
#endif
  RunPortable(task);
}

// As Vectorised, but calls task(lanes) with the number of floats in a register as a constant.
template <class Task>
void WithLanes(const Task& task) {
#ifdef __x86_64__
  if (kInstructionSet == InstructionSet::kAvx512) {
    return RunAvx512([&] { task(std::integral_constant<int, 16>{}); });
  }
  if (kInstructionSet == InstructionSet::kAvx2) {
    return RunAvx2([&] { task(std::integral_constant<int, 8>{}); });
  }
#endif
  RunPortable([&] { task(std::integral_constant<int, 4>{}); });
}

}  // namespace jzch::cpu
