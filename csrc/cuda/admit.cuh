// The bookkeeping of a write: everything but the weights and the optimizer state.
#pragma once

#include "cuda/plan.cuh"

namespace jzch::cuda {

// Runs the write's phases as far as rows go. Afterwards each listed run has a row unless it
// was dropped. If the plan Runs(kApply), the caller is to write the rows, and to unpin them.
void AssignRows(cudaStream_t stream, const Plans& plans);

}  // namespace jzch::cuda
