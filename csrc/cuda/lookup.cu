// Lookup and pooling on a GPU, in live or frozen tables. Each launch serves many features, and each
// feature has its own blocks. A group of lanes sums a bag, with each lane on a few columns.
//
// A feature whose bags have one length, of up to kChunk entries, takes only LookupKernel. Its
// threads find one id each, and then its groups sum the bags.
//
// Other bags may be long, or lie between runs of padding. They take three kernels, so that no group
// walks more than a chunk of entries (see sums.cuh):
//   1. SpansKernel finds every id, and each bag's span of entries.
//   2. LongBagsKernel sums the chunks of the long bags.
//   3. PoolKernel sums each bag, from its entries or its chunks, and writes the output.
//
// For a table in host memory, staging.cu first finds the rows and copies them to the device.
#include <algorithm>
#include <tuple>
#include <vector>

#include "cuda/arena.cuh"
#include "cuda/block.cuh"
#include "cuda/kernels.h"
#include "cuda/reader.cuh"
#include "cuda/staging.cuh"

namespace jzch::cuda {
namespace {

using FeatureGrid = Grid<kPassFeatures>;

// The number of blocks of a pooling kernel that must fit on a multiprocessor.
template <class Row>
constexpr int kPoolBlocks = std::is_same_v<typename Row::Stored, Table> ? 5 : 3;

__device__ void ClearToken(uint32_t* token) {
  if (ThreadIndex() < 2) token[ThreadIndex()] = 0;
}

template <int N>
__device__ void Multiply(Columns<float, N>& sum, float factor) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum.at[i] *= factor;
}

// Sums consecutive bags of one length and one factor. It treats their entries as one stream, so
// that loads stay in flight from one bag to the next.
template <class Row, class Stored>
__device__ void PoolEqualBags(const Reader<Stored>& reader, int32_t first_bag, int32_t end_bag,
                              float factor, int32_t column) {
  Columns<float, Row::kColumns> sum{};
  int32_t place = reader.feature.PlaceOf(first_bag);
  const int32_t length = reader.job.length;
  int32_t left = length;  // The entries still to add for the current bag.
  const auto add = [&](const auto& vector) {
    AddScaled(sum, vector, 1.0F);
    if (--left > 0) return;
    Multiply(sum, factor);
    StoreColumns(reader.pass.out, place, column, sum);
    place += reader.feature.step;
    sum = {};
    left = reader.job.length;
  };
  reader.template ForEachVector<Row, 4>(first_bag * length, end_bag * length, column, add);
}

// A block owns adjacent bags of one feature. Its threads find an id each, and then its groups pool.
template <class Row>
JZCH_KERNEL_FITTING(kPoolBlocks<Row>)
LookupKernel(JZCH_PARAMETER Pass<typename Row::Stored> pass, JZCH_PARAMETER FeatureGrid grid) {
  ClearToken(pass.token);
  const Team team = grid.team();
  const Reader reader(pass, team);
  const Feature& feature = reader.feature;
  const Lanes lanes(reader.job.lanes);
  const uint32_t each = reader.job.each, owned = each * lanes.groups(), bags = feature.bags;
  const int32_t length = reader.job.length;
  const uint32_t first = team.block * owned, end = Min(first + owned, bags) * length;
  for (uint32_t i = first * length + threadIdx.x; i < end; i += kBlock) {
    const auto entry = static_cast<int32_t>(i);
    reader.Record(entry, ItemOf(pass.inputs, feature, entry));
  }
  __syncthreads();
  auto bag = static_cast<int32_t>(Min(first + lanes.group() * each, bags));
  for (auto left = static_cast<int32_t>(Min(each, bags - bag)); left > 0;) {
    const int32_t alike = feature.combiner == Combiner::kSum ? left : 1;
    const float factor = reader.CountedFactor(lanes, bag);
    for (int32_t column = lanes.lane() * Row::kColumns; column < reader.table.width;
         column += reader.job.lanes * Row::kColumns) {
      PoolEqualBags<Row>(reader, bag, bag + alike, factor, column);
    }
    bag += alike;
    left -= alike;
  }
}

// Adds the checksum terms of a warp's threads to the feature's checksum.
__device__ void AddToChecksum(BagChecksum& checksum, BagChecksum terms) {
  if (__any_sync(~0U, (terms.counts | terms.ids | terms.long_bags) != 0 ? 1 : 0) == 0) return;
  const Lanes warp(kWarp);
  terms = {warp.Sum(terms.counts), warp.Sum(terms.ids), warp.Sum(terms.long_bags)};
  if (warp.lane() != 0) return;
  atomicAdd(&checksum.counts, terms.counts);
  atomicAdd(&checksum.ids, terms.ids);
  if (terms.long_bags != 0) atomicAdd(&checksum.long_bags, terms.long_bags);
}

// A thread owns an entry: it finds the row, and widens the bounds of the entry's bag. The threads
// also sum the feature's checksum, over its entries and then over its bags.
template <class Stored>
JZCH_KERNEL_FITTING(6)
SpansKernel(JZCH_PARAMETER Pass<Stored> pass, JZCH_PARAMETER FeatureGrid grid) {
  const Team team = grid.team();
  const Reader reader(pass, team);
  const Feature& feature = reader.feature;
  const uint32_t size = feature.size, lane = threadIdx.x % kWarp;
  BagChecksum terms{};
  for (uint32_t entry = team.thread(); entry - lane < size; entry += team.threads()) {
    int32_t bag = kNone;
    if (entry < size) {
      const Item item = ItemOf(pass.inputs, feature, static_cast<int32_t>(entry));
      if (HasChecksum(feature)) terms.Add(EntryTerm(feature, item));
      bag = reader.Record(static_cast<int32_t>(entry), item);
    }
    const int32_t before = __shfl_up_sync(~0U, bag, 1), after = __shfl_down_sync(~0U, bag, 1);
    if (reader.has_counts()) CountInWarp(bag, [&](int32_t i) { return &reader.counts()[i]; });
    if (bag == kNone) continue;
    if (lane == 0 || before != bag) atomicMax(&reader.bounds()[bag].back, size - entry);
    if (lane == kWarp - 1 || after != bag) atomicMax(&reader.bounds()[bag].end, entry + 1);
  }
  if (!HasChecksum(feature)) return;
  for (int64_t bag = team.thread(); bag < feature.bags; bag += team.threads()) {
    terms.Add(BagTerm(pass.inputs, feature, static_cast<int32_t>(bag)));
  }
  AddToChecksum(*reader.job.checksum, terms);
}

// Presents a feature's weighted vectors as the Terms of sums.cuh.
template <class Row>
struct FeatureTerms : Reader<typename Row::Stored> {
  static constexpr int kChunkLoads = 4;

  using Reader<typename Row::Stored>::Reader;

  __device__ int32_t size() const { return this->feature.size; }
  __device__ int32_t width() const { return this->table.width; }
  __device__ int chunk_bits() const { return kChunkBits; }
  __device__ float* partials() const { return this->job.partials; }

  __device__ Span SpanOf(int32_t bag) const {
    const BagBounds bag_bounds = this->bounds()[bag];
    if (bag_bounds.end == 0) return {};
    return {size() - static_cast<int32_t>(bag_bounds.back), static_cast<int32_t>(bag_bounds.end)};
  }

  __device__ Span LongSpanAt(int32_t entry) const {
    const int32_t bag = ItemOf(this->pass.inputs, this->feature, entry).bag;
    return bag >= 0 && bag < this->feature.bags ? SpanOf(bag) : Span{};
  }

  template <int N, int kInFlight>
  __device__ Columns<float, N> Sum(int32_t start, int32_t count, int32_t column) const {
    Columns<float, N> sum{};
    this->template ForEachVector<Row, kInFlight>(
        start, start + count, column, [&](const auto& vector) { AddScaled(sum, vector, 1.0F); });
    return sum;
  }
};

// Sums the chunks of the long bags. SpansKernel has counted the entries of equal bags, so this
// kernel also multiplies their entries' scales by the bags' factors.
template <class Row>
JZCH_KERNEL LongBagsKernel(JZCH_PARAMETER Pass<typename Row::Stored> pass,
                           JZCH_PARAMETER FeatureGrid grid) {
  const Team team = grid.team();
  const FeatureTerms<Row> terms(pass, team);
  SumChunks<Row::kColumns>(terms, Lanes(terms.job.lanes), team);
  if (!terms.has_counts() || terms.records.scales == nullptr) return;
  float* scales = terms.records.scales + terms.feature.first_entry;
  for (int64_t entry = team.thread(); entry < terms.size(); entry += team.threads()) {
    scales[entry] *= terms.Factor(static_cast<int32_t>(entry) / terms.job.length);
  }
}

// A group of lanes owns a bag, and writes its vector. A feature that is not intact gets NaN.
template <class Row>
JZCH_KERNEL_FITTING(kPoolBlocks<Row>)
PoolKernel(JZCH_PARAMETER Pass<typename Row::Stored> pass, JZCH_PARAMETER FeatureGrid grid) {
  constexpr int N = Row::kColumns;
  ClearToken(pass.token);
  const Team team = grid.team();
  const FeatureTerms<Row> terms(pass, team);
  const Feature& feature = terms.feature;
  const Lanes lanes(terms.job.lanes);
  const bool intact = terms.job.checksum->intact();
  if (!intact && terms.records.table_ids != nullptr) {
    const int64_t threads = int64_t{team.blocks} * kBlock;
    for (int64_t entry = int64_t{team.block} * kBlock + threadIdx.x; entry < feature.size;
         entry += threads) {
      terms.records.table_ids[feature.first_entry + entry] = kNone;
    }
  }
  if (lanes.first_task(team) >= static_cast<uint32_t>(feature.bags)) return;
  const auto bag = static_cast<int32_t>(lanes.first_task(team));
  const Span own = terms.SpanOf(bag), span = intact ? own : Span{};
  const float factor = intact ? terms.Factor(bag) : NAN;
  for (int32_t column = lanes.lane() * N; column < terms.width(); column += lanes.size() * N) {
    auto sum = SumSpan<N>(terms, span, span.chunks(kChunkBits), column);
    Multiply(sum, factor);
    StoreColumns(pass.out, feature.PlaceOf(bag), column, sum);
  }
}

// A thread owns an id.
JZCH_KERNEL LocateKernel(LocateCall call) {
  ClearToken(call.token);
  const Router router = RouterOf(call.table);
  for (int64_t entry = ThreadIndex(); entry < call.batch.size; entry += ThreadCount()) {
    uint64_t hash = 0;
    const int32_t segment = router.Route(call.batch, entry, hash);
    const int32_t row =
        segment == kNone ? kNone : Find(call.table, segment, hash, call.batch.id(entry));
    call.rows[entry] = Located(call, segment, row);
  }
}

bool NeedsSpans(int64_t ids, int64_t bags, bool jagged) {
  return jagged || ids == 0 || ids > bags * kChunk;
}

BagChecksum* TakeBounds(Arena& arena, int64_t bags, bool jagged) {
  static_assert(sizeof(BagChecksum) <= kBoundsOffset * sizeof(BagBounds));
  const int64_t room_for_counts = jagged ? 0 : CeilDiv(bags, 2);
  return reinterpret_cast<BagChecksum*>(
      arena.Take<BagBounds>(kBoundsOffset + bags + room_for_counts));
}

float* TakePartials(Arena& arena, int64_t ids, int64_t width) {
  return arena.Take<float>(PartialRows(ids, kChunkBits) * width);
}

// Chooses each feature's number of lanes, allocates its scratch memory, and zeroes the part of that
// which must start at zero.
template <class Stored>
std::vector<FeatureJob> MakeJobs(cudaStream_t stream, const LookupCall<Stored>& call, Bytes scratch,
                                 Arena& arena) {
  int64_t entries = 0;
  for (const Feature& feature : call.features) entries += feature.size;
  // A small lookup gives each block fewer entries, so that it still fills the device.
  const int32_t block_entries = entries > 1 << 16 ? kBlock : kBlock / 8;
  std::vector<FeatureJob> jobs;
  for (const Feature& feature : call.features) {
    FeatureJob& job =
        jobs.emplace_back(FeatureJob{feature, feature.length(), 0, 0, false, nullptr, nullptr});
    job.lanes = static_cast<int16_t>(LanesFor(call.stacks[feature.stack].table.width));
    if (NeedsSpans(feature.size, feature.bags, feature.jagged())) {
      job.checksum = TakeBounds(arena, feature.bags, feature.jagged());
    } else {
      job.each =
          static_cast<int16_t>(Max(1, block_entries * job.lanes / kBlock / feature.length()));
    }
  }
  const Bytes cleared = arena.taken();
  for (FeatureJob& job : jobs) {
    const int32_t width = call.stacks[job.feature.stack].table.width;
    if (job.each == 0) job.partials = TakePartials(arena, job.feature.size, width);
  }
  RequireScratch(scratch, arena);
  Zero(stream, cleared);
  return jobs;
}

template <class Row, class Stored>
void RunPass(cudaStream_t stream, const Pass<Stored>& pass, int count) {
  const auto grid = [&](bool spans, auto threads_for) {
    return FeatureGrid(count, [&](int i) -> int64_t {
      const FeatureJob& job = pass.jobs[i];
      return (job.each == 0) == spans ? threads_for(job.feature, int64_t{job.lanes}, job.each) : 0;
    });
  };
  grid(false, [](const Feature& f, int64_t lanes, int each) {
    return CeilDiv(f.bags, each) * lanes;
  }).Launch("lookup", LookupKernel<Row>, stream, pass);
  grid(true, [](const Feature& f, int64_t, int) {
    return Limited(Max(f.size, f.bags));
  }).Launch("spans", SpansKernel<Stored>, stream, pass);
  grid(true, [](const Feature& f, int64_t lanes, int) {
    return Limited(PartialRows(f.size, kChunkBits) * lanes);
  }).Launch("long bags", LongBagsKernel<Row>, stream, pass);
  grid(true, [](const Feature& f, int64_t lanes, int) {
    return f.bags * lanes;
  }).Launch("pool", PoolKernel<Row>, stream, pass);
}

// Looks up the features whose tables the class `Row` can read, in as many passes as they need.
template <class Row, class Stored>
void LookUpKind(cudaStream_t stream, const LookupCall<Stored>& call,
                const std::vector<FeatureJob>& jobs) {
  Pass<Stored> pass{call.inputs, call.out, call.token, call.unseen_zeros, {}, {}};
  int stacks = 0, count = 0;
  int32_t last_stack = kNone;
  for (const FeatureJob& job : jobs) {
    const int32_t stack = job.feature.stack;
    if (!Row::Reads(call.stacks[stack].table)) continue;
    if (count == kPassFeatures || (stack != last_stack && stacks == kPassStacks)) {
      RunPass<Row>(stream, pass, count);
      stacks = count = 0;
    }
    if (count == 0 || stack != last_stack) pass.stacks[stacks++] = call.stacks[last_stack = stack];
    pass.jobs[count] = job;
    pass.jobs[count++].feature.stack = stacks - 1;
  }
  RunPass<Row>(stream, pass, count);
}

// Sorts the jobs so that each stack's features are adjacent. Blocks start in order, so the slowest
// jobs, with the widest rows and the longest bags, go first.
template <class Stored>
std::vector<FeatureJob> InOrder(const LookupCall<Stored>& call, std::vector<FeatureJob> jobs) {
  const auto key = [&](const FeatureJob& job) {
    const Feature& feature = job.feature;
    return std::tuple(-call.stacks[feature.stack].table.width, feature.stack, -feature.length());
  };
  std::stable_sort(jobs.begin(), jobs.end(),
                   [&](const FeatureJob& a, const FeatureJob& b) { return key(a) < key(b); });
  return jobs;
}

// Copies to the device the rows that are read from each stack in host memory. Returns the call with
// those copies in place of the stacks' weights.
LookupCall<Table> Staged(cudaStream_t stream, LookupCall<Table> call, std::vector<FeatureJob>& jobs,
                         Bytes scratch, Arena& arena) {
  std::vector<int64_t> entries(call.stacks.size());
  for (FeatureJob& job : jobs) {
    job.staged = call.stacks[job.feature.stack].table.on_host;
    entries[job.feature.stack] += job.feature.size;
  }
  for (size_t i = 0; i < entries.size(); ++i) {
    const Table& table = call.stacks[i].table;
    if (!table.on_host) continue;
    const Staging staging(arena, entries[i], int64_t{table.segments} * table.rows, RowBytes(table));
    RequireScratch(scratch, arena);
    call.stacks[i] = StageRows(stream, call, static_cast<int32_t>(i), staging);
  }
  return call;
}

}  // namespace

int64_t LookupScratchBytes(int64_t ids, int64_t width, int64_t bags, bool jagged) {
  if (!NeedsSpans(ids, bags, jagged)) return 0;
  Arena arena(nullptr);
  TakeBounds(arena, bags, jagged);
  TakePartials(arena, ids, width);
  return arena.needed();
}

void Lookup(cudaStream_t stream, const LookupCall<Table>& call, Bytes scratch) {
  Arena arena(scratch.data);
  std::vector<FeatureJob> jobs = InOrder(call, MakeJobs(stream, call, scratch, arena));
  const LookupCall<Table> staged = Staged(stream, call, jobs, scratch, arena);
  ForEachKind([&](auto weight, auto columns) {
    LookUpKind<LiveColumns<decltype(weight), decltype(columns)::value>>(stream, staged, jobs);
  });
}

void Lookup(cudaStream_t stream, const LookupCall<FrozenTable>& call, Bytes scratch) {
  Arena arena(scratch.data);
  const std::vector<FeatureJob> jobs = InOrder(call, MakeJobs(stream, call, scratch, arena));
  ForEachColumns([&](auto columns) {
    LookUpKind<FrozenColumns<decltype(columns)::value>>(stream, call, jobs);
  });
}

void Locate(cudaStream_t stream, const LocateCall& call) {
  Launch("locate", LocateKernel, stream, Max(call.batch.size, 1), call);
}

}  // namespace jzch::cuda
