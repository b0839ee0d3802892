// The bookkeeping of a write: everything but the weights and the optimizer state.
#pragma once

#include "cuda/atomics.cuh"
#include "cuda/plan.cuh"

namespace jzch::cuda {

__device__ inline bool Runs(const Plan& plan, Phase phase) {
  return (plan.totals->phases & phase) != 0;
}

// Runs the write's phases as far as rows go. Afterwards each run has its flags, and a row unless it
// waits or was dropped; if Runs(plan, kApply), the caller is to write those rows.
void AssignRows(cudaStream_t stream, const WriteCall& call, const Plan& plan);

// Frees the victims' rows, and records the quota.
void Evict(cudaStream_t stream, const WriteCall& call, const Plan& plan);

}  // namespace jzch::cuda
