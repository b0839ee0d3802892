// Loops over one row, written so that the compiler vectorises them.
#pragma once

#include "common/vectors.h"

namespace jzch::cpu {

template <class T>
void SetScaled(float* __restrict out, const T* __restrict row, float scale, int32_t width) {
  for (int32_t i = 0; i < width; ++i) out[i] = scale * Widen(row[i]);
}

template <class T>
void AddScaled(float* __restrict out, const T* __restrict row, float scale, int32_t width) {
  for (int32_t i = 0; i < width; ++i) out[i] += scale * Widen(row[i]);
}

// The sum of term(i) over the row, in an order that is the same for every instruction set.
template <class Term>
float SumOver(int32_t width, Term term) {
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
