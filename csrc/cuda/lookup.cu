// Lookup and pooling, in a live or a frozen table.
//
// Equal bags of up to kChunk entries take one kernel, which finds and sums. Other bags may be long
// or lie between runs of padding. There one kernel finds every id and each bag's span, and the bags
// are then summed as in sums.cuh, so no group of lanes walks more than a chunk of entries.
#include "cuda/arena.cuh"
#include "cuda/kernels.h"
#include "cuda/sources.cuh"
#include "cuda/sums.cuh"

namespace jzch::cuda {
namespace {

__device__ void ClearToken(uint32_t* token) {
  if (ThreadIndex() < 2) token[ThreadIndex()] = 0;
}

// Sums the equal bags [first_bag, end_bag) over the N columns that each lane has, from `column`.
// The lanes each find one id, and then read the rows together, in batch order.
template <class T, int N, class Call>
__device__ void PoolEqualBags(const Call& call, const Lanes& lanes, int32_t first_bag,
                              int32_t end_bag, int32_t column) {
  const Batch& batch = call.batch;
  const int32_t width = call.table.width;

  float* out = call.out + int64_t{first_bag} * width + column;
  Columns<float, N> sum{};
  int32_t left = batch.length;  // Of the entries of the bag that `sum` is for.
  const auto close_bag = [&] {
    if (column < width) Store(out, sum);  // Lanes past the row's end only find ids.
    out += width;
    sum = {};
    left = batch.length;
  };

  const int64_t end = int64_t{end_bag} * batch.length;
  for (int64_t tile = int64_t{first_bag} * batch.length; tile < end; tile += lanes.size()) {
    const int64_t own = tile + lanes.lane();
    int32_t own_source = kNone;
    float own_scale = 0;
    if (own < end) {
      call.rows[own] = own_source = FindSource(call, own);
      own_scale = own_source == kNone ? 0 : batch.scale(own);
    }
    ForEachVector<T, N, 4>(
        call, tile, static_cast<int32_t>(Min<int64_t>(lanes.size(), end - tile)), column,
        [&](int32_t i) { return lanes.From(i, own_source); },
        [&](int32_t i, int32_t /*source*/, const Columns<T, N>& vector) {
          AddScaled(sum, vector, batch.scales == nullptr ? 1.0F : lanes.From(i, own_scale));
          if (--left == 0) close_bag();
        });
  }
  for (int32_t bag = first_bag; batch.length == 0 && bag < end_bag; ++bag) close_bag();
}

// A group of lanes owns `run` adjacent bags, so that short bags too keep every lane probing.
template <class T, int N, class Call>
JZCH_KERNEL LookupKernel(Call call, int group, int32_t run) {
  ClearToken(call.token);
  const Lanes lanes(group);
  const int64_t bags = call.batch.bags;
  for (int64_t task = lanes.first_task(); task * run < bags; task += lanes.task_stride()) {
    const auto first_bag = static_cast<int32_t>(task * run);
    const auto end_bag = static_cast<int32_t>(Min(task * run + run, bags));
    for (int32_t first = 0; first < call.table.width; first += group * N) {
      PoolEqualBags<T, N>(call, lanes, first_bag, end_bag, first + lanes.lane() * N);
    }
  }
}

// How far a bag's present entries reach toward each end of the batch. Zeros mean that it has none.
struct alignas(8) Reach {
  uint32_t back;  // The batch's size, less the first.
  uint32_t end;
};

// A thread owns an entry.
template <class Call>
JZCH_KERNEL SpansKernel(Call call, Reach* reaches) {
  const Batch& batch = call.batch;
  const auto bag_of = [&](int64_t entry) {
    const int32_t member = entry >= 0 && entry < batch.size ? batch.members[entry] : kNone;
    return member >= 0 && member < call.table.member_count ? batch.owner(entry) : kNone;
  };
  for (int64_t entry = ThreadIndex(); entry < batch.size; entry += ThreadCount()) {
    const int32_t bag = bag_of(entry);
    call.rows[entry] = bag == kNone ? kNone : FindSource(call, entry);
    if (bag == kNone) continue;
    if (bag_of(entry - 1) != bag) {
      atomicMax(&reaches[bag].back, static_cast<uint32_t>(batch.size - entry));
    }
    if (bag_of(entry + 1) != bag) atomicMax(&reaches[bag].end, static_cast<uint32_t>(entry + 1));
  }
}

// The batch's scaled vectors, as Terms of sums.cuh.
template <class T, class Call>
struct Vectors {
  static constexpr int kChunkLoads = 4;

  Call call;
  const Reach* reaches;
  float* partials;
  int32_t width = call.table.width;

  JZCH_HD int32_t size() const { return call.batch.size; }

  __device__ Span SpanOf(int64_t bag) const {
    const Reach reach = reaches[bag];
    if (reach.end == 0) return {};
    return {size() - static_cast<int32_t>(reach.back), static_cast<int32_t>(reach.end)};
  }

  __device__ Span LongSpanAt(int32_t entry) const {
    const int32_t bag = call.batch.owner(entry);
    return bag == kNone ? Span{} : SpanOf(bag);
  }

  template <int N, int kInFlight>
  __device__ Columns<float, N> Sum(int32_t start, int32_t count, int32_t column) const {
    Columns<float, N> sum{};
    ForEachVector<T, N, kInFlight>(
        call, start, count, column, [&](int32_t i) { return call.rows[start + i]; },
        [&](int32_t i, int32_t source, const Columns<T, N>& vector) {
          if (source != kNone) AddScaled(sum, vector, call.batch.scale(start + i));
        });
    return sum;
  }
};

// A group of lanes owns a bag.
template <class T, int N, class Call>
JZCH_KERNEL PoolKernel(Vectors<T, Call> vectors, int group) {
  ClearToken(vectors.call.token);
  const Lanes lanes(group);
  const int64_t bags = vectors.call.batch.bags;
  for (int64_t bag = lanes.first_task(); bag < bags; bag += lanes.task_stride()) {
    const Span span = vectors.SpanOf(bag);
    for (int32_t column = lanes.lane() * N; column < vectors.width; column += group * N) {
      Store(vectors.call.out + bag * vectors.width + column, SumSpan<N>(vectors, span, column));
    }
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
  return ids > 0 && (jagged || ids > bags * kChunk);
}

struct Workspace {
  Workspace(void* base, int64_t ids, int64_t width, int64_t bags)
      : arena(base),
        reaches(arena.Take<Reach>(bags)),
        cleared(arena.taken()),
        partials(arena.Take<float>(PartialRows(ids) * width)) {}

  Arena arena;
  Reach* reaches;
  Bytes cleared;
  float* partials;
};

template <class T, int N, class Call>
void LookUpSpans(cudaStream_t stream, const Call& call, Bytes scratch) {
  const Batch& batch = call.batch;
  RequireScratch(scratch, LookupScratchBytes(batch.size, call.table.width, batch.bags, true));
  const Workspace space(scratch.data, batch.size, call.table.width, batch.bags);
  const Vectors<T, Call> vectors{call, space.reaches, space.partials};
  const int group = LanesFor(vectors.width, N);
  Zero(stream, space.cleared);
  Launch("spans", SpansKernel<Call>, stream, batch.size, call, space.reaches);
  SumChunks<N>(stream, vectors);
  Launch("pool", PoolKernel<T, N, Call>, stream, Max<int64_t>(int64_t{batch.bags} * group, 1),
         vectors, group);
}

template <class T, int N, class Call>
void LookUp(cudaStream_t stream, const Call& call, Bytes scratch) {
  const Batch& batch = call.batch;
  if (NeedsSpans(batch.size, batch.bags, batch.owners != nullptr)) {
    LookUpSpans<T, N>(stream, call, scratch);
    return;
  }
  const int group = LanesFor(call.table.width, N);
  const int32_t run = Max(1, group / Max(1, batch.length));
  const int64_t threads = Max<int64_t>(CeilDiv(batch.bags, run) * group, 1);
  Launch("lookup", LookupKernel<T, N, Call>, stream, threads, call, group, run);
}

}  // namespace

int64_t LookupScratchBytes(int64_t ids, int64_t width, int64_t bags, bool jagged) {
  return NeedsSpans(ids, bags, jagged) ? Workspace(nullptr, ids, width, bags).arena.needed() : 0;
}

void Lookup(cudaStream_t stream, const LookupCall& call, Bytes scratch) {
  WithColumns(call.table, IsAligned(call.out), [&](auto weight, auto columns) {
    LookUp<decltype(weight), decltype(columns)::value>(stream, call, scratch);
  });
}

void Lookup(cudaStream_t stream, const FrozenCall& call, Bytes scratch) {
  WithColumnsOf(call.table.width, IsAligned(call.out), [&](auto columns) {
    LookUp<float, decltype(columns)::value>(stream, call, scratch);
  });
}

void Locate(cudaStream_t stream, const LocateCall& call) {
  Launch("locate", LocateKernel, stream, Max(call.batch.size, 1), call);
}

}  // namespace jzch::cuda
