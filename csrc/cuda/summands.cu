// Sums the chunks of long runs for the stacks without tiles. A group of lanes owns a chunk.
#include "cuda/summands.cuh"

namespace jzch::cuda {
namespace {

template <int N>
JZCH_KERNEL ChunksKernel(JZCH_PARAMETER Plans plans, JZCH_PARAMETER StackGrid grid) {
  const Team team = grid.team();
  const Plan& plan = plans.of[team.job];
  if (plan.totals->fault == kNoFault) SumChunks<N>(Summands{plan}, Lanes(plan.lanes), team);
}

}  // namespace

void SumLongRuns(cudaStream_t stream, const Plans& plans) {
  ForEachColumns([&](auto columns) {
    GridOver(plans, [&](const Plan& plan) {
      const bool due = plan.width > 0 && plan.tile == 0 && ColumnsFor(plan.width) == columns;
      return due ? Limited(int64_t{PartialRows(plan.size(), kChunkBits)} * plan.lanes) : 0;
    }).Launch("chunks", ChunksKernel<decltype(columns)::value>, stream, plans);
  });
}

}  // namespace jzch::cuda
