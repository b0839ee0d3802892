// The gradients of a plan's runs, as Terms of sums.cuh.
#pragma once

#include "cuda/plan.cuh"

namespace jzch::cuda {

struct Summands {
  static constexpr int kChunkLoads = 8;

  Plan plan;
  const float* values;
  int32_t width;
  float* partials = plan.partials;

  JZCH_HD int32_t size() const { return plan.size; }

  // A long run reaches at least half a chunk to one side of each of its places.
  __device__ Span LongSpanAt(int32_t place) const {
    constexpr int32_t kHalf = kChunk / 2;
    const uint32_t key = plan.keys[place];
    const bool reaches = (place >= kHalf && plan.keys[place - kHalf] == key) ||
                         (place < plan.size - kHalf && plan.keys[place + kHalf] == key);
    if (!reaches || key == plan.missing()) return {};
    return {static_cast<int32_t>(LowerBound(plan.keys, place, key)), plan.EndOfRun(place)};
  }

  template <int N, int kInFlight>
  __device__ Columns<float, N> Sum(int32_t start, int32_t count, int32_t column) const {
    return SumRows<N, kInFlight>(count, column, [&](int32_t i) {
      const Term term = plan.terms[start + i];
      return ScaledRow{values + int64_t{term.bag} * width, term.scale};
    });
  }
};

// Sums the chunks of the ids that have more than one.
void SumHotIds(cudaStream_t stream, const Summands& from);

}  // namespace jzch::cuda
