// Loops over rows, written so that the compiler vectorises them.
#pragma once

#include <type_traits>

#include "common/vectors.h"
#include "cpu/memory.h"
#include "cpu/simd.h"

namespace jzch::cpu {

// How many rows ahead to fetch: enough to keep all of a core's miss buffers busy.
constexpr int32_t kAhead = 16;

// A row and its coefficient.
struct Term {
  const float* row;
  float scale;
};

// Calls use(width), with a constant for the commonest widths.
template <class Use>
void WithWidth(int32_t width, Use use) {
  switch (width) {
    case 16:
      return use(std::integral_constant<int32_t, 16>{});
    case 32:
      return use(std::integral_constant<int32_t, 32>{});
    case 64:
      return use(std::integral_constant<int32_t, 64>{});
    case 128:
      return use(std::integral_constant<int32_t, 128>{});
    default:
      return use(width);
  }
}

// Calls use(N, column) for runs of N columns that cover a row. With N known, a run is straight-line
// code on registers.
template <int kWidest, class Use>
void ForEachTile(int32_t width, Use use, int32_t column = 0) {
  for (; column + kWidest <= width; column += kWidest) {
    use(std::integral_constant<int, kWidest>{}, column);
  }
  if constexpr (kWidest > 1) {
    if (column < width) ForEachTile<(kWidest > 4 ? kWidest / 2 : 1)>(width, use, column);
  }
}

template <class T>
void FillInitial(const Member& member, uint64_t hash, int32_t width, T* row) {
  Vectorised([&] { InitialVector(member, hash).Fill(0, width, row); });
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

// Sets `out` to the sum of `count` terms in order, from term(first). It fetches kAhead terms ahead.
template <class TermAt>
void SumTerms(TermAt term, int64_t first, int32_t count, int32_t width, float* out) {
  ForEachTile<64>(width, [&](auto tile, int64_t column) {
    constexpr int kColumns = decltype(tile)::value;
    const auto next = [&](int64_t t) {
      Prefetch(term(t + kAhead).row + column, kColumns * sizeof(float));
      return term(t);
    };
    float sum[kColumns];
    const Term head = next(first);
    for (int i = 0; i < kColumns; ++i) sum[i] = head.scale * head.row[column + i];
    for (int64_t t = first + 1; t < first + count; ++t) {
      const Term each = next(t);
      for (int i = 0; i < kColumns; ++i) sum[i] += each.scale * each.row[column + i];
    }
    for (int i = 0; i < kColumns; ++i) out[column + i] = sum[i];
  });
}

// The sum of term(i) over the row, in an order that is the same for every instruction set.
template <class Summand>
float SumOver(int32_t width, Summand term) {
  float lanes[8] = {};
  int32_t i = 0;
  for (; i + 8 <= width; i += 8) {
#pragma GCC unroll 1
    for (int32_t lane = 0; lane < 8; ++lane) lanes[lane] += term(i + lane);
  }
  float rest = 0;
  for (; i < width; ++i) rest += term(i);
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
         ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7])) + rest;
}

}  // namespace jzch::cpu
