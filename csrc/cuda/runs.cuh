// The step of a plan that follows the sort.
#pragma once

#include "cuda/plan.cuh"

namespace jzch::cuda {

// Finds the runs, and does the part of their bookkeeping that does not depend on eviction or on the
// giving out of rows.
void ListRuns(cudaStream_t stream, const Plans& plans, const StackGrid& grid);

}  // namespace jzch::cuda
