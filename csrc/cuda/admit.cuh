// The bookkeeping of a write: everything but the weights and the optimizer state.
#pragma once

#include "common/ledger.h"
#include "cuda/plan.cuh"

namespace jzch::cuda {

// Access to index words that other threads change at the same time.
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

__device__ inline bool Runs(const Plan& plan, Phase phase) {
  return (plan.totals->phases & phase) != 0;
}

__device__ inline Tally TallyOf(const Plan& plan, int64_t segment) {
  const Counts counts = plan.bounds[segment].after - plan.bounds[segment].before;
  const uint32_t waiting = plan.bounds[segment].waiting;
  return {counts.runs() - counts.unseen() - waiting, counts.unseen(), waiting,
          plan.bounds[segment].blank};
}

// Runs the write's phases as far as rows go. Afterwards each run has its flags, and a row unless it
// waits or was dropped; if Runs(plan, kApply), the caller is to write those rows.
void AssignRows(cudaStream_t stream, const WriteCall& call, const Plan& plan);

// Records the marks, and frees the victims' rows.
void Evict(cudaStream_t stream, const WriteCall& call, const Plan& plan);

}  // namespace jzch::cuda
