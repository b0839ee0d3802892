// Merges equal ids. A run's result goes to its rank.
#include "cuda/block.cuh"
#include "cuda/kernels.h"
#include "cuda/ranks.cuh"
#include "cuda/summands.cuh"

namespace jzch::cuda {
namespace {

// One block gives the segments their bins, in order.
JZCH_KERNEL BinsKernel(Plan plan) {
  uint32_t placed = 0;
  for (int64_t tile = 0; tile < plan.segments; tile += kBlock) {
    Share* share = tile + threadIdx.x < plan.segments ? &plan.shares[tile + threadIdx.x] : nullptr;
    const uint32_t bins = share == nullptr ? 0 : share->tally.unseen;
    const Prefix prefix = ScanBlock(bins);
    if (share != nullptr) {
      share->first_bin = placed + prefix.before;
      share->bins = bins;
    }
    placed += prefix.total;
  }
}

// A thread owns a run.
JZCH_KERNEL JoinKernel(MergeCall call, Plan plan) {
  for (int64_t i = ThreadIndex(); i < plan.totals->runs; i += ThreadCount()) {
    JoinBin(call.router, plan, i, Identity(call.router, call.batch, plan, plan.runs[i]));
  }
}

__device__ void PutId(const MergeCall& call, int64_t at, uint64_t id, uint64_t hash, int32_t member,
                      int32_t segment) {
  call.low[at] = static_cast<uint32_t>(id);
  call.high[at] = static_cast<uint32_t>(id >> 32);
  call.members[at] = member;
  call.segments[at] = segment;
  call.hashes[2 * at] = static_cast<uint32_t>(hash);
  call.hashes[2 * at + 1] = static_cast<uint32_t>(hash >> 32);
}

// A thread owns a run, or a result past the runs. A run's key is one of its entries.
JZCH_KERNEL MergedIdsKernel(MergeCall call, Plan plan) {
  for (int64_t i = ThreadIndex(); i < plan.size; i += ThreadCount()) {
    if (i >= plan.totals->runs) {
      PutId(call, i, 0, 0, kNone, plan.segments);
      continue;
    }
    Run& run = plan.runs[i];
    const Identity who(call.router, call.batch, plan, run);
    run.row = call.inverse[plan.keys[run.span.start]] = static_cast<int32_t>(RankOf(plan, i));
    PutId(call, run.row, who.id, who.hash, who.member, who.segment);
  }
}

// A thread owns a place, and gives its entry the result of the one that stands for it.
JZCH_KERNEL InverseKernel(MergeCall call, Plan plan) {
  for (int64_t place = ThreadIndex(); place < plan.size; place += ThreadCount()) {
    const uint32_t key = plan.keys[place];
    const auto entry = static_cast<uint32_t>(plan.entries[place]);
    if (entry != key) call.inverse[entry] = key == plan.missing() ? kNone : call.inverse[key];
  }
}

// A group of lanes owns a run, or a result past the runs.
template <int N>
JZCH_KERNEL MergedSumsKernel(Summands from, float* sums, int group) {
  const Plan& plan = from.plan;
  const Lanes lanes(group);
  for (int64_t i = lanes.first_task(); i < plan.size; i += lanes.task_stride()) {
    const Run run = i < plan.totals->runs ? plan.runs[i] : Run{{}, static_cast<int32_t>(i), 0};
    for (int32_t column = lanes.lane() * N; column < from.width; column += group * N) {
      Store(sums + int64_t{run.row} * from.width + column, SumSpan<N>(from, run.span, column));
    }
  }
}

}  // namespace

void Merge(cudaStream_t stream, const MergeCall& call, Bytes scratch) {
  if (call.batch.size == 0) return;
  const Plan plan = MakePlan(stream, nullptr, call.router, call.batch, call.width, scratch);
  Launch("bins", BinsKernel, stream, kBlock, plan);
  Launch("join", JoinKernel, stream, plan.size, call, plan);
  SumBins(stream, plan);
  Launch("merged ids", MergedIdsKernel, stream, plan.size, call, plan);
  Launch("inverse", InverseKernel, stream, plan.size, call, plan);
  if (call.width == 0) return;
  const Summands from{plan, call.values, call.width};
  SumHotIds(stream, from);
  WithColumnsOf(call.width, IsAligned(call.values) && IsAligned(call.sums), [&](auto columns) {
    const int group = LanesFor(call.width, columns);
    Launch("merged sums", MergedSumsKernel<decltype(columns)::value>, stream,
           int64_t{plan.size} * group, from, call.sums, group);
  });
}

}  // namespace jzch::cuda
