#include "device.h"

#include <link.h>
#include <xmmintrin.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "asan.h"
#include "common/hash.h"
#include "fiber.h"

namespace emulation {
namespace {

#ifdef JZCH_BLOCKS_ON_THREADS
constexpr bool kBlocksOnThreads = true;
#else
constexpr bool kBlocksOnThreads = false;
#endif

class Scheduler;

// The library's only thread-local variable that is not a kernel's shared memory.
thread_local Scheduler* running = nullptr;

struct Span {
  char* data;
  size_t size;
};

// The library's thread-local storage in the calling thread.
Span SharedMemory() {
  Span span{reinterpret_cast<char*>(&running), 0};
  const auto visit = [](dl_phdr_info* module, size_t /*size*/, void* result) {
    Span& found = *static_cast<Span*>(result);
    char* data = static_cast<char*>(module->dlpi_tls_data);
    for (int i = 0; data != nullptr && i < module->dlpi_phnum; ++i) {
      const auto& header = module->dlpi_phdr[i];
      if (header.p_type == PT_TLS && data <= found.data && found.data < data + header.p_memsz) {
        found = {data, header.p_memsz};
        return 1;
      }
    }
    return 0;
  };
  if (dl_iterate_phdr(visit, &span) == 0) Fail("shared memory was not found");
  return span;
}

class Scheduler {
 public:
  const Position& here() const { return here_; }

  void RunBlock(const Position& block, uint64_t seed, const std::function<void()>& kernel) {
    kernel_ = &kernel;
    here_ = block;
    random_.seed(seed % std::minstd_rand::modulus);
    threads_.resize(block.threads);
    waiting_.assign((block.threads + kWarpSize - 1) / kWarpSize, 0);
    const Span shared = SharedMemory();
    memset(shared.data, kPoison, shared.size);
    constexpr unsigned kFlushDenormals = 0x8040;  // As nvcc's --ftz.
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | kFlushDenormals);
    running = this;
    RunThreads();
    running = nullptr;
    _mm_setcsr(mode);
  }

  void Yield() {
    ready_.push_back(here_.thread);
    Pause();
  }

  void SyncBlock(const char* file, int line) {
    if (!at_barrier_.empty() && (line != line_ || strcmp(file, file_) != 0)) {
      Fail("divergent barriers, at %s:%d and %s:%d", file_, line_, file, line);
    }
    file_ = file;
    line_ = line;
    at_barrier_.push_back(here_.thread);
    if (at_barrier_.size() == here_.threads) ready_.swap(at_barrier_);
    Pause();
  }

  uint64_t SyncWarp(WarpOp op, unsigned mask, uint64_t value, unsigned source) {
    const unsigned lane = here_.thread % kWarpSize;
    if ((mask >> lane & 1) == 0) Fail("mask %08x omits the calling lane %u", mask, lane);
    if ((mask >> source & 1) == 0) Fail("source lane %u is outside mask %08x", source, mask);
    Thread& own = threads_[here_.thread];
    own = {own.fiber, op, mask, source, value, 0};
    unsigned& waiting = waiting_[here_.thread / kWarpSize];
    waiting |= 1U << lane;
    if ((waiting & mask) == mask && Exchange(op, mask, here_.thread - lane)) waiting &= ~mask;
    Pause();
    return own.result;
  }

 private:
  struct Thread {
    Fiber* fiber;  // Null unless the thread has started and not ended.
    WarpOp op;
    unsigned mask, source;
    uint64_t value, result;
  };

  void Pause() { threads_[here_.thread].fiber->Pause(); }

  void RunThreads() {
    ready_.resize(here_.threads);
    std::iota(ready_.begin(), ready_.end(), 0);
    std::shuffle(ready_.begin(), ready_.end(), random_);
    // Drawing from all ready threads keeps them roughly in step. Drawing from the few that were
    // woken last lets one warp run far ahead.
    const size_t reach = random_() % 2 == 0 ? here_.threads : 4;
    unsigned ended = 0;
    while (!ready_.empty()) {
      std::swap(ready_.back(), ready_.rbegin()[random_() % std::min(reach, ready_.size())]);
      here_.thread = ready_.back();
      ready_.pop_back();
      Fiber*& fiber = threads_[here_.thread].fiber;
      if (fiber == nullptr) fiber = Start();
      fiber->Resume();
      if (!fiber->idle()) continue;
      idle_.push_back(std::exchange(fiber, nullptr));
      ++ended;
    }
    if (ended < here_.threads) ReportDeadlock(ended);
  }

  Fiber* Start() {
    if (idle_.empty()) idle_.push_back(&fibers_.emplace_back());
    Fiber* fiber = idle_.back();
    idle_.pop_back();
    fiber->Assign([] { (*running->kernel_)(); });
    return fiber;
  }

  // Wakes the lanes of `mask` with their results, unless some are waiting under another mask.
  bool Exchange(WarpOp op, unsigned mask, unsigned first) {
    Thread* lanes = &threads_[first];
    uint64_t votes = 0;
    for (unsigned left = mask; left != 0; left &= left - 1) {
      const int lane = jzch::LowestBit(left);
      if (lanes[lane].mask != mask) return false;
      if (lanes[lane].op != op) Fail("the lanes of mask %08x are in different operations", mask);
      if (lanes[lane].value != 0) votes |= 1U << lane;
    }
    for (unsigned left = mask; left != 0; left &= left - 1) {
      const int lane = jzch::LowestBit(left);
      lanes[lane].result = op == WarpOp::kVote ? votes : lanes[lanes[lane].source].value;
      ready_.push_back(first + lane);
    }
    return true;
  }

  [[noreturn]] void ReportDeadlock(unsigned ended) const {
    for (size_t warp = 0; warp < waiting_.size(); ++warp) {
      if (waiting_[warp] == 0) continue;
      const unsigned mask = threads_[warp * kWarpSize + jzch::LowestBit(waiting_[warp])].mask;
      Fail("deadlock: in warp %zu, the lanes of mask %08x do not all arrive", warp, mask);
    }
    Fail("deadlock: %u threads ended without the barrier at %s:%d", ended, file_, line_);
  }

  const std::function<void()>* kernel_ = nullptr;
  Position here_{};
  std::minstd_rand random_;
  std::vector<Thread> threads_;
  std::vector<unsigned> ready_, at_barrier_;
  std::vector<unsigned> waiting_;  // For each warp, its lanes that are in SyncWarp.
  const char* file_ = "";          // The source location of the current barrier.
  int line_ = 0;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_;
};

// Keeps schedulers, and so their stacks, between launches. XLA launches from several threads.
class Pool {
 public:
  std::unique_ptr<Scheduler> Take() {
    const std::lock_guard lock(mutex_);
    if (spare_.empty()) return std::make_unique<Scheduler>();
    auto scheduler = std::move(spare_.back());
    spare_.pop_back();
    return scheduler;
  }

  void Return(std::unique_ptr<Scheduler> scheduler) {
    const std::lock_guard lock(mutex_);
    spare_.push_back(std::move(scheduler));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Scheduler>> spare_;
};

const char* SeedText() {
  const char* text = getenv("JZCH_EMULATION_SEED");
  return text != nullptr ? text : "0";
}

}  // namespace

bool InKernel() { return running != nullptr; }
const Position& Here() { return running->here(); }
void Yield() { running->Yield(); }
void SyncBlock(const char* file, int line) { running->SyncBlock(file, line); }

uint64_t SyncWarp(WarpOp op, unsigned mask, uint64_t value, unsigned source) {
  return running->SyncWarp(op, mask, value, source);
}

void RunGrid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (InKernel()) Fail("a kernel launched a kernel");
  static Pool& pool = *new Pool;  // XLA's threads may outlive static objects.
  std::mt19937_64 random(NextSeed());
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);

  // Only this thread uses the pool: its lock would order the blocks, and hide their races.
  // Blocks run in waves, since each of their fibers takes a few of the process's memory mappings.
  const unsigned wave = kBlocksOnThreads ? std::min(blocks, 16U) : 1;
  std::vector<std::unique_ptr<Scheduler>> schedulers(wave);
  for (auto& scheduler : schedulers) scheduler = pool.Take();
  std::vector<std::thread> hosts;
  const auto join = [&] {
    for (std::thread& host : hosts) host.join();
    hosts.clear();
  };
  for (const unsigned block : order) {
    const auto run = [&, block, seed = random()](Scheduler* scheduler) {
      scheduler->RunBlock({0, block, threads, blocks}, seed, kernel);
    };
    if (kBlocksOnThreads) {
      if (hosts.size() == wave) join();
      hosts.emplace_back(run, schedulers[hosts.size()].get());
    } else {
      run(schedulers[0].get());
    }
  }
  join();
  for (auto& scheduler : schedulers) pool.Return(std::move(scheduler));
}

void Fail(const char* format, ...) {
  fprintf(stderr, "CUDA emulation (seed %s): ", SeedText());
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
  fputc('\n', stderr);
  UNDER_ASAN(__sanitizer_print_stack_trace());
  abort();
}

uint64_t NextSeed() {
  static std::atomic<uint64_t> count{0};
  return jzch::Mix64(jzch::Mix64(strtoull(SeedText(), nullptr, 10)) + ++count * jzch::kGolden);
}

size_t AfterRedZone(const char* base, [[maybe_unused]] size_t end, size_t start) {
  start += 256;
  if (base != nullptr) {
    UNDER_ASAN(__asan_poison_memory_region(base + end, start - end));
  }
  return start;
}

}  // namespace emulation
