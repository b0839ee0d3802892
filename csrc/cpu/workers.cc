#include "cpu/workers.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace jzch::cpu {
namespace {

constexpr int64_t kWorkPerThread = 2048;

// Flushes denormals for a scope, so that a result does not depend on the mode of its thread.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(Get()) { Set(saved_ | kFlush); }
  ~FlushDenormals() { Set(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
#ifdef __x86_64__
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif
  uint64_t saved_;
};

// The tasks of one RunTasks call. The calling thread takes tasks too, and then waits only for those
// that are already running, so a busy thread pool cannot deadlock it. A pool thread that starts
// late finds no task left, and never reads `task_`, which may be gone by then.
class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t)>& task) : count_(count), task_(&task) {}

  void Help() {
    const FlushDenormals flush;
    for (int64_t i = next_++; i < count_; i = next_++) {
      try {
        (*task_)(i);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        if (!error_) error_ = std::current_exception();
      }
      ++done_;
    }
  }

  void Wait() {
    while (done_ < count_) std::this_thread::yield();
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t count_;
  const std::function<void(int64_t)>* task_;
  std::atomic<int64_t> next_{0}, done_{0};
  std::mutex mutex_;
  std::exception_ptr error_;
};

}  // namespace

void RunTasks(const Workers& workers, int64_t count, int64_t work,
              const std::function<void(int64_t)>& task) {
  const int64_t threads = std::min({workers.threads, count, work / kWorkPerThread});
  if (threads <= 1) {
    const FlushDenormals flush;
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  const auto job = std::make_shared<Job>(count, task);
  for (int64_t i = 1; i < threads; ++i) workers.schedule([job] { job->Help(); });
  job->Help();
  job->Wait();
}

}  // namespace jzch::cpu
