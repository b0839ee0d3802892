// The bookkeeping of every segment of a write, in one kernel. Most segments have no new id, and one
// thread updates their head. The others are *busy* (see IsBusy in runs.cu) and take a block each,
// which evicts (evict.cuh) and then gives out rows in order of hash (ranks.cuh).
#include "cuda/admit.cuh"
#include "cuda/evict.cuh"
#include "cuda/ranks.cuh"

namespace jzch::cuda {
namespace {

__device__ void Mark(const Plan& plan, int32_t segment) {
  if (plan.Runs(kMark) && !plan.call.is(Operation::kErase)) {
    RecordMark(plan.call.table.heads[segment], plan.segment_info[segment].tally);
  }
}

__device__ void SetQuota(const Plan& plan, int32_t segment) {
  if (plan.Runs(kEvict)) RecordQuota(plan.call.table, plan.call.table.heads[segment]);
}

__device__ void FinishSegment(const Plan& plan, int32_t segment) {
  const WriteCall& call = plan.call;
  Head& head = call.table.heads[segment];
  const SegmentInfo& info = plan.segment_info[segment];
  if (plan.Runs(kApply)) RecordApply(call, segment, info.tally);
  if (plan.Runs(kFinish)) RecordFinish(call, segment);
  if (info.unfetched != 0) head.fault |= kUnfetchedId;
  if (plan.totals->unfetched != 0 && plan.Runs(kAudit)) head.fault = kNotFetched;
}

// Gives a new id its row if there is room or, for an erase, frees the id's row. `rank` is the run's
// rank by hash in its segment.
__device__ void MoveRow(const Plan& plan, Run& run, uint32_t rank) {
  const WriteCall& call = plan.call;
  const Table& table = call.table;
  const int32_t segment = run.segment;
  if (!call.is(Operation::kErase)) {
    const uint64_t id = call.batch.id(plan.Representative(plan.keys[run.span.start])),
                   hash = run.hash;
    const int32_t row = run.row = RowForRank(table, segment, rank);
    if (row == kNone) return;
    run.admitted = run.fresh = 1;
    Admit<AtomicWords>(table, segment, hash, id, row);
    table.slots[row] = Touched(call, table.slots[row], Now(call, table.heads[segment]));
  } else if (NeedsFetch(call, segment)) {
    MakeReserved(table.slots[run.row]);
  } else {
    Release<AtomicWords>(table, segment, table.layouts[run.table_index], run.row, rank);
  }
}

// A ranked run, and the rank at which its bin starts.
struct alignas(8) Binned {
  uint32_t run, first_rank;
};

// Lists a segment's ranked runs bin by bin. A thread owns a bin.
__device__ void ListByBin(const Plan& plan, int32_t segment, Binned* list) {
  const uint32_t bins = plan.segment_info[segment].ranked;
  uint32_t earlier = 0;
  for (uint32_t first = 0; first < bins; first += kBlock) {
    const bool has_bin = first + threadIdx.x < bins;
    const uint32_t bin = has_bin ? BinAt(plan, segment, first + threadIdx.x) : 0;
    uint32_t size = 0;
    if (has_bin) ForEachInBin(plan, bin, segment, [&](const Run& /*run*/) { ++size; });
    const Prefix prefix = ScanBlock(size);
    const uint32_t first_rank = earlier + prefix.before;
    earlier += prefix.total;
    if (size == 0) continue;
    Binned* next = list + first_rank;
    ForEachInBin(plan, bin, segment, [&](const Run& run) {
      *next++ = {static_cast<uint32_t>(&run - plan.runs), first_rank};
    });
  }
  __syncthreads();
}

// Calls MoveRow for each of a segment's ranked runs, with a thread for each. An id that is still
// without a row is counted in the sketch.
__device__ void MoveRows(const Plan& plan, int32_t segment) {
  const WriteCall& call = plan.call;
  const SegmentInfo& info = plan.segment_info[segment];
  const bool has_rows = call.is(Operation::kErase) || call.table.heads[segment].quota > 0;
  const bool moves = plan.Runs(kApply) && has_rows, counts = UsesSketch(call) && plan.Runs(kCount);
  if (!moves && !counts) return;
  Binned* list = reinterpret_cast<Binned*>(plan.cells) + info.first_ranked;
  ListByBin(plan, segment, list);
  for (uint32_t i = threadIdx.x; i < info.ranked; i += kBlock) {
    Run& run = plan.runs[list[i].run];
    if (moves) MoveRow(plan, run, list[i].first_rank + RankInBin(plan, BinOf(plan, run), run));
    if (counts && run.row < 0) SketchCounters(call.table, segment, run.hash).Add<AtomicWords>();
  }
}

// Runs the phases of a write for one busy segment. All the threads of a block must call it. Only
// the first thread writes the head, and barriers keep the others from reading it meanwhile.
__device__ void ProcessBusySegment(const Plan& plan, int32_t segment) {
  const WriteCall& call = plan.call;
  Head& head = call.table.heads[segment];
  const auto then_first_thread = [](auto write_head) {
    __syncthreads();
    if (threadIdx.x == 0) write_head();
    __syncthreads();
  };

  const Restamper restamper(call, segment);
  const bool restamps = plan.Runs(kMark) && restamper.due();
  if (restamps) restamper.Apply(threadIdx.x, kBlock);
  then_first_thread([&] {
    if (restamps) restamper.Record(head);
    Mark(plan, segment);
  });

  Window window(call, segment);
  const bool evicts = plan.Runs(kEvict) && window.wanted() > 0;
  const uint32_t victims = evicts ? Evict(call.table, segment, window) : 0;
  then_first_thread([&] {
    if (evicts) RecordEvictions(head, window, victims);
    SetQuota(plan, segment);
  });

  MoveRows(plan, segment);
  then_first_thread([&] { FinishSegment(plan, segment); });

  if (!UsesSketch(call) || !plan.Runs(kFinish)) return;
  if (const SketchDecay decay(call, segment); decay.due()) {
    decay.Apply(threadIdx.x, kBlock);
    then_first_thread([&] { head.sightings = 0; });
  }
}

JZCH_KERNEL_FITTING(4) SegmentsKernel(JZCH_PARAMETER Plans plans, JZCH_PARAMETER StackGrid grid) {
  const Team team = grid.team();
  const Plan& plan = plans.of[team.job];
  const uint32_t fault = plan.totals->fault;
  for (int64_t i = team.thread(); i < plan.segments; i += team.threads()) {
    const auto segment = static_cast<int32_t>(i);
    Head& head = plan.call.table.heads[segment];
    if (fault != kNoFault) {
      if (FaultOf(head) == kNoFault) head.fault = fault;
    } else if (plan.segment_info[segment].busy == 0) {
      Mark(plan, segment);
      SetQuota(plan, segment);
      FinishSegment(plan, segment);
    }
  }
  const uint32_t busy = plan.totals->busy_segments;
  for (uint32_t i = team.blocks - 1 - team.block; i < busy; i += team.blocks) {
    ProcessBusySegment(plan, plan.busy[i]);
  }
}

}  // namespace

void AssignRows(cudaStream_t stream, const Plans& plans) {
  constexpr int64_t kMostBlocks = 1024;  // Most blocks are idle unless many ids are new.
  GridOver(plans, [&](const Plan& plan) {
    return Limited(Min<int64_t>(plan.segments, kMostBlocks / plans.count) * kBlock);
  }).Launch("segments", SegmentsKernel, stream, plans);
}

}  // namespace jzch::cuda
