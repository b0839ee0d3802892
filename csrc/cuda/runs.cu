// The kernel that follows a plan's sort, with a thread for each place. The thread at the last place
// of a run touches the run's row, and either marks that place for a tile to update or lists the
// run. Deciding this here takes one thread, where the later kernels would spend a group of lanes.
// The kernel also finds where the tiles start, and lists the busy segments.
#include "cuda/atomics.cuh"
#include "cuda/block.cuh"
#include "cuda/ranks.cuh"
#include "cuda/runs.cuh"

namespace jzch::cuda {
namespace {

// Touches a run's row, and pins it if an eviction must spare it. Notes in the run whether the row
// was reserved or fresh.
//
// This runs before the segment is restamped or evicts. So the slot is restamped here first, and
// restamping it again changes nothing. A touch clears the pin, so the pin is put back until the row
// is written.
__device__ void MarkRow(const Plan& plan, Run& run) {
  const WriteCall& call = plan.call;
  Slot slot = call.table.slots[run.row];
  run.admitted = IsReserved(slot);
  run.fresh = (slot.score & kFresh) != 0;
  const SegmentInfo& info = plan.segment_info[run.segment];
  if (call.table.bf16) run.hash = Hash(info.hash_key, Join(slot.low, slot.high));
  const bool may_evict = MayEvict(call, run.segment, {0, info.tally.unseen, 0, 0});
  if (may_evict && plan.Runs(kMark)) slot.score |= kPinned;
  if (plan.Runs(kApply)) {
    const uint32_t pin = may_evict && plan.Runs(kEvict) ? slot.score & kPinned : 0;
    if (call.timed && plan.Runs(kMark)) slot = Restamper(call, run.segment).Restamped(slot);
    slot = Touched(call, slot, Now(call, call.table.heads[run.segment]));
    slot.score |= pin;
  }
  call.table.slots[run.row] = slot;
}

__device__ void ListRun(const Plan& plan, Run run) {
  const bool is_hot = plan.has_table() && run.span.chunks(plan.chunk_bits()) > kHotChunks;
  const uint32_t number = is_hot ? plan.size() - 1 - atomicAdd(&plan.totals->hot_runs, 1U)
                                 : atomicAdd(&plan.totals->runs, 1U);
  if (plan.has_table() && IsRanked(plan, run.row)) {
    run.next = JoinBin(plan, BinOf(plan, run), number);
  }
  plan.runs[number] = run;
}

// Handles the run that ends at this place, and returns the tile's action there. Unless the run was
// already tallied as a candidate, it sets `untallied` to the run's segment, for the caller to
// count.
__device__ int32_t EndRun(const Plan& plan, int32_t place, uint32_t key, int32_t& untallied) {
  const WriteCall& call = plan.call;
  const int32_t representative = plan.Representative(key);
  Run run{};
  run.row = plan.RowOf(key);
  if (representative >= 0) {
    run.table_index = call.batch.table_ids[representative];
    run.segment = plan.router().Route(call.batch, representative, run.hash);
  } else {
    run.segment = run.row / call.table.rows;
    untallied = run.segment;
  }
  if (run.row >= 0 && !call.is(Operation::kErase)) MarkRow(plan, run);
  if (run.row == kWaiting && UsesSketch(call) && plan.Runs(kCount)) {
    SketchCounters(call.table, run.segment, run.hash).Add<AtomicWords>();
  }

  const int32_t chunk = 1 << plan.chunk_bits();
  const bool is_long = place >= chunk && plan.keys[place - chunk] == key;
  if (plan.tile != 0 && representative < 0 && !is_long && !(run.fresh && call.state_width > 0)) {
    if (plan.hashes != nullptr) plan.hashes[place] = run.hash;
    return run.row;
  }
  if (run.row != kWaiting) {
    run.span = {plan.EdgeOfRun(place, -1), place + 1};
    ListRun(plan, run);
  }
  return is_long ? kStorePartial : kDropSum;
}

// Returns where the work of the tile at `first_place` starts. That is the first place, from there
// on, at which a run or a chunk of a long run starts.
__device__ int32_t CutAt(const Plan& plan, int64_t first_place) {
  const auto place = static_cast<int32_t>(Min<int64_t>(first_place, plan.size() - 1));
  const uint32_t key = plan.keys[place];
  if (first_place > place && key != plan.missing()) return plan.size();
  const int32_t start = plan.EdgeOfRun(place, -1);
  if (key == plan.missing()) return start;
  const int32_t reach = Min((start - place) & ((1 << kTileBits) - 1), plan.size() - place);
  if (reach > 0 && plan.keys[place + reach - 1] == key) return place + reach;
  return reach > 0 ? plan.EdgeOfRun(place, 1) + 1 : place;
}

// Whether a segment needs an entire block in admit.cu: to give out or free rows, to decay its
// sketch, or to restamp its rows.
__device__ bool IsBusy(const Plan& plan, int32_t segment) {
  const WriteCall& call = plan.call;
  const SegmentInfo& info = plan.segment_info[segment];
  const bool may_decay =
      UsesSketch(call) && (info.tally.waiting > 0 || SketchDecay(call, segment).due());
  return info.ranked > 0 || call.table.heads[segment].wanted > 0 || may_decay ||
         Restamper(call, segment).due();
}

// In three loops, a thread owns a tile, then a segment, and then a place and any run that ends
// there. The searches for the tiles' cuts are the slowest, so they start first.
JZCH_KERNEL_FITTING(6) RunsKernel(JZCH_PARAMETER Plans plans, JZCH_PARAMETER StackGrid grid) {
  const Team team = grid.team();
  const Plan& plan = plans.of[team.job];
  const Batch& batch = plan.call.batch;
  if (plan.totals->fault != kNoFault) return;
  const int64_t cuts = plan.tiles() > 0 ? plan.tiles() + 1 : 0;
  for (int64_t tile = team.thread(); tile < cuts; tile += team.threads()) {
    plan.cuts[tile] = CutAt(plan, tile * plan.tile);
  }
  const int64_t segments = plan.call.table.segments;
  for (int64_t i = team.threads() - 1 - team.thread(); i < segments; i += team.threads()) {
    if (!IsBusy(plan, static_cast<int32_t>(i))) continue;
    SegmentInfo& info = plan.segment_info[i];
    info.busy = 1;
    info.first_ranked = atomicAdd(&plan.totals->listed, info.ranked);
    plan.busy[atomicAdd(&plan.totals->busy_segments, 1U)] = static_cast<int32_t>(i);
  }
  const uint32_t size = batch.size, lane = threadIdx.x % kWarp;
  const auto places = static_cast<uint32_t>(PaddedPlaces(size));
  for (uint32_t place = team.thread(); place - lane < places; place += team.threads()) {
    const uint32_t key = place < size ? plan.keys[place] : plan.missing();
    const uint32_t next_key = place + 1 < size ? plan.keys[place + 1] : plan.missing();
    int32_t action = kContinue;
    int32_t untallied = kNone;
    if (key == plan.missing()) {
      // A tile may load a missing entry's gradient before it drops the sum, so that must be in
      // range.
      if (place < places) plan.sources[place] = 0;
      if (place < places && plan.scales != nullptr) plan.scales[place] = 0;
    } else {
      if (plan.entries != nullptr) {
        plan.sources[place] = batch.bag_id(plan.entries[place]);
        if (plan.scales != nullptr) plan.scales[place] = batch.scales[plan.entries[place]];
      }
      if (key != next_key) action = EndRun(plan, static_cast<int32_t>(place), key, untallied);
    }
    if (plan.actions != nullptr && place < places) plan.actions[place] = action;
    CountInWarp(untallied, [&](int32_t segment) { return &plan.segment_info[segment].tally.held; });
  }
}

}  // namespace

void ListRuns(cudaStream_t stream, const Plans& plans, const StackGrid& grid) {
  grid.Launch("runs", RunsKernel, stream, plans);
}

}  // namespace jzch::cuda
