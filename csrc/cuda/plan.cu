// Sorts a batch into runs of equal ids. In every kernel here, a thread owns one entry.
#include "common/cache.h"
#include "common/index.h"
#include "cuda/kernels.h"
#include "cuda/plan.cuh"
#include "cuda/sort.cuh"

namespace jzch::cuda {
namespace {

// Hands out aligned pieces of scratch memory. With a null base it only measures.
class Arena {
 public:
  explicit Arena(void* base) : base_(static_cast<char*>(base)) {}

  template <class T>
  T* Take(int64_t count) {
    constexpr size_t kAlign = 256;
    size_t start = used_ + -(reinterpret_cast<uintptr_t>(base_) + used_) % kAlign;
#ifdef JZCH_EMULATION
    start = emulation::AfterRedZone(base_, used_, start);
#endif
    used_ = start + count * sizeof(T);
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + start);
  }

  size_t used() const { return used_; }

 private:
  char* base_;
  size_t used_ = 0;
};

struct Workspace {
  Workspace(void* base, int64_t ids, int64_t width, int64_t segment_count) {
    Arena arena(base);
    plan.totals = arena.Take<Totals>(1);
    plan.bounds = arena.Take<Bounds>(segment_count);
    cleared = arena.used();
    plan.terms = arena.Take<Term>(ids);
    plan.runs = arena.Take<Run>(ids + 1);
    plan.partials = arena.Take<float>(2 * CeilDiv(ids, kChunk) * width);
    hashes = {arena.Take<uint64_t>(ids), arena.Take<uint64_t>(ids)};
    entries = {arena.Take<int32_t>(ids), arena.Take<int32_t>(ids)};
    segments = {arena.Take<uint32_t>(ids), arena.Take<uint32_t>(ids)};
    cub = {arena.Take<char>(CubBytes(ids)), static_cast<size_t>(CubBytes(ids))};
    bytes = arena.used();
  }

  Plan plan{};
  Buffers<uint64_t> hashes;
  Buffers<int32_t> entries;
  Buffers<uint32_t> segments;
  Bytes cub;
  size_t cleared, bytes;
};

// What routes the batch. A table's router is read on the device, since its base is in the heads.
struct Routing {
  WriteCall write;
  Router fixed;

  __device__ bool has_table() const { return write.table.heads != nullptr; }
  __device__ Router router() const { return has_table() ? RouterOf(write.table) : fixed; }
};

JZCH_KERNEL
HashKernel(Routing routing, Batch batch, uint64_t* hashes, int32_t* entries) {
  const Router router = routing.router();
  for (int64_t entry = ThreadIndex(); entry < batch.size; entry += ThreadCount()) {
    uint64_t hash = 0;
    router.Route(batch, entry, hash);
    hashes[entry] = hash;
    entries[entry] = static_cast<int32_t>(entry);
  }
}

JZCH_KERNEL
SegmentKernel(Routing routing, Batch batch, const uint64_t* hashes, const int32_t* entries,
              uint32_t* segments) {
  const Router router = routing.router();
  for (int64_t place = ThreadIndex(); place < batch.size; place += ThreadCount()) {
    const int32_t entry = entries[place];
    const int32_t segment = router.SegmentOf(batch.members[entry], hashes[place]);
    segments[place] = segment == kNone || batch.owner(entry) == kNone ? router.segments : segment;
  }
}

// The row that a write has for an id: a real one, kNone if it asks for one, or kWaiting.
__device__ int32_t FindRow(const WriteCall& call, const Plan& plan, int32_t segment,
                           int32_t entry) {
  const uint64_t id = call.batch.id(entry);
  const uint64_t hash = Hash(call.table.members[call.batch.members[entry]], id);
  const int32_t row = Find(call.table, segment, hash, id);
  const Standing standing = StandingOf(call, segment, hash, row);
  if (standing == Standing::kTakesBlank) atomicAdd(&plan.bounds[segment].blank, 1U);
  if (standing == Standing::kUnfetched) atomicMax(&call.table.heads[segment].unfetched, 1U);
  if (standing != Standing::kWaits && standing != Standing::kUnfetched) return row;
  atomicAdd(&plan.bounds[segment].waiting, 1U);
  return kWaiting;
}

// Flags the first entry of each run for the scan, and finds its row.
JZCH_KERNEL
FindKernel(Routing routing, Batch batch, Plan plan, int32_t* rows) {
  for (int64_t place = ThreadIndex(); place < plan.size; place += ThreadCount()) {
    uint64_t counts = 0;
    if (plan.has(place)) {
      const int32_t entry = plan.entries[place];
      const uint32_t segment = plan.segments[place];
      const uint64_t id = batch.id(entry);
      plan.terms[place] = {batch.owner(entry), batch.scale(entry)};
      if (place == 0 || plan.segments[place - 1] != segment ||
          batch.id(plan.entries[place - 1]) != id) {
        const int32_t row = routing.has_table()
                                ? FindRow(routing.write, plan, static_cast<int32_t>(segment), entry)
                                : kNone;
        rows[place] = row;
        counts = Join(1, row == kNone ? 1 : 0);
      }
    }
    plan.counts[place] = counts;
  }
}

JZCH_KERNEL RunsKernel(Plan plan, const int32_t* rows) {
  for (int64_t place = ThreadIndex(); place < plan.size; place += ThreadCount()) {
    if (!plan.has(place)) continue;
    const Counts before{place == 0 ? 0 : plan.counts[place - 1]};
    const Counts after{plan.counts[place]};
    const uint32_t segment = plan.segments[place];
    const auto start = static_cast<int32_t>(place);
    const bool last = place + 1 == plan.size;
    if (after.runs() != before.runs()) {
      plan.runs[before.runs()] = {start, plan.entries[place], rows[place], 0};
    }
    if (place == 0 || plan.segments[place - 1] != segment) plan.bounds[segment].before = before;
    if (last || plan.segments[place + 1] != segment) plan.bounds[segment].after = after;
    if (last || !plan.has(place + 1)) {
      plan.runs[after.runs()] = {start + 1, 0, kNone, 0};
      plan.totals->runs = static_cast<int32_t>(after.runs());
    }
  }
}

}  // namespace

int64_t ScratchBytes(int64_t ids, int64_t width, int64_t segments) {
  return static_cast<int64_t>(Workspace(nullptr, ids, width, segments).bytes) + 256;
}

Plan MakePlan(cudaStream_t stream, const WriteCall* write, const Router& router, const Batch& batch,
              int32_t width, Bytes scratch) {
  const Routing routing{write != nullptr ? *write : WriteCall{}, router};
  const int32_t segment_count = write != nullptr ? write->table.segments : router.segments;
  const int32_t size = batch.size;
  if (static_cast<int64_t>(scratch.size) < ScratchBytes(size, width, segment_count)) {
    throw std::invalid_argument("scratch is too small");
  }
  const Workspace space(scratch.data, size, width, segment_count);
  Plan plan = space.plan;
  plan.size = size;
  plan.segment_count = segment_count;
  Zero(stream, {scratch.data, space.cleared});
  if (size == 0) return plan;

  // Two stable sorts: by hash, then by segment. The second parts the stacked tables, and sets the
  // missing entries aside without reserving a hash for them.
  auto hashes = space.hashes;
  auto entries = space.entries;
  auto segments = space.segments;
  Launch("hash", HashKernel, stream, size, routing, batch, hashes.data, entries.data);
  SortPairs(stream, space.cub, hashes, entries, size, 64);
  Launch("segment", SegmentKernel, stream, size, routing, batch, hashes.data, entries.data,
         segments.data);
  int bits = 1;
  while (int64_t{segment_count} >> bits != 0) ++bits;
  SortPairs(stream, space.cub, segments, entries, size, bits);
  plan.entries = entries.data;
  plan.segments = segments.data;

  // The sorts are done with these buffers.
  plan.counts = hashes.data;
  int32_t* rows = entries.spare;
  Launch("find", FindKernel, stream, size, routing, batch, plan, rows);
  PrefixSum(stream, space.cub, plan.counts, size);
  Launch("runs", RunsKernel, stream, size, plan, rows);
  return plan;
}

void Zero(cudaStream_t stream, Bytes buffer) {
  if (buffer.size > 0) Check(cudaMemsetAsync(buffer.data, 0, buffer.size, stream), "memset");
}

}  // namespace jzch::cuda
