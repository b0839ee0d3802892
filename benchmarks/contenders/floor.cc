// The memory traffic of a step and nothing else: no hashing, no merging and no optimizer.
// floor.py compiles it for this machine, with -DWIDTH for the floats in a row.

#include <pthread.h>
#include <sched.h>

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <vector>

namespace {

constexpr int64_t kWidth = WIDTH;
constexpr int64_t kPrefetchDistance = 16;  // The number of rows being prefetched at a time.
constexpr int64_t kFloatsInLine = 16;

void Prefetch(const float* row) {
  for (int64_t i = 0; i < kWidth; i += kFloatsInLine) __builtin_prefetch(row + i);
  // Without this, GCC finds that a loop of prefetches has no effect, and deletes it.
  asm volatile("");
}

void Add(const float* __restrict from, float* __restrict to) {
  for (int64_t i = 0; i < kWidth; ++i) to[i] += from[i];
}

// Starts a thread on the n-th of the other cores. Linux may otherwise leave it on its parent's.
pthread_t Start([[maybe_unused]] int64_t n, std::function<void()>& task) {
  pthread_attr_t options;
  pthread_attr_init(&options);
#ifdef __linux__
  cpu_set_t allowed, one;
  sched_getaffinity(0, sizeof allowed, &allowed);
  CPU_CLR(sched_getcpu(), &allowed);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &allowed) || --n != 0) continue;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    pthread_attr_setaffinity_np(&options, sizeof one, &one);
  }
#endif
  const auto run = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  pthread_t thread;
  if (pthread_create(&thread, &options, run, &task) != 0) std::abort();
  pthread_attr_destroy(&options);
  return thread;
}

template <typename Task>
void OnThreads(int64_t count, Task task) {
  std::vector<std::function<void()>> tasks(count);
  std::vector<pthread_t> others;
  for (int64_t n = 1; n < count; ++n) others.push_back(Start(n, tasks[n] = [=] { task(n); }));
  task(0);
  for (const pthread_t other : others) pthread_join(other, nullptr);
}

}  // namespace

// Sums each bag's rows. A thread takes a run of bags.
extern "C" void Gather(int64_t threads, const float* table, const int32_t* rows, int64_t bags,
                       int64_t bag_size, float* output) {
  OnThreads(threads, [=](int64_t thread) {
    const int64_t first = bags * thread / threads, last = bags * (thread + 1) / threads;
    for (int64_t bag = first; bag < last; ++bag) {
      float sum[kWidth] = {};
      for (int64_t i = bag * bag_size; i < (bag + 1) * bag_size; ++i) {
        if (i + kPrefetchDistance < last * bag_size) {
          Prefetch(table + rows[i + kPrefetchDistance] * kWidth);
        }
        Add(table + rows[i] * kWidth, sum);
      }
      for (int64_t i = 0; i < kWidth; ++i) output[bag * kWidth + i] = sum[i];
    }
  });
}

// Adds `values[bags[i]]` to row `rows[i]`. Thread t takes the entries from starts[t] to
// starts[t + 1], and no row is in two such runs.
extern "C" void Scatter(int64_t threads, float* table, const int32_t* rows, const int32_t* bags,
                        const int64_t* starts, const float* values) {
  OnThreads(threads, [=](int64_t thread) {
    const int64_t last = starts[thread + 1];
    for (int64_t i = starts[thread]; i < last; ++i) {
      if (i + kPrefetchDistance < last) Prefetch(table + rows[i + kPrefetchDistance] * kWidth);
      Add(values + bags[i] * kWidth, table + rows[i] * kWidth);
    }
  });
}
