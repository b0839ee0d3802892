// The part of CUDA that the kernels may use, on the emulated device. Grids have one dimension, and
// a stream's work is done by the time the call returns.
#pragma once

#include <algorithm>
#include <cstring>

#include "device.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __host__
#define __device__
#define __global__
// Forcing inlining keeps the linker from replacing the functions of csrc/common with the copies
// that were built for the CPU kernels.
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static thread_local  // A host thread runs one block at a time.

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

namespace emulation {

// Converts to one field of the calling thread's Position, as threadIdx.x does.
template <unsigned Position::* field>
struct Coordinate {
  operator unsigned() const { return Here().*field; }
};

template <unsigned Position::* field>
struct Coordinates {
  Coordinate<field> x;
};

}  // namespace emulation

constexpr emulation::Coordinates<&emulation::Position::thread> threadIdx{};
constexpr emulation::Coordinates<&emulation::Position::block> blockIdx{};
constexpr emulation::Coordinates<&emulation::Position::threads> blockDim{};
constexpr emulation::Coordinates<&emulation::Position::blocks> gridDim{};

enum cudaError_t { cudaSuccess = 0 };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t /*status*/) { return "no error"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

struct cudaFuncAttributes {};
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/,
                                         const void* /*kernel*/) {
  return cudaSuccess;
}

namespace emulation {

// The stream that handlers are given. Work on any other would not be ordered with XLA's.
inline cudaStream_t XlaStream() {
  static char stream;
  return reinterpret_cast<cudaStream_t>(&stream);
}

inline void CheckStream(cudaStream_t stream) {
  if (stream != XlaStream()) Fail("work was put on a stream that is not XLA's");
}

// Exchanges values within `width` lanes. offset_from(own) gives the lane to read from. If that is
// outside those lanes, a lane reads its own value.
template <class T, class Offset>
T Shuffle(WarpOp op, unsigned mask, T value, int width, Offset offset_from) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  if (width < 1 || width > 32 || (width & (width - 1)) != 0) Fail("a shuffle of width %d", width);
  const int lane = static_cast<int>(Here().thread % kWarpSize);
  const int first = lane - lane % width;
  const int offset = offset_from(lane - first);
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = SyncWarp(op, mask, bits, offset >= 0 && offset < width ? first + offset : lane);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

// CUDA's atomics are relaxed: they order no other access.
template <class T, class Change>
T Atomically(T* word, Change change) {
  Yield();
  T old = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(word, &old, change(old), true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
  }
  Yield();
  return old;
}

}  // namespace emulation

template <class... Params, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               Args&&... args) {
  static_assert((sizeof(Params) + ... + 0) <= 4096, "a kernel's parameters must fit in 4 KiB");
  emulation::CheckStream(config->stream);
  const dim3 grid = config->gridDim;
  const dim3 block = config->blockDim;
  if (grid.x == 0 || grid.x >= 1U << 31 || block.x == 0 || block.x > 1024 || grid.y != 1 ||
      grid.z != 1 || block.y != 1 || block.z != 1) {
    emulation::Fail("invalid launch of %u blocks of %u threads", grid.x, block.x);
  }
  emulation::RunGrid(grid.x, block.x, [&] { kernel(args...); });
  return cudaSuccess;
}

// One call may clear several pieces of an arena and the red zones between them, so ASan sees only
// the last byte.
inline cudaError_t cudaMemsetAsync(void* data, int value, size_t size, cudaStream_t stream) {
  emulation::CheckStream(stream);
  if (size > 0) static_cast<char*>(data)[size - 1] = static_cast<char>(value);
  asm volatile("rep stosb" : "+D"(data), "+c"(size) : "a"(value) : "memory");
  return cudaSuccess;
}

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulation::SyncBlock(file, line);
}

inline void __syncwarp(unsigned mask = ~0U) {
  emulation::SyncWarp(emulation::WarpOp::kSync, mask, 0, threadIdx.x % emulation::kWarpSize);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const unsigned lane = threadIdx.x % emulation::kWarpSize;
  return emulation::SyncWarp(emulation::WarpOp::kVote, mask, vote != 0 ? 1 : 0, lane);
}

inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0 ? 1 : 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) == mask ? 1 : 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return Shuffle(emulation::WarpOp::kShuffle, mask, value, width,
                 [=](int /*own*/) { return lane & (width - 1); });
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return Shuffle(emulation::WarpOp::kShuffleUp, mask, value, width,
                 [=](int own) { return own - static_cast<int>(delta); });
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return Shuffle(emulation::WarpOp::kShuffleDown, mask, value, width,
                 [=](int own) { return own + static_cast<int>(delta); });
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  if (bits >= width) emulation::Fail("a butterfly of %d leaves its %d lanes", bits, width);
  return Shuffle(emulation::WarpOp::kShuffleXor, mask, value, width,
                 [=](int own) { return own ^ bits; });
}

inline int __ffs(int word) { return __builtin_ffs(word); }
inline int __popc(unsigned word) { return __builtin_popcount(word); }

// Atomics for floats are left out on purpose, since their sums would depend on the order.
inline unsigned atomicAdd(unsigned* word, unsigned value) {
  return emulation::Atomically(word, [=](unsigned old) { return old + value; });
}

inline unsigned long long atomicAdd(unsigned long long* word, unsigned long long value) {
  return emulation::Atomically(word, [=](unsigned long long old) { return old + value; });
}

inline unsigned atomicMax(unsigned* word, unsigned value) {
  return emulation::Atomically(word, [=](unsigned old) { return std::max(old, value); });
}

inline unsigned atomicAnd(unsigned* word, unsigned value) {
  return emulation::Atomically(word, [=](unsigned old) { return old & value; });
}

inline unsigned atomicExch(unsigned* word, unsigned value) {
  return emulation::Atomically(word, [=](unsigned /*old*/) { return value; });
}

inline unsigned atomicCAS(unsigned* word, unsigned expected, unsigned value) {
  return emulation::Atomically(word, [=](unsigned old) { return old == expected ? value : old; });
}
// NOLINTEND(bugprone-reserved-identifier)
