// Runs a kernel's tasks on the calling thread and on threads that it borrows from XLA's pool.
#pragma once

#include <cstdint>
#include <functional>

#include "cpu/simd.h"

namespace jzch::cpu {

// The threads that a kernel may borrow.
struct Workers {
  int64_t threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

// Calls task(i) for each i in [0, count), and rethrows the first exception. `work` is the number of
// ids involved: a small job is not worth waking a thread for.
void RunTasks(const Workers& workers, int64_t count, int64_t work,
              const std::function<void(int64_t)>& task);

// As RunTasks, with each task compiled for the widest instruction set. See simd.h.
template <class Task>
void ParallelFor(const Workers& workers, int64_t count, int64_t work, const Task& task) {
  RunTasks(workers, count, work, [&](int64_t i) { Vectorised([&] { task(i); }); });
}

}  // namespace jzch::cpu
