// The part of an update that goes in tiles.
#pragma once

#include "cuda/plan.cuh"

namespace jzch::cuda {

// Updates the held rows of the short runs in the stacks that have tiles, and sums the chunks of
// their long runs.
void UpdateTiles(cudaStream_t stream, const Plans& plans);

}  // namespace jzch::cuda
