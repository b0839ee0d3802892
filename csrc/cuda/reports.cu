#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "common/faults.h"
#include "cuda/reports.cuh"

namespace jzch::cuda {
namespace {

std::atomic<uint64_t*> page{nullptr};
pid_t owner = 0;  // A forked child runs Print too, as it exits.

}  // namespace

void Mailbox::Print() {
  if (getpid() != owner) return;
  for (uint32_t i = 0; i < kWords; ++i) {
    uint64_t* word = page.load() + i;
    if (__atomic_load_n(word, __ATOMIC_RELAXED) == 0) continue;
    if (const uint64_t post = __atomic_exchange_n(word, 0, __ATOMIC_RELAXED); post != 0) {
      PrintDrops(static_cast<int32_t>(post & ((1U << kWidthBits) - 1)), post >> kWidthBits);
    }
  }
}

void Mailbox::Open() {
  static std::once_flag once;
  std::call_once(once, [] {
    // Unlike memory from CUDA, this outlives the thread. Being shared, it stays put after a fork.
    constexpr size_t kBytes = kWords * sizeof(uint64_t);
    void* words = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    void* seen = nullptr;
    const unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped;
    if (words == MAP_FAILED || cudaHostRegister(words, kBytes, flags) != cudaSuccess ||
        cudaHostGetDevicePointer(&seen, words, 0) != cudaSuccess || seen != words) {
      cudaGetLastError();  // CUB would take the error for its own. jzch.stats still warns.
      return;
    }
    owner = getpid();
    page = static_cast<uint64_t*>(words);
    std::atexit(Print);
    std::thread([] {
      for (;; Print()) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }).detach();
  });
}

Mailbox Mailbox::Get() {
  Mailbox mailbox{};
  mailbox.words_ = page;
  return mailbox;
}

}  // namespace jzch::cuda
