// Scans, reductions and counts across a block or a warp. Every thread of the block or warp must
// make each call.
#pragma once

#include "common/layout.h"
#include "cuda/launch.cuh"

namespace jzch::cuda {

struct Prefix {
  uint32_t before, total;
};

// The sum of `value` over the block's earlier threads, and over all of them.
__device__ inline Prefix ScanBlock(uint32_t value) {
  __shared__ uint32_t warp_totals[kBlock / kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned warp = threadIdx.x / kWarp;
  uint32_t sum = value;
  for (unsigned step = 1; step < kWarp; step *= 2) {
    const uint32_t earlier = __shfl_up_sync(~0U, sum, step);
    if (lane >= step) sum += earlier;
  }
  if (lane == kWarp - 1) warp_totals[warp] = sum;
  __syncthreads();
  Prefix prefix{sum - value, 0};
  for (unsigned other = 0; other < kBlock / kWarp; ++other) {
    if (other < warp) prefix.before += warp_totals[other];
    prefix.total += warp_totals[other];
  }
  __syncthreads();
  return prefix;
}

// Combines the block's values. The order must not matter.
template <class Combine>
__device__ uint64_t ReduceBlock(uint64_t value, Combine combine) {
  __shared__ uint64_t of_warps[kBlock / kWarp];
  for (int step = kWarp / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, step));
  }
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < kBlock / kWarp; ++warp) value = combine(value, of_warps[warp]);
  __syncthreads();
  return value;
}

// Adds one to counter_of(key) for each lane whose key is not kNone. Neighbouring lanes mostly have
// the same key, so the first counting lane makes one atomic add for all that share its key.
//
// It takes keys, and not pointers that may be null. With such pointers, ptxas 13.0 generates sm_90
// code that reads a register too soon after clearing it.
template <class CounterOf>
__device__ void CountInWarp(int32_t key, CounterOf counter_of) {
  const unsigned counting = __ballot_sync(~0U, key != kNone);
  if (counting == 0) return;
  const int first = LowestBit(counting);
  const bool shares = __shfl_sync(~0U, key, first) == key;
  const unsigned sharing = __ballot_sync(~0U, shares);
  if (static_cast<int>(threadIdx.x % kWarp) == first) {
    atomicAdd(counter_of(key), static_cast<uint32_t>(__popc(sharing)));
  } else if (key != kNone && !shares) {
    atomicAdd(counter_of(key), 1U);
  }
}

}  // namespace jzch::cuda
