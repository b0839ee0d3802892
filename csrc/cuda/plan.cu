// Builds the plan of a write or a merge (see plan.cuh). KeysKernel, with a thread for each entry,
// finds the entry's row and gives it a sort key. CUB then sorts the entries of all the stacks
// together, and runs.cu finds the runs of equal keys.
#include "cuda/arena.cuh"
#include "cuda/atomics.cuh"
#include "cuda/kernels.h"
#include "cuda/ranks.cuh"
#include "cuda/runs.cuh"
#include "cuda/sort.cuh"

namespace jzch::cuda {
namespace {

// Returns the id's representative, which is the first of its entries to claim a cell. `cells` is a
// hash set that is at most half full. A cell holds its entry's index plus one, or 0 if empty.
__device__ uint32_t ClaimCell(const Batch& batch, uint32_t* cells, uint32_t entry, uint64_t hash) {
  const uint32_t size = 2U * batch.size;
  const int32_t table_index = batch.table_ids[entry];
  uint32_t cell = Scale(static_cast<uint32_t>(Mix64(hash + table_index)), size);
  for (;; cell = cell + 1 == size ? 0 : cell + 1) {
    uint32_t taken =
        // Load before the atomic, or all the entries of a frequent id would queue for this cell.
        AtomicWords::Load(&cells[cell]);
    if (taken == 0) taken = atomicCAS(&cells[cell], 0U, entry + 1);
    if (taken == 0) return entry;
    const uint32_t other = taken - 1;
    if (batch.id(other) == batch.id(entry) && batch.table_ids[other] == table_index) return other;
  }
}

// Finds a candidate's IdStatus, and tallies it in its segment. `row` is the result of looking in
// the index. Returns the value for Run::row.
__device__ int32_t Classify(const Plan& plan, int32_t segment, uint64_t hash, int32_t row) {
  SegmentInfo& info = plan.segment_info[segment];
  switch (plan.has_table() ? StatusOf(plan.call, segment, hash, row) : IdStatus::kNeedsRow) {
    case IdStatus::kNeedsRow:
      atomicAdd(&info.tally.unseen, 1U);
      break;
    case IdStatus::kTakesReserved:
      atomicAdd(&info.tally.reserved, 1U);
      [[fallthrough]];
    case IdStatus::kHasRow:
      atomicAdd(&info.tally.held, 1U);
      break;
    case IdStatus::kUnfetched:
      atomicMax(&info.unfetched, 1U);
      atomicMax(&plan.totals->unfetched, 1U);
      [[fallthrough]];
    case IdStatus::kWaits:
      row = kWaiting;
      atomicAdd(&info.tally.waiting, 1U);
  }
  if (IsRanked(plan, row)) {
    atomicAdd(&info.ranked, 1U);
    plan.bins[atomicAdd(&plan.totals->ranked, 1U)] = 0;
  }
  return row;
}

// Returns the sort key of an entry whose bag is in range, relative to the stack's first key.
__device__ uint32_t KeyOf(const Plan& plan, uint32_t entry) {
  const Batch& batch = plan.call.batch;
  const Table& table = plan.call.table;
  const int32_t hint = batch.hint(entry);
  if (plan.call.trusts_hints && IsUpdate(plan.call) && static_cast<uint32_t>(hint) < plan.rows &&
      static_cast<uint32_t>(batch.table_ids[entry]) < static_cast<uint32_t>(table.table_count)) {
    return hint;
  }
  uint64_t hash = 0;
  const int32_t segment = plan.router().Route(batch, entry, hash);
  if (segment == kNone) return plan.rows + batch.size;
  int32_t row = kNone;
  if (plan.has_table()) {
    const uint64_t id = batch.id(entry);
    row = IsRowOf(table, segment, id, hint) ? hint : Find(table, segment, hash, id);
    if (row != kNone && !IsReserved(table.slots[row]) && !IsRanked(plan, row)) return row;
  }
  const uint32_t representative = ClaimCell(batch, plan.cells, entry, hash);
  if (representative == entry) plan.candidates[entry] = Classify(plan, segment, hash, row);
  return plan.rows + representative;
}

// A thread owns a segment. It checks the segment, and records any fault in the totals. For a
// bfloat16 table it also stores the segment's hash key.
__device__ void CheckSegments(const Plan& plan, const Team& team) {
  const WriteCall& call = plan.call;
  Totals& totals = *plan.totals;
  for (int64_t segment = team.thread(); segment < call.table.segments; segment += team.threads()) {
    const Head& head = call.table.heads[segment];
    const uint32_t fault = CheckSegment(call, static_cast<int32_t>(segment));
    if (fault != kNoFault) atomicMax(&totals.fault, fault);
    if (Audit(head) != kNoFault) atomicMax(&totals.unfetched, 1U);
    if (call.table.bf16) {
      plan.segment_info[segment].hash_key =
          HashKey(TableOf(call.table, static_cast<int32_t>(segment)));
    }
  }
}

// A thread owns an entry, and writes the key and value to be sorted. Nothing here writes to the
// table.
JZCH_KERNEL_FITTING(4) KeysKernel(JZCH_PARAMETER Plans plans, JZCH_PARAMETER StackGrid grid) {
  const Team team = grid.team();
  const Plan& plan = plans.of[team.job];
  const Batch& batch = plan.call.batch;
  CheckSegments(plan, team);
  const auto places = static_cast<uint32_t>(PaddedPlaces(batch.size));
  for (uint32_t entry = team.thread(); entry < places; entry += team.threads()) {
    const int32_t bag = entry < static_cast<uint32_t>(batch.size) ? batch.bag_id(entry) : kNone;
    plan.keys[entry] = bag == kNone ? plan.missing() : plan.first_key + KeyOf(plan, entry);
    if (plan.entries != nullptr) {
      plan.entries[entry] = static_cast<int32_t>(entry);
    } else {
      plan.sources[entry] = bag;
    }
  }
}

// The scratch memory of some plans.
class Workspace {
 public:
  // Allocates all the plans' arrays, apart from those that the sort moves. Divide sets those.
  Workspace(void* base, Plans& plans) : arena(base) {
    int64_t places = 0;
    for (int i = 0; i < plans.count; ++i) {
      Plan& plan = plans.of[i];
      plan.totals = arena.Take<Totals>(1);
      plan.segment_info = arena.Take<SegmentInfo>(plan.segments);
      plan.cells = arena.Take<uint32_t>(int64_t{2} * plan.size());
      places += PaddedPlaces(plan.size());
    }
    cleared = arena.taken();
    for (int i = 0; i < plans.count; ++i) {
      Plan& plan = plans.of[i];
      const int64_t size = plan.size(), padded = PaddedPlaces(size);
      const bool scaled = plan.call.batch.scales != nullptr;
      plan.busy = arena.Take<int32_t>(plan.segments);
      plan.sources = arena.Take<int32_t>(MovesEntries(plan) ? padded : 0);
      plan.scales = arena.Take<float>(scaled ? padded : 0);
      plan.actions = arena.Take<int32_t>(plan.tile != 0 ? padded : 0);
      plan.hashes = arena.Take<uint64_t>(plan.tile != 0 && plan.call.table.bf16 ? padded : 0);
      plan.runs = arena.Take<Run>(size);
      plan.cuts = arena.Take<int32_t>(plan.tiles() + 1);
      plan.candidates = arena.Take<int32_t>(size);
      plan.bins = arena.Take<uint32_t>(size);
      plan.partials = arena.Take<float>(int64_t{PartialRows(size, plan.chunk_bits())} * plan.width);
    }
    keys = {arena.Take<uint32_t>(places), arena.Take<uint32_t>(places)};
    values = {arena.Take<int32_t>(places), arena.Take<int32_t>(places)};
    cub = {arena.Take<char>(CubBytes(places)), static_cast<size_t>(CubBytes(places))};
  }

  // Points each plan at its part of the sort's current key and value buffers, which the sort may
  // swap. Returns the number of places to sort, up to the end of the last plan's entries.
  int32_t Divide(Plans& plans) const {
    int64_t first = 0, end = 0;
    for (int i = 0; i < plans.count; ++i) {
      Plan& plan = plans.of[i];
      plan.keys = keys.data + first;
      (MovesEntries(plan) ? plan.entries : plan.sources) = values.data + first;
      end = first + plan.size();
      first += PaddedPlaces(plan.size());
    }
    return static_cast<int32_t>(end);
  }

  Arena arena;
  Bytes cleared, cub;
  Buffers<uint32_t> keys;
  Buffers<int32_t> values;

 private:
  static bool MovesEntries(const Plan& plan) {
    return plan.call.batch.scales != nullptr || !plan.has_table();
  }
};

// Computes the keys, sorts the entries and lists the runs. It takes its memory from the front of
// `scratch`, and returns a piece of it that later calls of CUB may use.
Bytes Sort(cudaStream_t stream, Plans& plans, Bytes& scratch) {
  Workspace space(scratch.data, plans);
  RequireScratch(scratch, space.arena);
  const size_t taken = space.arena.taken().size;
  scratch = {static_cast<char*>(scratch.data) + taken, scratch.size - taken};
  Zero(stream, space.cleared);
  const int32_t places = space.Divide(plans);
  // A thread takes several entries, since starting a block costs as much as its work on one.
  const auto threads_for = [&](const Plan& plan) {
    const int64_t each = places > 1 << 18 ? 4 : 1;
    return Limited(Max<int64_t>(PaddedPlaces(plan.size()) / each, plan.segments));
  };
  const StackGrid grid = GridOver(plans, threads_for);
  grid.Launch("keys", KeysKernel, stream, plans);
  const int bits = KeyBits(plans.of[plans.count - 1].missing());
  if (places > 0) SortPairs(stream, space.cub, space.keys, space.values, places, bits);
  space.Divide(plans);
  ListRuns(stream, plans, grid);
  return space.cub;
}

// Small batches take shorter tiles, to fill the device.
int32_t TileFor(int64_t entries) { return entries > 1 << 17 ? 1 << kTileBits : 16; }

}  // namespace

int64_t ScratchBytes(int64_t ids, int64_t width, int64_t segments) {
  const float scale = 1;
  Plans plans{{}, 1};
  Plan& plan = plans.of[0];
  plan.call.batch.size = static_cast<int32_t>(ids);
  plan.call.batch.scales = &scale;
  plan.call.table.bf16 = true;
  plan.segments = static_cast<int32_t>(segments);
  plan.width = static_cast<int32_t>(width);
  plan.tile = plan.width <= 4 * kWarp ? TileFor(0) : 0;
  return Workspace(nullptr, plans).arena.needed();
}

Plans PlanWrites(cudaStream_t stream, const std::vector<WriteCall>& calls, size_t first,
                 Bytes& scratch) {
  Plans plans{};
  int64_t keys = 0, places = 0;
  for (size_t i = first; i < calls.size() && plans.count < kWriteStacks; ++i) {
    const WriteCall& call = calls[i];
    const int64_t rows = int64_t{call.table.segments} * call.table.rows, size = call.batch.size;
    if (keys + rows + size > UINT32_MAX - 1 || places + size > kMaxCount) break;
    Plan& plan = plans.of[plans.count++];
    plan.call = call;
    plan.segments = call.table.segments;
    plan.width = AppliesRule(call) ? call.table.width : 0;
    plan.rows = static_cast<uint32_t>(rows);
    plan.first_key = static_cast<uint32_t>(keys);
    plan.lanes = LanesFor(call.table.width);
    keys += rows + size + 1;
    places += PaddedPlaces(size);
  }
  for (int i = 0; i < plans.count; ++i) {
    if (HasTiles(plans.of[i].call)) plans.of[i].tile = TileFor(places);
  }
  Sort(stream, plans, scratch);
  return plans;
}

Plans PlanMerge(cudaStream_t stream, const MergeCall& call, Bytes scratch, Bytes& cub) {
  Plans plans{{}, 1};
  Plan& plan = plans.of[0];
  plan.call.batch = call.batch;
  plan.call.values = call.values;
  plan.merge_router = call.router;
  plan.segments = call.router.segments;
  plan.width = call.width;
  plan.lanes = LanesFor(call.width);
  cub = Sort(stream, plans, scratch);
  return plans;
}

void Zero(cudaStream_t stream, Bytes buffer) {
  if (buffer.size > 0) Check(cudaMemsetAsync(buffer.data, 0, buffer.size, stream), "memset");
}

}  // namespace jzch::cuda
