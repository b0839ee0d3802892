// Launching kernels, and dividing their work among threads and among groups of lanes.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/portable.h"

namespace jzch::cuda {

constexpr int kBlock = 256;
constexpr int kWarp = 32;
// Several waves on the largest device. Kernels loop over whatever work is left.
#ifndef JZCH_MAX_BLOCKS
#define JZCH_MAX_BLOCKS 8192
#endif
constexpr int64_t kMaxBlocks = JZCH_MAX_BLOCKS;

// A kernel of which a multiprocessor must fit so many blocks: 2 allow 128 registers a thread, 3
// allow 80 and 4 allow 64. Left to itself, ptxas spills a few to fit more blocks.
// The same code takes more registers from sm_100 on, so there one block fewer must fit, down to 2.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
#define JZCH_KERNEL_FITTING(blocks) \
  __global__ void __launch_bounds__(kBlock, (blocks) - ((blocks) > 2))
#else
#define JZCH_KERNEL_FITTING(blocks) __global__ void __launch_bounds__(kBlock, blocks)
#endif
#define JZCH_KERNEL JZCH_KERNEL_FITTING(2)

inline void Check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(status));
  }
}

// Launches enough blocks for `threads` threads, up to kMaxBlocks, or nothing if there are none.
template <class... Params, class... Args>
void Launch(const char* name, void (*kernel)(Params...), cudaStream_t stream, int64_t threads,
            const Args&... args) {
  if (threads == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(Min(CeilDiv(threads, kBlock), kMaxBlocks)));
  config.blockDim = dim3(kBlock);
  config.stream = stream;
  Check(cudaLaunchKernelEx(&config, kernel, args...), name);
}

__device__ inline int64_t ThreadIndex() { return int64_t{blockIdx.x} * kBlock + threadIdx.x; }
__device__ inline int64_t ThreadCount() { return int64_t{gridDim.x} * kBlock; }

// Adjacent lanes of a warp that share one task. Their number is a power of two. Groups of one warp
// may diverge, so each synchronises only its own lanes.
class Lanes {
 public:
  __device__ explicit Lanes(int size)
      : size_(size),
        lane_(static_cast<int>(threadIdx.x) & (size - 1)),
        mask_(~0U >> (kWarp - size) << (threadIdx.x % kWarp - lane_)) {}

  __device__ int size() const { return size_; }
  __device__ int lane() const { return lane_; }
  __device__ int64_t first_task() const { return ThreadIndex() >> LowestBit(size_); }
  __device__ int64_t task_stride() const { return ThreadCount() >> LowestBit(size_); }

  template <class T>
  __device__ T From(int lane, T value) const {
    return __shfl_sync(mask_, value, lane, size_);
  }

  // Every lane gets the same bits.
  __device__ float Sum(float value) const {
    for (int step = size_ / 2; step > 0; step /= 2) {
      value += __shfl_xor_sync(mask_, value, step, size_);
    }
    return value;
  }

  __device__ void Sync() const { __syncwarp(mask_); }

 private:
  int size_, lane_;
  unsigned mask_;
};

// The fewest lanes that cover a row at `columns` columns a lane, up to a warp.
inline int LanesFor(int32_t width, int columns) {
  int lanes = 1;
  while (lanes < kWarp && lanes * columns < width) lanes *= 2;
  return lanes;
}

}  // namespace jzch::cuda
