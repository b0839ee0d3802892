// The sum of a span of terms, in the CPU's order and without atomics. A span is a bag's entries, or
// an id's.
//
// A span of more than kChunk terms is long: many groups first sum its chunks into `partials`. Cut
// the terms into tiles of kChunk. At most two chunks of long spans start in a tile, one of a span
// that began earlier and one that begins a span, so each tile has two rows of `partials`.
//
// A type of Terms has `size()`, `width`, `partials`, `LongSpanAt(place)`, which may be empty unless
// a long span has the place, `Sum<N, kInFlight>(start, count, column)`, and `kChunkLoads`, the
// loads in flight for a chunk.
#pragma once

#include "common/calls.h"
#include "cuda/columns.cuh"

namespace jzch::cuda {

struct Span {
  int32_t start, end;

  __device__ int32_t size() const { return end - start; }
};

JZCH_HD int64_t PartialRows(int64_t terms) {
  return terms > kChunk ? 2 * CeilDiv(terms, kChunk) : 0;
}

// The partial sum of the chunk that starts at `place`.
template <class Terms>
__device__ float* PartialAt(const Terms& terms, int64_t place, bool begins_span) {
  return terms.partials + (2 * (place / kChunk) + (begins_span ? 1 : 0)) * terms.width;
}

struct ScaledRow {
  const float* row;
  float scale;
};

// Sums `count` rows in order, with several loads in flight.
template <int N, int kInFlight, class RowAt>
__device__ Columns<float, N> SumRows(int32_t count, int32_t column, RowAt row_at) {
  Columns<float, N> sum{};
  if (count == 1) {  // As for most ids.
    const ScaledRow term = row_at(0);
    AddScaled(sum, Load<N>(term.row + column), term.scale);
    return sum;
  }
#pragma unroll 1
  for (int32_t first = 0; first < count; first += kInFlight) {
    // All the addresses come first, or each load would wait for the next one's address.
    ScaledRow terms[kInFlight];
    Columns<float, N> rows[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) terms[k] = row_at(Min(first + k, count - 1));
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) rows[k] = Load<N>(terms[k].row + column);
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k < count) AddScaled(sum, rows[k], terms[k].scale);
    }
  }
  return sum;
}

// N columns of a span's sum. SumChunks must have run.
template <int N, int kInFlight = 4, class Terms>
__device__ Columns<float, N> SumSpan(const Terms& terms, Span span, int32_t column) {
  if (span.size() <= kChunk) {
    return terms.template Sum<N, kInFlight>(span.start, span.size(), column);
  }
  return SumRows<N, kInFlight>(
      static_cast<int32_t>(CeilDiv(span.size(), kChunk)), column, [&](int32_t i) {
        return ScaledRow{PartialAt(terms, span.start + i * kChunk, i == 0), 1.0F};
      });
}

// A group of lanes owns one row of `partials`. Most rows have no chunk, and cost a few loads.
template <int N, class Terms>
JZCH_KERNEL ChunksKernel(Terms terms, int group) {
  const Lanes lanes(group);
  const int64_t tasks = PartialRows(terms.size());
  for (int64_t task = lanes.first_task(); task < tasks; task += lanes.task_stride()) {
    const int64_t tile = task / 2 * kChunk;
    const bool begins_span = task % 2 == 1;
    const int64_t place = begins_span ? tile + kChunk - 1 : tile;
    if (place >= terms.size()) continue;
    const Span span = terms.LongSpanAt(static_cast<int32_t>(place));
    if (span.size() <= kChunk || span.start > place || (span.start >= tile) != begins_span) {
      continue;
    }
    const int64_t chunk =
        span.start + (begins_span ? 0 : CeilDiv(tile - span.start, kChunk) * kChunk);
    if (chunk >= span.end) continue;
    const auto count = static_cast<int32_t>(Min<int64_t>(kChunk, span.end - chunk));
    for (int32_t column = lanes.lane() * N; column < terms.width; column += group * N) {
      Store(PartialAt(terms, chunk, begins_span) + column,
            terms.template Sum<N, Terms::kChunkLoads>(static_cast<int32_t>(chunk), count, column));
    }
  }
}

template <int N, class Terms>
void SumChunks(cudaStream_t stream, const Terms& terms) {
  const int group = LanesFor(terms.width, N);
  Launch("chunks", ChunksKernel<N, Terms>, stream, PartialRows(terms.size()) * group, terms, group);
}

}  // namespace jzch::cuda
