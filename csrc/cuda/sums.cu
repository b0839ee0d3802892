#include "cuda/sums.cuh"

namespace jzch::cuda {
namespace {

// A group of lanes owns one row of `partials`. Most rows have no chunk, and cost a few loads.
template <int N>
JZCH_KERNEL HotChunksKernel(Summands from, int group) {
  const Plan& plan = from.plan;
  const Lanes lanes(group);
  const int64_t tasks = 2 * CeilDiv(plan.size, kChunk);
  for (int64_t task = lanes.first_task(); task < tasks; task += lanes.task_stride()) {
    const int64_t tile = task / 2 * kChunk;
    const bool begins_run = task % 2 == 1;
    const int64_t place = begins_run ? tile + kChunk - 1 : tile;
    if (place >= plan.size || !plan.has(place)) continue;
    const int32_t run = plan.run_at(place);
    const int64_t start = plan.runs[run].start;
    const int64_t end = plan.runs[run + 1].start;
    if (end - start <= kChunk || (start >= tile) != begins_run) continue;
    const int64_t chunk = begins_run ? start : start + CeilDiv(tile - start, kChunk) * kChunk;
    if (chunk >= end) continue;
    const auto count = static_cast<int32_t>(Min<int64_t>(kChunk, end - chunk));
    for (int32_t column = lanes.lane() * N; column < from.width; column += group * N) {
      Store(from.partial(chunk, begins_run) + column, SumTerms<N>(from, chunk, count, column));
    }
  }
}

}  // namespace

void SumHotChunks(cudaStream_t stream, const Summands& from) {
  if (from.plan.size <= kChunk || from.width == 0) return;
  WithColumnsOf<float>(from.width, IsAligned(from.values), [&](auto columns) {
    const int group = LanesFor(from.width, columns);
    const int64_t threads = 2 * CeilDiv(from.plan.size, kChunk) * group;
    Launch("hot chunks", HotChunksKernel<decltype(columns)::value>, stream, threads, from, group);
  });
}

}  // namespace jzch::cuda
