// Loops over rows, written so that the compiler vectorises them.
#pragma once

#include <type_traits>

#include "common/vectors.h"
#include "cpu/memory.h"
#include "cpu/simd.h"

namespace jzch::cpu {

// The distance in rows at which to prefetch. It is enough to keep all of a core's miss buffers
// busy.
constexpr int32_t kPrefetchDistance = 64;

// A sum takes at most this many registers. A wider row is summed in several passes.
constexpr int kSumRegisters = 8;

// The sum of no terms. Unlike +0, adding -0 changes no float, not even the sign of a zero.
constexpr float kEmptySum = -0.0F;

// Calls `use` with a value of the type of an array's elements.
template <class Use>
void WithElement(bool bf16, Use use) {
  bf16 ? use(Bf16{}) : use(0.0F);
}

// Calls use(N, column) for tiles of N columns that cover a row. N is a compile-time constant, so a
// tile becomes straight-line code on registers.
template <int kWidest, class Use>
void ForEachTile(int32_t width, Use use, int32_t column = 0) {
  for (; column + kWidest <= width; column += kWidest) {
    use(std::integral_constant<int, kWidest>{}, column);
  }
  if constexpr (kWidest > 1) {
    if (column < width) ForEachTile<(kWidest > 4 ? kWidest / 2 : 1)>(width, use, column);
  }
}

// Adds a scaled row to a sum, or `starts` the sum with it.
template <class T>
void AddTerm(float* __restrict sum, const T* __restrict row, float scale, int32_t width,
             bool starts) {
  ForEachTile<64>(width, [&](auto tile, int64_t column) {
    if (starts) {
      for (int i = 0; i < tile; ++i) sum[column + i] = scale * Widen(row[column + i]);
    } else {
      for (int i = 0; i < tile; ++i) sum[column + i] += scale * Widen(row[column + i]);
    }
  });
}

// The sum of term(i) over the row, in an order that is the same for every instruction set.
template <class Summand>
float SumOver(int32_t width, Summand term) {
  float lanes[8] = {};
  int64_t i = 0;
  const auto add_eight = [&](int64_t first) {
#pragma GCC unroll 1
    for (int32_t lane = 0; lane < 8; ++lane) lanes[lane] += term(first + lane);
  };
  for (; i + 32 <= width; i += 32) {
    add_eight(i);
    add_eight(i + 8);
    add_eight(i + 16);
    add_eight(i + 24);
  }
  for (; i + 8 <= width; i += 8) add_eight(i);
  float rest = 0;
  for (; i < width; ++i) rest += term(i);
  float pairs[4];
#pragma GCC unroll 1
  for (int32_t lane = 0; lane < 4; ++lane) pairs[lane] = lanes[lane] + lanes[lane + 4];
  return (pairs[0] + pairs[2]) + (pairs[1] + pairs[3]) + rest;
}

}  // namespace jzch::cpu
