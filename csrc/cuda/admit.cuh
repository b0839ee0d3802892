// The bookkeeping of a write: everything but the weights and the optimizer state.
#pragma once

#include "cuda/plan.cuh"

namespace jzch::cuda {

// Runs the write's phases, without writing any vector or optimizer state. Afterwards each listed
// run has a row, unless its id was dropped. If the plan Runs(kApply), the caller must write those
// rows and unpin them.
void AssignRows(cudaStream_t stream, const Plans& plans);

}  // namespace jzch::cuda
