// The optimizers' rules. docs/optimizers.md gives them as formulas.
//
// A row's state is kVectors float vectors as wide as the row, then kScalars words. A backend
//   1. if kRowwise, sums Square(w, g) over the row,
//   2. and calls Prepare with the mean of that and the row's scalars;
//   3. if kMayCap and Caps(), sums NextSquare(w, g) over the row and gives it to Cap;
//   4. calls UpdateColumn for each column.
#pragma once

#include "common/calls.h"
#include "common/vectors.h"

namespace jzch {

struct RuleBase {
  static constexpr int kVectors = 0;
  static constexpr int kScalars = 0;
  static constexpr bool kRowwise = false;
  static constexpr bool kMayCap = false;

  Control c;

  JZCH_HD float Square(float /*w*/, float g) const { return g * g; }
};

struct Sgd : RuleBase {
  JZCH_HD float Apply(float w, float g, float* /*state*/) const { return w - c.rate * g; }
};

struct Adagrad : RuleBase {
  static constexpr int kVectors = 1;

  JZCH_HD float Apply(float w, float g, float* state) const {
    state[0] += g * g;
    return w - c.rate * g / (sqrtf(state[0]) + c.eps);
  }
};

// Rules that come to w <- keep * w - size * g, with one sum of squares a row.
struct RowwiseBase : RuleBase {
  static constexpr bool kRowwise = true;

  float keep = 1, size = 0;

  JZCH_HD float Apply(float w, float g, float* /*state*/) const { return keep * w - size * g; }

  // Adds to the sum of squares, and returns the divisor that it gives.
  JZCH_HD float Accumulate(float mean_square, uint32_t& word) const {
    const float sum = BitCast<float>(word) + mean_square;
    word = BitCast<uint32_t>(sum);
    return sqrtf(sum) + c.eps;
  }
};

struct RowwiseAdagrad : RowwiseBase {
  static constexpr int kScalars = 1;
  static constexpr bool kMayCap = true;
  enum Variant : uint32_t { kDecoupled = 0, kL2 = 1 };

  JZCH_HD float Square(float w, float g) const {
    const float full = g + (c.variant == kL2 ? c.decay : 0.0F) * w;
    return full * full;
  }

  JZCH_HD void Prepare(float mean_square, uint32_t* scalars) {
    size = c.rate / Accumulate(mean_square, scalars[0]);
    keep = 1.0F - (c.variant == kL2 ? size : c.rate) * c.decay;
  }

  JZCH_HD bool Caps() const { return c.max_norm > 0; }

  JZCH_HD float NextSquare(float w, float g) const {
    const float next = Apply(w, g, nullptr);
    return next * next;
  }

  JZCH_HD void Cap(float square_norm) {
    const float shrink = Min(1.0F, c.max_norm / sqrtf(square_norm));
    keep *= shrink;
    size *= shrink;
  }
};

struct AdagradW : RowwiseBase {
  static constexpr int kScalars = 3;  // The sum of squares, the touches, the last step.
  enum Variant : uint32_t { kSqrt = 0, kLinear = 1, kConstant = 2 };

  JZCH_HD void Prepare(float mean_square, uint32_t* scalars) {
    const float divisor = Accumulate(mean_square, scalars[0]);
    const auto touches = static_cast<float>(++scalars[1]);
    const uint32_t gap = scalars[2] == 0 ? 1 : c.step - scalars[2];
    scalars[2] = c.step;
    size = c.rate / divisor;
    if (c.step <= c.warmup) return;
    if (c.variant == kSqrt) size *= sqrtf(touches);
    if (c.variant == kLinear) size = Min(c.rate * touches, c.max_rate) / divisor;
    const float rho = 1.0F - c.rate * c.decay;
    const uint32_t missed = Min(gap, c.step - c.warmup) - 1;
    const float catch_up = missed == 0 ? 1.0F : powf(rho, static_cast<float>(missed));
    size *= catch_up;
    keep = catch_up * rho;
  }
};

struct AdamBase : RuleBase {
  JZCH_HD float Divisor(float second) const { return sqrtf(second / c.correction2) + c.eps; }

  JZCH_HD float Move(float w, float g, float& first, float divisor) const {
    first = c.b1 * first + (1.0F - c.b1) * g;
    return w - c.rate * (first / (c.correction1 * divisor) + c.decay * w);
  }
};

struct Adam : AdamBase {
  static constexpr int kVectors = 2;

  JZCH_HD float Apply(float w, float g, float* state) const {
    state[1] = c.b2 * state[1] + (1.0F - c.b2) * (g * g);
    return Move(w, g, state[0], Divisor(state[1]));
  }
};

struct RowwiseAdam : AdamBase {
  static constexpr int kVectors = 1;
  static constexpr int kScalars = 1;
  static constexpr bool kRowwise = true;

  float divisor = 1;

  JZCH_HD void Prepare(float mean_square, uint32_t* scalars) {
    const float second = c.b2 * BitCast<float>(scalars[0]) + (1.0F - c.b2) * mean_square;
    scalars[0] = BitCast<uint32_t>(second);
    divisor = Divisor(second);
  }

  JZCH_HD float Apply(float w, float g, float* state) const {
    return Move(w, g, state[0], divisor);
  }
};

// Returns a column's new weight. word(v) refers to that column of the state's vector v.
template <class Rule, class T, class Word>
JZCH_HD T UpdateColumn(const Rule& rule, T w, float g, Word word, uint32_t noise) {
  float state[Rule::kVectors + 1];
  for (int v = 0; v < Rule::kVectors; ++v) state[v] = BitCast<float>(word(v));
  const float next = rule.Apply(Widen(w), g, state);
  for (int v = 0; v < Rule::kVectors; ++v) word(v) = BitCast<uint32_t>(state[v]);
  return Round<T>(next, noise);
}

// Calls `use` with a value of the action's rule type. Returns false if the action has none.
template <class Use>
bool WithRule(int32_t action, Use use) {
  switch (action) {
    case kSgd:
      return use(Sgd{}), true;
    case kAdagrad:
      return use(Adagrad{}), true;
    case kRowwiseAdagrad:
      return use(RowwiseAdagrad{}), true;
    case kAdagradW:
      return use(AdagradW{}), true;
    case kAdam:
      return use(Adam{}), true;
    case kRowwiseAdam:
      return use(RowwiseAdam{}), true;
    default:
      return false;
  }
}

}  // namespace jzch
