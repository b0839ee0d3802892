// Initial vectors, and the rounding of weights to their storage type.
#pragma once

#include "common/hash.h"

namespace jzch {

struct Bf16 {
  uint16_t bits;
};

JZCH_HD float Widen(float x) { return x; }
JZCH_HD float Widen(Bf16 x) { return BitCast<float>(uint32_t{x.bits} << 16); }

// Converts x to the storage type T. For bfloat16, it adds `noise`, which is below 2^16, to the low
// bits and then cuts them off. With uniform noise, the mean of the result is x.
template <class T>
JZCH_HD T Round(float x, uint32_t noise) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return x;
  } else {
    const auto bits = BitCast<uint32_t>(x);
    const bool nan = (bits & 0x7fffffffU) > 0x7f800000U;
    return Bf16{static_cast<uint16_t>((nan ? bits | 0x400000U : bits + noise) >> 16)};
  }
}

// Rounds to nearest, with ties to even.
template <class T>
JZCH_HD T Round(float x) {
  return Round<T>(x, 0x7fffU + (BitCast<uint32_t>(x) >> 16 & 1U));
}

// The noise of stochastic rounding: a function of the id, the step and the column.
class RoundingNoise {
 public:
  JZCH_HD RoundingNoise(uint64_t hash, uint32_t step) : stream_(hash, Join(step, 1)) {}
  JZCH_HD uint32_t operator[](uint32_t column) const { return stream_[column] >> 16; }

 private:
  RandomStream stream_;
};

// Maps a random word to a float that is uniform on (0, 1), with no rounding.
JZCH_HD float Unit(uint32_t word) {
  return (static_cast<float>(static_cast<int32_t>(word >> 9)) + 0.5F) * 0x1p-23F;
}

// Draws a normal value by the Box-Muller method. The logarithm and the sine are series, because
// each backend's own functions differ in the last bit and an initial vector must not.
JZCH_HD float StandardNormal(uint32_t first, uint32_t second) {
  // Write u = m * 2^e with m in [sqrt(1/2), sqrt(2)); then ln m = 2 atanh((m - 1) / (m + 1)).
  constexpr uint32_t kRootHalf = 0x3f3504f3U;
  const uint32_t shifted = BitCast<uint32_t>(Unit(first)) + (0x3f800000U - kRootHalf);
  const auto e = static_cast<float>(static_cast<int32_t>(shifted >> 23) - 127);
  const auto m = BitCast<float>((shifted & 0x7fffffU) + kRootHalf);
  const float z = (m - 1.0F) / (m + 1.0F);
  const float zz = z * z;
  const float log = e * 0.69314718F + 2.0F * z * (1.0F + zz * (1.0F / 3 + zz * (0.2F + zz / 7)));

  const float x = (Unit(second) - 0.5F) * 3.14159265F;
  const float xx = x * x;
  const float sine =
      x * (1.0F + xx * (-1.0F / 6 + xx * (1.0F / 120 + xx * (-1.0F / 5040 + xx / 362880))));
  return sqrtf(-2.0F * log) * sine;
}

// The vector of an id that has no row, in a table whose initial vectors are not learned.
class InitialVector {
 public:
  JZCH_HD InitialVector(const TableLayout& layout, uint64_t hash)
      : stream_(hash, 0),
        kind_(layout.init),
        offset_(layout.init_offset),
        scale_(layout.init_scale) {}

  // Writes the columns [first, first + count), rounded as a table of T would store them.
  template <class T>
  JZCH_HD void Fill(int32_t first, int32_t count, T* out) const {
    if (kind_ == kInitNormal) {
      for (int32_t i = 0; i < count; ++i) {
        const uint32_t column = first + i;
        const float normal = StandardNormal(stream_[2 * column], stream_[2 * column + 1]);
        out[i] = Round<T>(offset_ + scale_ * normal);
      }
    } else if (kind_ == kInitUniform) {
      for (int32_t i = 0; i < count; ++i) {
        out[i] = Round<T>(offset_ + scale_ * Unit(stream_[first + i]));
      }
    } else {
      for (int32_t i = 0; i < count; ++i) out[i] = T{};
    }
  }

 private:
  RandomStream stream_;
  uint32_t kind_;
  float offset_, scale_;
};

}  // namespace jzch
