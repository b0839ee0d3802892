// Inner products of a block of vectors with some queries. Each is one chain of fused multiply-adds
// over the columns, so its bits depend on neither its place in the block nor the instruction set.
#pragma once

#include <algorithm>

#include "cpu/memory.h"

namespace jzch::cpu {

template <int kLanes>
struct Register {
  using Floats __attribute__((vector_size(kLanes * sizeof(float)))) = float;
};

// A tile is kRows vectors by a panel of queries, which is two registers wide. Its sums stay in
// registers.
template <int kLanes>
class Scorer {
 public:
  Scorer(const float* queries, int32_t count, int32_t width)
      : count_(count),
        width_(width),
        capacity_(kRows * std::clamp(Min(1024 / width, count / 8), 1, 16)),
        padded_(CeilDiv(count, kPanel) * kPanel),
        panels_(padded_ * width),
        thresholds_(padded_),
        block_(size_t{1} * capacity_ * width) {
    std::fill_n(block_.data(), size_t{1} * capacity_ * width, 0.0F);
    for (int64_t query = 0; query < padded_; ++query) {
      thresholds_[query] = query < count ? -INFINITY : INFINITY;
      float* lane = &panels_[query / kPanel * kPanel * width + query % kPanel];
      for (int64_t i = 0; i < width; ++i) {
        lane[i * kPanel] = query < count ? queries[query * width + i] : 0;
      }
    }
  }

  // The number of vectors that the block has room for, which the caller writes. With few queries
  // the block is short, so that scoring overlaps the prefetching of later rows.
  int32_t capacity() const { return capacity_; }
  float* vector(int64_t place) const { return &block_[place * width_]; }

  // Scores the block's first `size` vectors. It calls offer(query, place, score) for each score
  // that is not below its query's threshold, and `offer` returns the new threshold.
  template <class Offer>
  void Score(int32_t size, Offer offer) const {
    for (int32_t query = 0; query < count_; query += kPanel) {
      for (int32_t place = 0; place < size; place += kRows) {
        float scores[kRows][kPanel];
        int32_t reached[kPanel];
        if (!ScoreTile(query, place, scores, reached)) continue;
        for (int32_t lane = 0; lane < Min(kPanel, count_ - query); ++lane) {
          if (reached[lane] == 0) continue;
          float& threshold = thresholds_[query + lane];
          for (int32_t row = 0; row < Min(kRows, size - place); ++row) {
            if (!(scores[row][lane] < threshold)) {
              threshold = offer(query + lane, place + row, scores[row][lane]);
            }
          }
        }
      }
    }
  }

 private:
  static constexpr int32_t kRows = 6;
  static constexpr int32_t kPanel = 2 * kLanes;
  using Lanes = typename Register<kLanes>::Floats;

  // Scores a tile, marks the queries whose thresholds some score reaches, and returns whether there
  // are any. Without always_inline, Clang 14 leaves one call of it out of line, with scalar
  // products.
  __attribute__((always_inline)) bool ScoreTile(int64_t query, int64_t place,
                                                float (&scores)[kRows][kPanel],
                                                int32_t (&reached)[kPanel]) const {
    const int64_t width = width_;
    const float* panel = &panels_[query * width];
    const float* rows = vector(place);
    Lanes sums[kRows][2] = {};
    for (int64_t i = 0; i < width; ++i) {
      Lanes column[2];
#pragma GCC unroll 2
      for (int64_t half = 0; half < 2; ++half) {
        memcpy(&column[half], panel + i * kPanel + half * kLanes, sizeof(Lanes));
      }
#pragma GCC unroll 12
      for (int64_t n = 0; n < int64_t{2} * kRows; ++n) {
        AddProduct(sums[n / 2][n % 2], column[n % 2], rows[n / 2 * width + i]);
      }
    }
#pragma GCC unroll 12
    for (int64_t n = 0; n < int64_t{2} * kRows; ++n) {
      const Lanes sum = sums[n / 2][n % 2];
      memcpy(&scores[n / 2][n % 2 * kLanes], &sum, sizeof(Lanes));
    }
    const float* thresholds = &thresholds_[query];
    int32_t any = 0;
#pragma GCC unroll 1
    for (int32_t lane = 0; lane < kPanel; ++lane) {
      int32_t below = -1;
#pragma GCC unroll 6
      for (int32_t row = 0; row < kRows; ++row) {
        below &= scores[row][lane] < thresholds[lane] ? -1 : 0;
      }
      any |= reached[lane] = ~below;
    }
    return any != 0;
  }

  static void AddProduct(Lanes& sum, const Lanes& column, float factor) {
    Lanes result = {};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = fmaf(column[lane], factor, sum[lane]);
    sum = result;
  }

  int32_t count_, width_, capacity_;
  int64_t padded_;
  Scratch<float> panels_, thresholds_, block_;
};

}  // namespace jzch::cpu
