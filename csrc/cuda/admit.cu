#include "cuda/admit.cuh"
#include "cuda/ranks.cuh"

namespace jzch::cuda {
namespace {

// A thread owns a segment, and lets the write go ahead or records its fault. Nothing before this
// has written to the table.
JZCH_KERNEL GateKernel(WriteCall call, Plan plan) {
  const uint32_t fault = plan.totals->fault;
  const uint32_t phases = fault == kNoFault ? call.control->phases : 0;
  if (ThreadIndex() == 0) plan.totals->phases = phases;
  for (int64_t i = ThreadIndex(); i < plan.segments; i += ThreadCount()) {
    const auto segment = static_cast<int32_t>(i);
    Share& share = plan.shares[segment];
    Head& head = call.table.heads[segment];
    if (fault != kNoFault && FaultOf(head) == kNoFault) head.fault = fault;
    if ((phases & kMark) != 0 && call.action != kRemove) {
      share.pins = MayEvict(call, segment, share.tally) ? 1 : 0;
      RecordMark(head, share.tally);
    }
    if ((phases & kEvict) != 0 && !Evicts(call) && !call.timed) RecordQuota(call.table, head);
    // A write ranks within segments, so their bins may come in any order.
    share.bins = call.action == kRemove ? share.tally.held : share.tally.unseen;
    if (share.bins != 0) share.first_bin = atomicAdd(&plan.totals->bins, share.bins);
  }
}

// A block owns a segment. The lottery reads the clock, so it waits for the dating.
JZCH_KERNEL DateKernel(WriteCall call, Plan plan) {
  for (int32_t segment = blockIdx.x; segment < call.table.segments; segment += gridDim.x) {
    const Dating dating(call, segment);
    const bool due = Runs(plan, kMark) && dating.due();
    if (due) dating.Apply(threadIdx.x, kBlock);
    __syncthreads();  // Every thread has read the head.
    if (threadIdx.x != 0) continue;
    Head& head = call.table.heads[segment];
    if (due) dating.Record(head);
    if (Runs(plan, kEvict) && !Evicts(call)) RecordQuota(call.table, head);
  }
}

// Rows are given out, and given back, in order of hash.
__device__ bool IsRanked(const WriteCall& call, Run run) {
  return call.action == kRemove ? run.row >= 0 : run.row == kNone;
}

// A thread owns a run, and pins its row or enters it for a rank.
JZCH_KERNEL MarkKernel(WriteCall call, Plan plan) {
  const Router router = RouterOf(call.table);
  for (int64_t i = ThreadIndex(); i < plan.totals->runs; i += ThreadCount()) {
    const Run run = plan.runs[i];
    if (IsRanked(call, run)) {
      JoinBin(router, plan, i, Identity(router, call.batch, plan, run));
    } else if (run.row >= 0) {
      if (call.table.narrow) plan.rivals[i].hash = Identity(router, call.batch, plan, run).hash;
      if (plan.shares[run.row / call.table.rows].pins != 0) {
        call.table.slots[run.row].score |= kPinned;
      }
    }
  }
}

// Frees the row of a ranked run, or gives it one if there is room.
__device__ void MoveRow(const WriteCall& call, const Plan& plan, int64_t i, Run& run) {
  const Table& table = call.table;
  const Identity who(RouterOf(table), call.batch, plan, run);
  const uint32_t rank = RankOf(plan, i) - plan.shares[who.segment].first_bin;
  if (call.action != kRemove) {
    run.row = RowForRank(table, who.segment, rank);
    if (run.row == kNone) return;
    Admit<AtomicWords>(table, who.segment, who.hash, who.id, run.row);
    run.flags = kAdmitted;
  } else if (NeedsFetch(call, who.segment)) {
    MakeBlank(table.slots[run.row]);
  } else {
    Release<AtomicWords>(table, who.segment, table.members[who.member], run.row, rank);
  }
}

// A thread owns a run.
JZCH_KERNEL AssignKernel(WriteCall call, Plan plan) {
  if (!Runs(plan, kApply)) return;
  const Table& table = call.table;
  for (int64_t i = ThreadIndex(); i < plan.totals->runs; i += ThreadCount()) {
    Run run = plan.runs[i];
    if (IsRanked(call, run)) MoveRow(call, plan, i, run);
    if (run.row < 0 || call.action == kRemove) continue;
    const Slot slot = table.slots[run.row];
    if (IsBlank(slot)) run.flags |= kAdmitted;
    if ((slot.score & kFresh) != 0) run.flags |= kZeroState;
    table.slots[run.row] = Touched(call, slot, Now(call, table.heads[run.row / table.rows]));
    if (run.flags != 0) plan.runs[i] = run;
  }
}

// A thread owns a run, and counts its id if it is still without a row.
JZCH_KERNEL CountKernel(WriteCall call, Plan plan) {
  if (!Runs(plan, kCount)) return;
  for (int64_t i = ThreadIndex(); i < plan.totals->runs; i += ThreadCount()) {
    const Run run = plan.runs[i];
    if (run.row >= 0) continue;
    const Identity who(RouterOf(call.table), call.batch, plan, run);
    Counters(call.table, who.segment, who.hash).Add<AtomicWords>();
  }
}

// A block owns a segment's sketch.
JZCH_KERNEL FadeKernel(WriteCall call, Plan plan) {
  if (!Runs(plan, kFinish)) return;
  for (int32_t segment = blockIdx.x; segment < call.table.segments; segment += gridDim.x) {
    const Fade fade(call, segment);
    if (!fade.due()) continue;
    fade.Apply(threadIdx.x, kBlock);
    __syncthreads();  // Every thread has read the sightings.
    if (threadIdx.x == 0) call.table.heads[segment].sightings = 0;
  }
}

// A thread owns a segment.
JZCH_KERNEL RecordKernel(WriteCall call, Plan plan) {
  if (plan.totals->fault != kNoFault) return;
  for (int64_t i = ThreadIndex(); i < plan.segments; i += ThreadCount()) {
    const auto segment = static_cast<int32_t>(i);
    Head& head = call.table.heads[segment];
    const uint64_t before = head.dropped;
    if (Runs(plan, kApply)) RecordApply(call, segment, plan.shares[segment].tally);
    if (Runs(plan, kFinish)) RecordFinish(call, segment);
    if (plan.shares[segment].unfetched != 0) head.fault |= kUnfetchedId;
    if (plan.totals->unfetched != 0 && Runs(plan, kAudit)) head.fault = kNotFetched;
    const auto dropped = static_cast<uint32_t>(head.dropped - before);
    if (dropped != 0) atomicAdd(&plan.totals->dropped, dropped);
  }
}

}  // namespace

void AssignRows(cudaStream_t stream, const WriteCall& call, const Plan& plan) {
  const int64_t block_each = int64_t{call.table.segments} * kBlock;
  Launch("gate", GateKernel, stream, plan.segments, call, plan);
  if (call.timed) Launch("date", DateKernel, stream, block_each, call, plan);
  Launch("mark", MarkKernel, stream, plan.size, call, plan);
  SumBins(stream, plan);
  if (Evicts(call)) Evict(stream, call, plan);
  Launch("assign", AssignKernel, stream, plan.size, call, plan);
  Launch("record", RecordKernel, stream, plan.segments, call, plan);
  if (UsesSketch(call)) {
    Launch("count", CountKernel, stream, plan.size, call, plan);
    Launch("fade", FadeKernel, stream, block_each, call, plan);
  }
}

}  // namespace jzch::cuda
