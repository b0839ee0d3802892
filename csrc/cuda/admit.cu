#include "cuda/admit.cuh"

namespace jzch::cuda {
namespace {

// One block checks every segment, and then lets the write go ahead or records the fault.
JZCH_KERNEL GateKernel(WriteCall call, Plan plan) {
  __shared__ uint32_t fault;
  if (threadIdx.x == 0) fault = kNoFault;
  __syncthreads();
  for (int32_t segment = threadIdx.x; segment < call.table.segments; segment += kBlock) {
    const Fault own = CheckSegment(call, segment);
    if (own != kNoFault) atomicMax(&fault, static_cast<uint32_t>(own));
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  plan.totals->phases = fault == kNoFault ? call.control->phases : 0;
  if (call.table.heads[0].fault == kNoFault) call.table.heads[0].fault = fault;
}

// A thread owns a run. Its row is pinned only if its segment may have to evict.
JZCH_KERNEL PinKernel(WriteCall call, Plan plan) {
  if (!Runs(plan, kMark)) return;
  for (int64_t i = ThreadIndex(); i < plan.totals->runs; i += ThreadCount()) {
    const int32_t row = plan.runs[i].row;
    if (row < 0) continue;
    const int32_t segment = row / call.table.rows;
    if (MayEvict(call, segment, TallyOf(plan, segment))) call.table.slots[row].score |= kPinned;
  }
}

// A thread owns a run. The scan has ranked it among its segment's new ids, or among the held ones.
JZCH_KERNEL AssignKernel(WriteCall call, Plan plan) {
  if (!Runs(plan, kApply)) return;
  const Table& table = call.table;
  for (int64_t i = ThreadIndex(); i < plan.totals->runs; i += ThreadCount()) {
    Run run = plan.runs[i];
    if (run.row == kWaiting) continue;
    const auto segment = static_cast<int32_t>(plan.segments[run.start]);
    const Counts counts = Counts{plan.counts[run.start]} - plan.bounds[segment].before;
    if (call.action == kRemove) {
      if (run.row == kNone) continue;
      if (NeedsFetch(call, segment)) {
        MakeBlank(table.slots[run.row]);
        continue;
      }
      const Member& member = table.members[call.batch.members[run.entry]];
      Release<AtomicWords>(table, segment, member, run.row, counts.runs() - counts.unseen() - 1);
      continue;
    }
    if (run.row == kNone) {
      run.row = RowForRank(table, segment, counts.unseen() - 1);
      if (run.row == kNone) continue;
      const uint64_t id = call.batch.id(run.entry);
      const uint64_t hash = Hash(table.members[call.batch.members[run.entry]], id);
      Admit<AtomicWords>(table, segment, hash, id, run.row);
      run.flags = kAdmitted;
    }
    const Slot slot = table.slots[run.row];
    if (IsBlank(slot)) run.flags |= kAdmitted;
    if ((slot.score & kFresh) != 0) run.flags |= kZeroState;
    table.slots[run.row] = Touched(call, slot, Now(call, table.heads[segment]));
    plan.runs[i] = run;
  }
}

// A thread owns a run, and counts its id if it is still without a row.
JZCH_KERNEL CountKernel(WriteCall call, Plan plan) {
  if (!Runs(plan, kCount) || !UsesSketch(call)) return;
  for (int64_t i = ThreadIndex(); i < plan.totals->runs; i += ThreadCount()) {
    const Run run = plan.runs[i];
    if (run.row >= 0) continue;
    uint64_t hash = 0;
    const int32_t segment = RouterOf(call.table).Route(call.batch, run.entry, hash);
    Counters(call.table, segment, hash).Add<AtomicWords>();
  }
}

// A block owns a segment's sketch.
JZCH_KERNEL FadeKernel(WriteCall call, Plan plan) {
  if (!Runs(plan, kFinish) || !UsesSketch(call)) return;
  for (int32_t segment = blockIdx.x; segment < call.table.segments; segment += gridDim.x) {
    const Fade fade(call, segment);
    if (!fade.due()) continue;
    fade.Apply(threadIdx.x, kBlock);
    __syncthreads();  // Every thread has read the sightings.
    if (threadIdx.x == 0) call.table.heads[segment].sightings = 0;
  }
}

// One block, in which a thread owns some segments.
JZCH_KERNEL RecordKernel(WriteCall call, Plan plan) {
  __shared__ uint64_t dropped[2][kBlock];  // Before and after.
  uint64_t before = 0;
  uint64_t after = 0;
  for (int32_t segment = threadIdx.x; segment < call.table.segments; segment += kBlock) {
    Head& head = call.table.heads[segment];
    before += head.dropped;
    if (Runs(plan, kApply)) RecordApply(call, segment, TallyOf(plan, segment));
    if (Runs(plan, kFinish)) RecordFinish(call, segment);
    if (Runs(plan, kAudit)) Audit(head);
    after += head.dropped;
  }
  dropped[0][threadIdx.x] = before;
  dropped[1][threadIdx.x] = after;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int other = 1; other < kBlock; ++other) {
    before += dropped[0][other];
    after += dropped[1][other];
  }
  ReportDrops(call, before, after);
}

}  // namespace

void AssignRows(cudaStream_t stream, const WriteCall& call, const Plan& plan) {
  Launch("gate", GateKernel, stream, kBlock, call, plan);
  if (call.action != kRemove) {
    Launch("pin", PinKernel, stream, plan.size, call, plan);
    Evict(stream, call, plan);
  }
  Launch("assign", AssignKernel, stream, plan.size, call, plan);
  Launch("record", RecordKernel, stream, kBlock, call, plan);
  if (IsUpdate(call.action)) {
    Launch("count", CountKernel, stream, plan.size, call, plan);
    Launch("fade", FadeKernel, stream, int64_t{call.table.segments} * kBlock, call, plan);
  }
}

}  // namespace jzch::cuda
