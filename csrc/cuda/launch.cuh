// Launching kernels, and dividing their work among threads and among groups of lanes.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/portable.h"

namespace jzch::cuda {

constexpr int kBlock = 256;
constexpr int kWarp = 32;
// The limit on a looping kernel's blocks. It is several waves on the largest device.
#ifndef JZCH_MAX_BLOCKS
#define JZCH_MAX_BLOCKS 8192
#endif
constexpr int64_t kMaxBlocks = JZCH_MAX_BLOCKS;

// JZCH_KERNEL_FITTING(n) declares a kernel of which n blocks must fit on a multiprocessor. That
// limits a thread's registers: to 128 for 2 blocks, 80 for 3, 64 for 4 and 48 for 5. Without a
// bound, ptxas spills a few registers in order to fit more blocks. The numbers are tuned for sm_90.
// The same code takes more registers on other architectures, so fewer blocks are required there.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ == 900
#define JZCH_FITTING(blocks) (blocks)
#elif __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 900
#define JZCH_FITTING(blocks) ((blocks) - ((blocks) > 2))
#else
#define JZCH_FITTING(blocks) ((blocks) > 4 ? 3 : 2)
#endif
#define JZCH_KERNEL_FITTING(blocks) __global__ void __launch_bounds__(kBlock, JZCH_FITTING(blocks))
#define JZCH_KERNEL JZCH_KERNEL_FITTING(2)

// Marks a parameter that a kernel indexes or points into, so that each thread does not get a copy.
#define JZCH_PARAMETER const __grid_constant__

inline void Check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(status));
  }
}

template <class... Params, class... Args>
void LaunchBlocks(const char* name, void (*kernel)(Params...), cudaStream_t stream, uint32_t blocks,
                  const Args&... args) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kBlock);
  config.stream = stream;
  Check(cudaLaunchKernelEx(&config, kernel, args...), name);
}

// Caps a number of threads at kMaxBlocks blocks. The kernel must loop over the work that is left.
inline int64_t Limited(int64_t threads) { return Min(threads, kMaxBlocks * kBlock); }

// Launches enough blocks for `threads` threads, up to kMaxBlocks, or nothing if there are none.
template <class... Params, class... Args>
void Launch(const char* name, void (*kernel)(Params...), cudaStream_t stream, int64_t threads,
            const Args&... args) {
  LaunchBlocks(name, kernel, stream, static_cast<uint32_t>(CeilDiv(Limited(threads), kBlock)),
               args...);
}

__device__ inline int64_t ThreadIndex() { return int64_t{blockIdx.x} * kBlock + threadIdx.x; }
__device__ inline int64_t ThreadCount() { return int64_t{gridDim.x} * kBlock; }

// One launch serves several jobs, where a job is a feature or a stack. A team is the blocks that
// work on one job, and `block` is the calling block's index among them.
struct Team {
  int32_t job;
  uint32_t block, blocks;

  // These two fit 32 bits only if the team's number of threads went through Limited.
  __device__ uint32_t thread() const { return block * kBlock + threadIdx.x; }
  __device__ uint32_t threads() const { return blocks * kBlock; }
};

__device__ inline Team FullGrid() { return {0, blockIdx.x, gridDim.x}; }

// Divides one launch among up to kJobs jobs, a power of two.
template <int kJobs>
class Grid {
 public:
  // Job i gets blocks for threads_for(i) threads.
  template <class ThreadsFor>
  Grid(int count, ThreadsFor threads_for) {
    for (int i = 0; i < kJobs; ++i) {
      starts_[i + 1] =
          starts_[i] + static_cast<uint32_t>(i < count ? CeilDiv(threads_for(i), kBlock) : 0);
    }
  }

  // Launches kernel(jobs, grid, args...), where `grid` is this object.
  template <class Kernel, class Jobs, class... Args>
  void Launch(const char* name, Kernel kernel, cudaStream_t stream, const Jobs& jobs,
              const Args&... args) const {
    LaunchBlocks(name, kernel, stream, starts_[kJobs], jobs, *this, args...);
  }

  __device__ Team team() const {
    int32_t job = 0;
#pragma unroll
    for (int step = kJobs / 2; step > 0; step /= 2) {
      if (starts_[job + step] <= blockIdx.x) job += step;
    }
    return {job, blockIdx.x - starts_[job], starts_[job + 1] - starts_[job]};
  }

 private:
  uint32_t starts_[kJobs + 1] = {};
};

// A *group* of adjacent lanes of a warp, which share one task, such as a row or a bag. Their number
// is a power of two. The groups of one warp may diverge, so each synchronises only its own lanes.
class Lanes {
 public:
  __device__ explicit Lanes(int size) : size_(size) {}

  __device__ int size() const { return size_; }
  __device__ int lane() const { return static_cast<int>(threadIdx.x) & (size_ - 1); }
  __device__ int group() const { return static_cast<int>(threadIdx.x) >> LowestBit(size_); }
  __device__ int groups() const { return kBlock >> LowestBit(size_); }  // In a block.
  __device__ uint32_t first_task(const Team& team) const { return team.block * groups() + group(); }
  __device__ uint32_t task_stride(const Team& team) const { return team.blocks * groups(); }

  // Sums a value over the group, and gives every lane the same bits. A full warp has its own
  // branch, because a mask that is not a constant costs a test at each shuffle.
  template <class T>
  __device__ T Sum(T value) const {
    if (size_ == kWarp) {
#pragma unroll
      for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
      return value;
    }
    for (int step = size_ / 2; step > 0; step /= 2) value += __shfl_xor_sync(mask(), value, step);
    return value;
  }

  __device__ void Sync() const { size_ == kWarp ? __syncwarp() : __syncwarp(mask()); }

 private:
  __device__ unsigned mask() const {
    return ~0U >> (kWarp - size_) << (threadIdx.x % kWarp - lane());
  }

  int size_;
};

}  // namespace jzch::cuda
