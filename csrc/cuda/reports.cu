#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "common/faults.h"
#include "cuda/reports.cuh"

namespace jzch::cuda {
namespace {

// A page of its own. Unlike memory from CUDA, it outlives the thread that reads it.
alignas(4096) uint64_t page[4096 / sizeof(uint64_t)];
std::atomic<uint64_t*> reachable{nullptr};

}  // namespace

void Mailbox::Print() {
  static_assert(sizeof(page) == kWords * sizeof(uint64_t));
  for (uint64_t& word : page) {
    if (__atomic_load_n(&word, __ATOMIC_RELAXED) == 0) continue;
    if (const uint64_t post = __atomic_exchange_n(&word, 0, __ATOMIC_RELAXED); post != 0) {
      PrintDrops(static_cast<int32_t>(post & ((1U << kWidthBits) - 1)), post >> kWidthBits);
    }
  }
}

void Mailbox::Open() {
  static std::once_flag once;
  std::call_once(once, [] {
    void* seen = nullptr;
    const unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped;
    if (cudaHostRegister(page, sizeof(page), flags) != cudaSuccess ||
        cudaHostGetDevicePointer(&seen, page, 0) != cudaSuccess || seen != page) {
      cudaGetLastError();  // CUB would take the error for its own. jzch.stats still warns.
      return;
    }
    reachable = page;
    std::atexit(Print);
    std::thread([] {
      for (;; Print()) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }).detach();
  });
}

Mailbox Mailbox::Get() {
  Mailbox mailbox{};
  mailbox.words_ = reachable;
  return mailbox;
}

}  // namespace jzch::cuda
