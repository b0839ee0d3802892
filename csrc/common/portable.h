// Macros and helpers that let one header compile for both the host and the device.
//
// Both backends build without fused multiply-add and flush denormals, so arithmetic that uses only
// + - * / and sqrt gives the same bits everywhere.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define JZCH_HD __host__ __device__ __forceinline__
#else
#define JZCH_HD inline
#endif

// Marks a function that Python loads from a library.
#define JZCH_EXPORT extern "C" __attribute__((visibility("default")))

namespace jzch {

template <class To, class From>
JZCH_HD To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
JZCH_HD constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JZCH_HD constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

JZCH_HD constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

JZCH_HD uint64_t Join(uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }

// The position of the lowest set bit of a word that is not zero.
JZCH_HD int LowestBit(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __ffs(static_cast<int>(word)) - 1;
#else
  return __builtin_ctz(word);
#endif
}

}  // namespace jzch
