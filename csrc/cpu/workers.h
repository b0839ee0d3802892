// Runs a kernel's tasks on borrowed threads, in the widest instruction set that the CPU has.
#pragma once

#include <cstdint>
#include <functional>

namespace jzch::cpu {

// The threads that a kernel may borrow.
struct Workers {
  int64_t threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

// True unless the CPU lacks AVX2 or the environment has JZCH_SIMD=portable.
bool UseAvx2();

// Calls task(i) for each i in [0, count), and rethrows the first exception. `work` is the number of
// ids involved: a small job is not worth waking a thread for.
void RunTasks(const Workers& workers, int64_t count, int64_t work,
              const std::function<void(int64_t)>& task);

// `flatten` inlines a task's whole call tree, so that each copy is vectorised for its own target
// and no AVX2 code is shared with the portable one. With sanitizers that takes minutes to compile.
#ifdef JZCH_NO_FLATTEN
#define JZCH_FLATTEN
#else
#define JZCH_FLATTEN __attribute__((flatten))
#endif

template <class Task>
JZCH_FLATTEN void RunPortable(const Task& task, int64_t i) {
  task(i);
}

#ifdef __x86_64__
template <class Task>
JZCH_FLATTEN __attribute__((target("avx2"))) void RunAvx2(const Task& task, int64_t i) {
  task(i);
}
#endif

template <class Task>
void ParallelFor(const Workers& workers, int64_t count, int64_t work, const Task& task) {
#ifdef __x86_64__
  if (UseAvx2()) {
    RunTasks(workers, count, work, [&](int64_t i) { RunAvx2(task, i); });
    return;
  }
#endif
  RunTasks(workers, count, work, [&](int64_t i) { RunPortable(task, i); });
}

}  // namespace jzch::cpu
