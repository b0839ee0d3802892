// Sorts a batch into runs of equal ids.
#include "cuda/arena.cuh"
#include "cuda/atomics.cuh"
#include "cuda/block.cuh"
#include "cuda/kernels.h"
#include "cuda/plan.cuh"
#include "cuda/sort.cuh"

namespace jzch::cuda {
namespace {

struct Workspace {
  Workspace(void* base, int64_t ids, int64_t width, int64_t segments) : arena(base) {
    plan.totals = arena.Take<Totals>(1);
    plan.shares = arena.Take<Share>(segments);
    plan.bin_sizes = arena.Take<uint32_t>(ids);
    plan.bin_lists = arena.Take<uint32_t>(ids);
    cells = arena.Take<uint32_t>(2 * ids);
    cleared = arena.taken();
    plan.terms = arena.Take<Term>(ids);
    plan.runs = arena.Take<Run>(ids);
    plan.rivals = arena.Take<Rival>(ids);
    plan.partials = arena.Take<float>(PartialRows(ids) * width);
    keys = {arena.Take<uint32_t>(ids), arena.Take<uint32_t>(ids)};
    entries = {arena.Take<int32_t>(ids), arena.Take<int32_t>(ids)};
    plan.cub = {arena.Take<char>(CubBytes(ids)), static_cast<size_t>(CubBytes(ids))};
  }

  Arena arena;
  Plan plan{};
  uint32_t* cells;
  Bytes cleared;
  Buffers<uint32_t> keys;
  Buffers<int32_t> entries;
};

// What routes the batch. A table's router is read on the device, since its base is in the heads.
struct Routing {
  WriteCall write;
  Router fixed;

  __device__ bool has_table() const { return write.table.heads != nullptr; }
  __device__ Router router() const { return has_table() ? RouterOf(write.table) : fixed; }
};

// The one entry that stands for all those of an id: the first to claim a cell. `cells` is a hash
// set, at most half full, of one more than each such entry.
__device__ uint32_t StandIn(const Batch& batch, uint32_t* cells, uint32_t entry, uint64_t hash) {
  const uint32_t size = 2U * batch.size;
  const int32_t member = batch.members[entry];
  uint32_t cell = Scale(static_cast<uint32_t>(Mix64(hash + member)), size);
  for (;; cell = cell + 1 == size ? 0 : cell + 1) {
    uint32_t taken =
        AtomicWords::Load(&cells[cell]);  // A hot id's entries must not all queue here.
    if (taken == 0) taken = atomicCAS(&cells[cell], 0U, entry + 1);
    if (taken == 0) return entry;
    const uint32_t other = taken - 1;
    if (batch.id(other) == batch.id(entry) && batch.members[other] == member) return other;
  }
}

// A thread owns a segment, and adds what the write must know of it to the totals.
__device__ void CheckSegments(const WriteCall& call, Totals& totals) {
  for (int64_t segment = ThreadIndex(); segment < call.table.segments; segment += ThreadCount()) {
    const Head& head = call.table.heads[segment];
    const uint32_t fault = CheckSegment(call, static_cast<int32_t>(segment));
    if (fault != kNoFault) atomicMax(&totals.fault, fault);
    if (Audit(head) != kNoFault) atomicMax(&totals.unfetched, 1U);
    if (head.dropped != 0) atomicAdd(&totals.dropped_before, head.dropped);
  }
}

// A thread owns an entry.
JZCH_KERNEL KeysKernel(Routing routing, Batch batch, Plan plan, uint32_t* cells, uint32_t* keys,
                       int32_t* entries) {
  const Router router = routing.router();
  const Table& table = routing.write.table;
  CheckSegments(routing.write, *plan.totals);
  for (int64_t entry = ThreadIndex(); entry < batch.size; entry += ThreadCount()) {
    uint64_t hash = 0;
    const int32_t segment = router.Route(batch, entry, hash);
    uint32_t key = plan.missing();
    if (segment != kNone && batch.owner(entry) != kNone) {
      int32_t row = kNone;
      if (routing.has_table()) {
        const uint64_t id = batch.id(entry);
        const int32_t hint = batch.hint(entry);
        row = IsRowOf(table, segment, id, hint) ? hint : Find(table, segment, hash, id);
      }
      key = row != kNone ? row
                         : plan.rows + StandIn(batch, cells, static_cast<uint32_t>(entry), hash);
    }
    keys[entry] = key;
    entries[entry] = static_cast<int32_t>(entry);
  }
}

// Settles what a write makes of a run. Returns the count of its segment's tally that it adds to.
__device__ uint32_t* Classify(const Routing& routing, const Batch& batch, const Plan& plan,
                              Run& run) {
  const WriteCall& call = routing.write;
  if (run.row != kNone && !IsBlank(call.table.slots[run.row])) {
    return &plan.shares[run.row / call.table.rows].tally.held;
  }
  uint64_t hash = 0;
  const int32_t segment = routing.router().Route(batch, plan.entries[run.span.start], hash);
  Share& share = plan.shares[segment];
  switch (routing.has_table() ? StandingOf(call, segment, hash, run.row) : Standing::kAsks) {
    case Standing::kAsks:
      return &share.tally.unseen;
    case Standing::kTakesBlank:
      atomicAdd(&share.tally.blank, 1U);
      [[fallthrough]];
    case Standing::kHasRow:
      return &share.tally.held;
    case Standing::kUnfetched:
      atomicMax(&share.unfetched, 1U);
      atomicMax(&plan.totals->unfetched, 1U);
      [[fallthrough]];
    default:
      run.row = kWaiting;
      return &share.tally.waiting;
  }
}

// A thread owns a place, and lists the run that starts there. A block's runs stay together, so rows
// are later visited nearly in order of address.
JZCH_KERNEL RunsKernel(Routing routing, Batch batch, Plan plan) {
  __shared__ uint32_t first_run;
  for (int64_t tile = ThreadIndex() - threadIdx.x; tile < plan.size; tile += ThreadCount()) {
    const int64_t place = tile + threadIdx.x;
    const uint32_t key = place < plan.size ? plan.keys[place] : plan.missing();
    Run run{};
    uint32_t* count = nullptr;
    if (key != plan.missing()) {
      const int32_t entry = plan.entries[place];
      plan.terms[place] = {batch.owner(entry), batch.scale(entry)};
      if (place == 0 || plan.keys[place - 1] != key) {
        const auto start = static_cast<int32_t>(place);
        run = {
            {start, plan.EndOfRun(start)}, key < plan.rows ? static_cast<int32_t>(key) : kNone, 0};
        count = Classify(routing, batch, plan, run);
      }
    }
    CountInWarp(count);
    const Prefix prefix = ScanBlock(count != nullptr ? 1 : 0);
    if (threadIdx.x == 0) first_run = atomicAdd(&plan.totals->runs, prefix.total);
    __syncthreads();
    if (count != nullptr) plan.runs[first_run + prefix.before] = run;
  }
}

}  // namespace

int64_t ScratchBytes(int64_t ids, int64_t width, int64_t segments) {
  return Workspace(nullptr, ids, width, segments).arena.needed();
}

Plan MakePlan(cudaStream_t stream, const WriteCall* write, const Router& router, const Batch& batch,
              int32_t width, Bytes scratch) {
  const Routing routing{write != nullptr ? *write : WriteCall{}, router};
  const int32_t segments = write != nullptr ? write->table.segments : router.segments;
  RequireScratch(scratch, ScratchBytes(batch.size, width, segments));
  Workspace space(scratch.data, batch.size, width, segments);
  Plan plan = space.plan;
  plan.size = batch.size;
  plan.segments = segments;
  plan.rows = segments * routing.write.table.rows;
  Zero(stream, space.cleared);
  Launch("keys", KeysKernel, stream, Max(plan.size, routing.write.table.segments), routing, batch,
         plan, space.cells, space.keys.data, space.entries.data);
  if (plan.size == 0) return plan;

  int bits = 1;
  while (uint64_t{plan.missing()} >> bits != 0) ++bits;
  SortPairs(stream, plan.cub, space.keys, space.entries, plan.size, bits);
  plan.keys = space.keys.data;
  plan.entries = space.entries.data;
  Launch("runs", RunsKernel, stream, plan.size, routing, batch, plan);
  return plan;
}

void Zero(cudaStream_t stream, Bytes buffer) {
  if (buffer.size > 0) Check(cudaMemsetAsync(buffer.data, 0, buffer.size, stream), "memset");
}

}  // namespace jzch::cuda
