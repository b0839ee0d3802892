// How a kernel says that a table is full. Its printf would go to stdout, and only when the host
// next waits for the device. So it posts a word to host memory, and a host thread prints the line.
#pragma once

#include "common/hash.h"
#include "cuda/launch.cuh"

namespace jzch::cuda {

class Mailbox {
 public:
  // Lets every device reach the words, and starts the thread. Later calls do nothing.
  static void Open();

  // It takes no posts until it is open, or if the devices cannot reach it.
  static Mailbox Get();

  // Devices share no atomics, so each table starts its search for an empty word at its own place.
  __device__ void Post(const Table& table, uint64_t dropped) const {
    const uint64_t start =
        Mix64(reinterpret_cast<uintptr_t>(table.heads) + table.heads[0].position);
    for (uint32_t i = 0; words_ != nullptr && i < kWords; ++i) {
      volatile uint64_t& word = words_[(start + i) % kWords];
      if (word != 0) continue;
      word = dropped << kWidthBits | table.width;
      return;
    }
  }

 private:
  static constexpr uint32_t kWords = 512;
  static constexpr int kWidthBits = 17;

  static void Print();

  uint64_t* words_;
};

}  // namespace jzch::cuda
