// The sum of a run's terms, in the CPU's order and without atomics.
//
// A run of more than kChunk entries is hot: many groups first sum its chunks into `partials`. Cut
// the sorted entries into tiles of kChunk. At most two chunks of hot runs start in a tile, one of a
// run that began earlier and one that begins a run, so each tile has two rows of `partials`.
#pragma once

#include "cuda/columns.cuh"
#include "cuda/plan.cuh"

namespace jzch::cuda {

struct Summands {
  Plan plan;
  const float* values;
  int32_t width;

  // The partial sum of the chunk that starts at `place`.
  __device__ float* partial(int64_t place, bool begins_run) const {
    return plan.partials + (2 * (place / kChunk) + (begins_run ? 1 : 0)) * width;
  }
};

struct ScaledRow {
  const float* row;
  float scale;
};

// Sums `count` rows in order, with several loads in flight.
template <int N, class RowAt>
__device__ Columns<float, N> SumRows(int32_t count, int32_t column, RowAt row_at) {
  constexpr int kInFlight = N > 4 ? 2 : 4;
  Columns<float, N> sum{};
  for (int32_t first = 0; first < count; first += kInFlight) {
    Columns<float, N> rows[kInFlight] = {};
    float scales[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k >= count) continue;
      const ScaledRow term = row_at(first + k);
      rows[k] = Load<N>(term.row + column);
      scales[k] = term.scale;
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) AddScaled(sum, rows[k], scales[k]);
  }
  return sum;
}

template <int N>
__device__ Columns<float, N> SumTerms(const Summands& from, int64_t start, int32_t count,
                                      int32_t column) {
  return SumRows<N>(count, column, [&](int32_t i) {
    const Term term = from.plan.terms[start + i];
    return ScaledRow{from.values + int64_t{term.bag} * from.width, term.scale};
  });
}

// N columns of the sum of the run at [start, end). SumHotChunks must have run.
template <int N>
__device__ Columns<float, N> SumRun(const Summands& from, int32_t start, int32_t end,
                                    int32_t column) {
  if (end - start <= kChunk) return SumTerms<N>(from, start, end - start, column);
  return SumRows<N>(static_cast<int32_t>(CeilDiv(end - start, kChunk)), column, [&](int32_t i) {
    return ScaledRow{from.partial(start + int64_t{i} * kChunk, i == 0), 1.0F};
  });
}

void SumHotChunks(cudaStream_t stream, const Summands& from);

}  // namespace jzch::cuda
