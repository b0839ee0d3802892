// Access to words that other threads change at the same time.
#pragma once

#include "cuda/launch.cuh"

namespace jzch::cuda {

struct AtomicWords {
  static __device__ uint32_t Load(const uint32_t* word) {
    return *static_cast<const volatile uint32_t*>(word);
  }
  static __device__ void Store(uint32_t* word, uint32_t value) { *word = value; }
  static __device__ void Add(uint32_t* word, uint32_t value) { atomicAdd(word, value); }
  static __device__ bool Replace(uint32_t* word, uint32_t expected, uint32_t value) {
    return atomicCAS(word, expected, value) == expected;
  }
};

}  // namespace jzch::cuda
