// Merges equal ids and sums their values. plan.cu sorts the batch into a run for each distinct id.
// The kernels here rank the runs by segment and hash (ranks.cuh), and write each run's id and sum
// at its rank.
#include "cuda/block.cuh"
#include "cuda/kernels.h"
#include "cuda/ranks.cuh"
#include "cuda/sort.cuh"
#include "cuda/summands.cuh"

namespace jzch::cuda {
namespace {

// The plan's hash set is no longer needed, so its cells count the candidates in each bin.
JZCH_HD uint32_t* BinSizes(const Plan& plan) { return plan.cells; }

// One block gives the segments their bins, in order.
JZCH_KERNEL BinsKernel(Plan plan) {
  uint32_t placed = 0;
  for (int64_t tile = 0; tile < plan.segments; tile += kBlock) {
    SegmentInfo* info =
        tile + threadIdx.x < plan.segments ? &plan.segment_info[tile + threadIdx.x] : nullptr;
    const Prefix prefix = ScanBlock(info == nullptr ? 0 : info->ranked);
    if (info != nullptr) info->first_ranked = placed + prefix.before;
    placed += prefix.total;
  }
}

// A thread owns a run, and adds it to its bin.
JZCH_KERNEL JoinKernel(Plan plan) {
  for (int64_t i = ThreadIndex(); i < plan.totals->runs; i += ThreadCount()) {
    const uint32_t bin = BinOf(plan, plan.runs[i]);
    atomicAdd(&BinSizes(plan)[bin], 1U);
    plan.runs[i].next = JoinBin(plan, bin, static_cast<uint32_t>(i));
  }
}

__device__ void PutId(const MergeCall& call, int64_t at, uint64_t id, uint64_t hash,
                      int32_t table_index, int32_t segment) {
  call.low[at] = static_cast<uint32_t>(id);
  call.high[at] = static_cast<uint32_t>(id >> 32);
  call.table_ids[at] = table_index;
  call.segments[at] = segment;
  call.hashes[2 * at] = static_cast<uint32_t>(hash);
  call.hashes[2 * at + 1] = static_cast<uint32_t>(hash >> 32);
}

// A thread owns a run and writes its id, or fills one of the unused results after the runs. The
// run's rank is stored as its `row`.
JZCH_KERNEL MergedIdsKernel(MergeCall call, Plan plan) {
  for (int64_t i = ThreadIndex(); i < plan.size(); i += ThreadCount()) {
    if (i >= plan.totals->runs) {
      PutId(call, i, 0, 0, kNone, plan.segments);
      continue;
    }
    Run& run = plan.runs[i];
    const int32_t entry = plan.Representative(plan.keys[run.span.start]);
    const uint32_t bin = BinOf(plan, run), earlier = bin == 0 ? 0 : BinSizes(plan)[bin - 1];
    run.row = plan.candidates[entry] = static_cast<int32_t>(earlier + RankInBin(plan, bin, run));
    PutId(call, run.row, call.batch.id(entry), run.hash, run.table_index, run.segment);
  }
}

// A thread owns a place in sorted order, and writes the result that its entry went to.
JZCH_KERNEL InverseKernel(MergeCall call, Plan plan) {
  for (int64_t place = ThreadIndex(); place < plan.size(); place += ThreadCount()) {
    const uint32_t key = plan.keys[place];
    call.inverse[plan.entries[place]] = key == plan.missing() ? kNone : plan.RowOf(key);
  }
}

// A group of lanes owns a run and writes its sum, or zeroes one of the unused results.
template <int N>
JZCH_KERNEL MergedSumsKernel(JZCH_PARAMETER Plan plan, float* sums, int32_t sum_count) {
  const Lanes lanes(plan.lanes);
  const Team team = FullGrid();
  for (int64_t i = lanes.first_task(team); i < plan.size(); i += lanes.task_stride(team)) {
    const bool is_run = i < plan.totals->runs;
    const Span span = is_run ? plan.runs[i].span : Span{};
    const int64_t row = is_run ? plan.runs[i].row : i;
    if (row >= sum_count) continue;
    for (int32_t column = lanes.lane() * N; column < plan.width; column += lanes.size() * N) {
      Store(sums + row * plan.width + column,
            SumSpan<N>(Summands{plan}, span, span.chunks(kChunkBits), column));
    }
  }
}

}  // namespace

void Merge(cudaStream_t stream, const MergeCall& call, Bytes scratch) {
  const int32_t size = call.batch.size;
  if (size == 0) return;
  Bytes cub{};
  const Plans plans = PlanMerge(stream, call, scratch, cub);
  const Plan& plan = plans.of[0];
  Zero(stream, {BinSizes(plan), size * sizeof(uint32_t)});
  Launch("bins", BinsKernel, stream, kBlock, plan);
  Launch("join", JoinKernel, stream, size, plan);
  PrefixSum(stream, cub, BinSizes(plan), size);
  Launch("merged ids", MergedIdsKernel, stream, size, call, plan);
  Launch("inverse", InverseKernel, stream, size, call, plan);
  if (call.width == 0) return;
  SumLongRuns(stream, plans);
  Launch("merged sums", ColumnsFor(call.width) == 4 ? MergedSumsKernel<4> : MergedSumsKernel<1>,
         stream, int64_t{size} * plan.lanes, plan, call.sums, call.sum_count);
}

}  // namespace jzch::cuda
