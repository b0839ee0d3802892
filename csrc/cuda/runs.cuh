// The step of a plan that follows the sort.
#pragma once

#include "cuda/plan.cuh"

namespace jzch::cuda {

// Finds the runs, and does the bookkeeping for each that need not wait for its segment's.
void ListRuns(cudaStream_t stream, const Plans& plans, const StackGrid& grid);

}  // namespace jzch::cuda
