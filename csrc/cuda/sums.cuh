// Sums a *span* of terms without atomics. A span is the entries of one bag in a lookup, or of one
// id in an update. Its sum depends only on its own terms and their order.
//
// A span of more than one chunk of terms is *long*. Many groups of lanes first sum its chunks into
// `partials`, and one group later adds those up. To give each chunk a row of `partials` without
// counting, all the terms are cut into aligned windows as long as a chunk. At most two chunks of
// long spans start in a window: one of a span that began earlier, and one of a span that begins
// there. So each window has two rows.
//
// A `Terms` type has these members:
//   - size(), width(), chunk_bits() and partials().
//   - LongSpanAt(place), the span that has this place. It may be empty unless that span is long.
//   - Sum<N, kInFlight>(start, count, column), which sums N columns of consecutive terms.
//   - kChunkLoads, the number of loads to keep in flight while summing a chunk.
#pragma once

#include "cuda/columns.cuh"

namespace jzch::cuda {

constexpr int kChunkBits = 8;
static_assert(1 << kChunkBits == kChunk);

struct Span {
  int32_t start, end;

  __device__ int32_t size() const { return end - start; }
  __device__ int32_t chunks(int bits) const { return ((size() - 1) >> bits) + 1; }
};

JZCH_HD int32_t PartialRows(int64_t terms, int chunk_bits) {
  return terms > 1 << chunk_bits ? 2 * static_cast<int32_t>(((terms - 1) >> chunk_bits) + 1) : 0;
}

// The partial sum of the chunk that starts at `place`.
template <class Terms>
__device__ float* PartialAt(const Terms& terms, int32_t place, bool begins_span) {
  const int64_t row = 2 * (place >> terms.chunk_bits()) + (begins_span ? 1 : 0);
  return terms.partials() + row * terms.width();
}

template <class Terms>
__device__ float* PartialOf(const Terms& terms, Span span, int32_t chunk) {
  return PartialAt(terms, span.start + (chunk << terms.chunk_bits()), chunk == 0);
}

// Sums a long span's partial sums `first`, `first + step` and so on below `end`, in that order.
template <int N, int kInFlight, class Terms>
__device__ Columns<float, N> SumPartials(const Terms& terms, Span span, int32_t first, int32_t step,
                                         int32_t end, int32_t column) {
  Columns<float, N> sum{};
#pragma unroll 1
  for (; first < end; first += kInFlight * step) {
    Columns<float, N> rows[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * step < end) {
        rows[k] = Load<N>(PartialOf(terms, span, first + k * step) + column);
      }
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) AddScaled(sum, rows[k], 1.0F);
  }
  return sum;
}

// Returns N columns of a span's sum. If `partials` is more than 1, the span is long, and this adds
// up its first `partials` partial sums.
template <int N, int kInFlight = 4, class Terms>
__device__ Columns<float, N> SumSpan(const Terms& terms, Span span, int32_t partials,
                                     int32_t column) {
  if (partials > 1) return SumPartials<N, kInFlight>(terms, span, 0, 1, partials, column);
  return terms.template Sum<N, kInFlight>(span.start, span.size(), column);
}

// Sums the chunks of all the long spans. A group of lanes owns one row of `partials`. Most rows
// have no chunk, and cost only a few loads.
template <int N, class Terms>
__device__ void SumChunks(const Terms& terms, const Lanes& lanes, const Team& team) {
  const int64_t length = 1 << terms.chunk_bits();
  const uint32_t tasks = PartialRows(terms.size(), terms.chunk_bits());
  for (uint32_t task = lanes.first_task(team); task < tasks; task += lanes.task_stride(team)) {
    const int64_t window = task / 2 * length;
    const bool begins_span = task % 2 == 1;
    const int64_t place = begins_span ? window + length - 1 : window;
    if (place >= terms.size()) continue;
    const Span span = terms.LongSpanAt(static_cast<int32_t>(place));
    if (span.size() <= length || span.start > place || (span.start >= window) != begins_span) {
      continue;
    }
    const int64_t start = window + (span.start & (length - 1));
    if (start >= span.end) continue;
    const auto first = static_cast<int32_t>(start);
    const auto count = static_cast<int32_t>(Min(length, span.end - start));
    for (int32_t column = lanes.lane() * N; column < terms.width(); column += lanes.size() * N) {
      Store(PartialAt(terms, first, begins_span) + column,
            terms.template Sum<N, Terms::kChunkLoads>(first, count, column));
    }
  }
}

}  // namespace jzch::cuda
