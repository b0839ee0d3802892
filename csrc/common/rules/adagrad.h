// Rules that divide by the root of a sum of squared gradients.
#pragma once

#include "common/rules/base.h"

namespace jzch {

struct AdagradSettings {
  float eps;
};

struct Adagrad : RuleBase<1, AdagradSettings> {
  static constexpr int kVectors = 1;

  JZCH_HD float Apply(float w, float g, float* state) const {
    state[0] += g * g;
    return w - rate * g / (sqrtf(state[0]) + s.eps);
  }
};

// The base of rules whose update is w <- keep * w - size * g, with one sum of squares for each row.
template <int32_t number, class RuleSettings>
struct RowwiseBase : RuleBase<number, RuleSettings> {
  static constexpr bool kRowwise = true;

  float keep = 1, size = 0;

  JZCH_HD float Apply(float w, float g, float* /*state*/) const { return keep * w - size * g; }

  // Adds to the sum of squares, and returns the divisor that it gives.
  JZCH_HD float Accumulate(float mean_square, uint32_t& word) const {
    const float sum = BitCast<float>(word) + mean_square;
    word = BitCast<uint32_t>(sum);
    return sqrtf(sum) + this->s.eps;
  }
};

enum class Decay : uint32_t { kDecoupled, kL2 };

struct RowwiseAdagradSettings {
  float eps, weight_decay;
  Decay decay;
  float max_norm;  // 0 for none.
};

struct RowwiseAdagrad : RowwiseBase<2, RowwiseAdagradSettings> {
  static constexpr int kScalars = 1;
  static constexpr bool kMayCap = true;

  JZCH_HD float Square(float w, float g) const {
    const float full = g + (s.decay == Decay::kL2 ? s.weight_decay : 0.0F) * w;
    return full * full;
  }

  JZCH_HD void Prepare(float mean_square, uint32_t* scalars) {
    size = rate / Accumulate(mean_square, scalars[0]);
    keep = 1.0F - (s.decay == Decay::kL2 ? size : rate) * s.weight_decay;
  }

  JZCH_HD bool Caps() const { return s.max_norm > 0; }

  JZCH_HD float NextSquare(float w, float g) const {
    const float next = Apply(w, g, nullptr);
    return next * next;
  }

  JZCH_HD void Cap(float square_norm) {
    const float shrink = Min(1.0F, s.max_norm / sqrtf(square_norm));
    keep *= shrink;
    size *= shrink;
  }
};

enum class Growth : uint32_t { kSqrt, kLinear, kNone };

struct AdagradwSettings {
  float eps, weight_decay;
  Growth scale;
  float max_rate;
  uint32_t warmup_steps;
};

struct Adagradw : RowwiseBase<3, AdagradwSettings> {
  static constexpr int kScalars = 3;  // The sum of squares, the touches, the last step.

  JZCH_HD Fault Check() const {
    const float decay = rate * s.weight_decay;
    return decay >= 0 && decay < 1 ? kNoFault : kBadDecay;
  }

  JZCH_HD void Prepare(float mean_square, uint32_t* scalars) {
    const float divisor = Accumulate(mean_square, scalars[0]);
    const auto touches = static_cast<float>(++scalars[1]);
    const uint32_t gap = scalars[2] == 0 ? 1 : step - scalars[2];
    scalars[2] = step;
    size = rate / divisor;
    if (step <= s.warmup_steps) return;
    if (s.scale == Growth::kSqrt) size *= sqrtf(touches);
    if (s.scale == Growth::kLinear) size = Min(rate * touches, s.max_rate) / divisor;
    const float rho = 1.0F - rate * s.weight_decay;
    const uint32_t missed = Min(gap, step - s.warmup_steps) - 1;
    const float catch_up = missed == 0 ? 1.0F : powf(rho, static_cast<float>(missed));
    size *= catch_up;
    keep = catch_up * rho;
  }
};

struct FtrlSettings {
  float l1, l2, beta;
};

// FTRL-Proximal. A nonzero weight determines the one value of z that would produce it, so z is
// stored only while the weight is zero. A stale z therefore never overrides an initial, inserted or
// rounded weight, and a change of the learning rate moves no weight.
struct Ftrl : RuleBase<6, FtrlSettings> {
  static constexpr int kVectors = 2;  // The sum of squares, and z.

  // This is the root of the least normal float. The square of a smaller gradient is flushed to
  // zero.
  static constexpr float kLeastDivisor = 0x1p-63F;

  JZCH_HD float Apply(float w, float g, float* state) const {
    state[0] += g * g;
    const float divisor = Max(sqrtf(state[0]) + s.beta + 2 * s.l2 * rate, kLeastDivisor);
    const float moved = w - rate * g / divisor;
    const bool keeps_sign = ((w > 0) & (moved > 0)) | ((w < 0) & (moved < 0));
    // The part of z that is within [-l1, l1], before and after.
    const float before = w == 0 ? state[1] : copysignf(s.l1, -w);
    const float z = before + (w == 0 ? g : -moved * divisor / rate);
    const float after = Min(Max(z, -s.l1), s.l1);
    const float crossed = fabsf(z) <= s.l1 ? 0 : moved - rate * (before - after) / divisor;
    const float next = keeps_sign ? moved : crossed;
    state[1] = next == 0 ? after : 0;
    return next;
  }
};

using AdagradFamily = RuleList<Adagrad, RowwiseAdagrad, Adagradw, Ftrl>;

}  // namespace jzch
