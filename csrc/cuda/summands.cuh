// Presents the gradients of a plan's runs as the Terms of sums.cuh.
#pragma once

#include "cuda/plan.cuh"

namespace jzch::cuda {

struct Summands {
  static constexpr int kChunkLoads = 8;

  const Plan& plan;

  __device__ int32_t size() const { return plan.size(); }
  __device__ int32_t width() const { return plan.width; }
  __device__ int chunk_bits() const { return plan.chunk_bits(); }
  __device__ float* partials() const { return plan.partials; }

  // A long run reaches at least half a chunk to one side of each of its places.
  __device__ Span LongSpanAt(int32_t place) const {
    const int32_t half = 1 << (chunk_bits() - 1);
    const uint32_t key = plan.keys[place];
    const bool reaches = (place >= half && plan.keys[place - half] == key) ||
                         (place < size() - half && plan.keys[place + half] == key);
    if (!reaches || key == plan.missing()) return {};
    return {plan.EdgeOfRun(place, -1), plan.EdgeOfRun(place, 1) + 1};
  }

  // Sums `count` terms in order, with several loads in flight.
  template <int N, int kInFlight>
  __device__ Columns<float, N> Sum(int32_t start, int32_t count, int32_t column) const {
    const Values& values = plan.call.values;
    Columns<float, N> sum{};
#pragma unroll 1
    for (; count > 0; count -= kInFlight) {
      // All the addresses come first, or each load would wait for the next one's address.
      int32_t sources[kInFlight];
      LoadedColumns<N> terms[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) sources[k] = plan.sources[start + Min(k, count - 1)];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (k < count) terms[k] = LoadedColumns<N>(values, sources[k], column);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (k >= count) break;
        const float scale = plan.scales != nullptr ? plan.scales[start + k] : 1.0F;
        AddScaled(sum, terms[k].value(values.bf16), scale);
      }
      start += Min(kInFlight, count);
    }
    return sum;
  }
};

// Sums the chunks of the long runs, in the stacks that have values and no tiles.
void SumLongRuns(cudaStream_t stream, const Plans& plans);

}  // namespace jzch::cuda
