// How a lookup finds and reads vectors: one overload for a live table, and one for a frozen one.
#pragma once

#include "common/frozen.h"
#include "cuda/columns.cuh"

namespace jzch::cuda {

// What an entry reads: see SourceOf.
__device__ inline int32_t FindSource(const LookupCall& call, int64_t entry) {
  uint64_t hash = 0;
  const int32_t segment = RouterOf(call.table).Route(call.batch, entry, hash);
  if (segment == kNone) return kNone;
  if (FaultOf(call.table) != kNoFault) return kUnknown;
  return SourceOf(call, Find(call.table, segment, hash, call.batch.id(entry)));
}

__device__ inline int32_t FindSource(const FrozenCall& call, int64_t entry) {
  const int32_t number = call.batch.members[entry];
  if (!call.table.Has(number)) return kNone;
  const FrozenMember& member = call.table.members[number];
  const uint64_t id = call.batch.id(entry), hash = Hash(member.source(), id);
  const Shelving place = ShelvingOf(call.table, member, hash);
  if (place.shard == kNone) return kNone;
  return SourceOf(call, Find(call.table, member, place, hash, id));
}

// N columns of what an entry with no row reads.
template <class T, int N>
__device__ Columns<T, N> RowlessVector(const Member& member, uint64_t id, int32_t source,
                                       int32_t column) {
  Columns<T, N> vector;
  if (source == kInitial) {
    InitialVector(member, Hash(member, id)).Fill(column, N, vector.at);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) vector.at[i] = Round<T>(NAN);
  }
  return vector;
}

// Calls use(i, source, vector) in order for `count` entries from `start`, with several rows in
// flight. A vector is N columns from `column`: zeros past the row's end, or if the source is kNone.
template <class T, int N, int kInFlight, class SourceAt, class Use>
__device__ void ForEachVector(const LookupCall& call, int64_t start, int32_t count, int32_t column,
                              SourceAt source_at, Use use) {
  const Table& table = call.table;
  const T* weights = static_cast<const T*>(table.weights) + column;
  for (int32_t first = 0; first < count; first += kInFlight) {
    int32_t sources[kInFlight];
    Columns<T, N> vectors[kInFlight] = {};
    int32_t lowest = 0;
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      sources[k] = source_at(Min(first + k, count - 1));
      lowest = Min(lowest, sources[k]);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (sources[k] >= 0 && column < table.width) {
        vectors[k] = Load<N>(weights + int64_t{sources[k]} * table.width);
      }
    }
    if (lowest < kNone) {
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (sources[k] >= kNone || first + k >= count) continue;
        const int64_t entry = start + first + k;
        vectors[k] = RowlessVector<T, N>(table.members[call.batch.members[entry]],
                                         call.batch.id(entry), sources[k], column);
      }
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k < count) use(first + k, sources[k], vectors[k]);
    }
  }
}

// The words of a record that N columns need. Loading them takes no branch on the type of storage,
// so the loads of several rows overlap.
template <int N>
struct Coded {
  uint32_t scale, bias, words[N];
};

template <class T, int N, int kInFlight, class SourceAt, class Use>
__device__ void ForEachVector(const FrozenCall& call, int64_t start, int32_t count, int32_t column,
                              SourceAt source_at, Use use) {
  const FrozenTable& table = call.table;
  const int32_t bits = BitsOf(table.storage), leading = LeadingWords(table.storage);
  const uint32_t mask = ~0U >> (32 - bits);
  for (int32_t first = 0; first < count; first += kInFlight) {
    int32_t sources[kInFlight];
    Coded<N> coded[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      sources[k] = first + k < count ? source_at(first + k) : kNone;
      if (sources[k] < 0 || column >= table.width) continue;
      const uint32_t* codes = table.record(sources[k]) + leading;
      coded[k].scale = codes[-2];  // Or the id, which Decode then ignores.
      coded[k].bias = codes[-1];
#pragma unroll
      for (int i = 0; i < N; ++i) coded[k].words[i] = codes[(column + i) * bits / 32];
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k >= count) continue;
      Columns<float, N> vector{};
      if (sources[k] < kNone) {
        FillRowless(call, sources[k], start + first + k, column, N, vector.at);
      } else if (sources[k] != kNone) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const uint32_t code = coded[k].words[i] >> (column + i) * bits % 32 & mask;
          vector.at[i] = Decode(table.storage, code, BitCast<float>(coded[k].scale),
                                BitCast<float>(coded[k].bias));
        }
      }
      use(first + k, sources[k], vector);
    }
  }
}

}  // namespace jzch::cuda
