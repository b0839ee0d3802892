// Loops over rows, written so that the compiler vectorises them.
#pragma once

#include <type_traits>

#include "common/vectors.h"
#include "cpu/memory.h"

namespace jzch::cpu {

// How many rows ahead to fetch: enough to keep all of a core's miss buffers busy.
constexpr int32_t kRowsAhead = 16;

// A row and its coefficient.
template <class T>
struct Term {
  const T* row;
  float scale;
};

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

// Sets `out` to the sum of the terms in order, which starts from `out` if it `resumes`. The
// kRowsAhead terms after them must exist, and are fetched.
template <class T>
void SumTerms(const Term<T>* terms, int32_t count, int32_t width, bool resumes, float* out) {
  ForEachTile<64>(width, [&](auto tile, int32_t column) {
    constexpr int kColumns = decltype(tile)::value;
    const auto fetch_ahead = [&](int32_t t) {
      for (int i = 0; i < kColumns; i += 64 / sizeof(T)) {
        Prefetch(terms[t + kRowsAhead].row + column + i);
      }
    };
    float sum[kColumns];
    if (resumes) {
      for (int i = 0; i < kColumns; ++i) sum[i] = out[column + i];
    } else {
      fetch_ahead(0);
      for (int i = 0; i < kColumns; ++i) sum[i] = terms->scale * Widen(terms->row[column + i]);
    }
    for (int32_t t = resumes ? 0 : 1; t < count; ++t) {
      fetch_ahead(t);
      const T* row = terms[t].row + column;
      const float scale = terms[t].scale;
      for (int i = 0; i < kColumns; ++i) sum[i] += scale * Widen(row[i]);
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
