// Rules with decaying first and second moments.
#pragma once

#include "common/rules/base.h"

namespace jzch {

struct AdamSettings {
  float eps, weight_decay;
  float b1, b2;
  float correction1, correction2;  // 1 - b^step
};

template <int32_t number>
struct AdamBase : RuleBase<number, AdamSettings> {
  using RuleBase<number, AdamSettings>::rate;
  using RuleBase<number, AdamSettings>::s;

  JZCH_HD float Divisor(float second) const { return sqrtf(second / s.correction2) + s.eps; }

  JZCH_HD float Move(float w, float g, float& first, float divisor) const {
    first = s.b1 * first + (1.0F - s.b1) * g;
    return w - rate * (first / (s.correction1 * divisor) + s.weight_decay * w);
  }
};

struct Adam : AdamBase<4> {
  static constexpr int kVectors = 2;

  JZCH_HD float Apply(float w, float g, float* state) const {
    state[1] = s.b2 * state[1] + (1.0F - s.b2) * (g * g);
    return Move(w, g, state[0], Divisor(state[1]));
  }
};

struct RowwiseAdam : AdamBase<5> {
  static constexpr int kVectors = 1;
  static constexpr int kScalars = 1;
  static constexpr bool kRowwise = true;

  float divisor = 1;

  JZCH_HD void Prepare(float mean_square, uint32_t* scalars) {
    const float second = s.b2 * BitCast<float>(scalars[0]) + (1.0F - s.b2) * mean_square;
    scalars[0] = BitCast<uint32_t>(second);
    divisor = Divisor(second);
  }

  JZCH_HD float Apply(float w, float g, float* state) const {
    return Move(w, g, state[0], divisor);
  }
};

using AdamFamily = RuleList<Adam, RowwiseAdam>;

}  // namespace jzch
