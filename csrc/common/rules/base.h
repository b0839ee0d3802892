// The interface of an optimizer's rule, and the order in which a backend calls it.
//
// A row's state is kVectors float vectors as wide as the row, and then kScalars words. Below, w is
// a weight and g is its gradient. For each row, a backend does this:
//   1. If kRowwise, it sums Square(w, g) over the row, and calls Prepare with the mean of that and
//      with the row's scalars.
//   2. If kMayCap and Caps(), it sums NextSquare(w, g) over the row, and gives the sum to Cap.
//   3. It calls UpdateColumn for each column.
#pragma once

#include "common/calls.h"
#include "common/vectors.h"

namespace jzch {

constexpr int32_t kMaxRules = 64;

// Checkpoints store `number`, so a rule's number must never change. `RuleSettings` has one word for
// each setting, in the order and with the names of the rule's definition in jzch/optim.
template <int32_t number, class RuleSettings>
struct RuleBase {
  using Settings = RuleSettings;
  static constexpr int32_t kNumber = number;
  static constexpr int kVectors = 0;
  static constexpr int kScalars = 0;
  static constexpr bool kRowwise = false;
  static constexpr bool kMayCap = false;
  static_assert(number >= 0 && number < kMaxRules &&
                sizeof(RuleSettings) <= sizeof(Control::settings));

  float rate;
  uint32_t step;
  Settings s;

  // Returns the fault that makes these settings unusable, or kNoFault.
  JZCH_HD Fault Check() const { return kNoFault; }
  JZCH_HD float Square(float /*w*/, float g) const { return g * g; }
};

template <class Rule>
JZCH_HD Rule RuleOf(Control control) {
  Rule rule{};
  rule.rate = control.rate;
  rule.step = control.step;
  memcpy(static_cast<void*>(&rule.s), control.settings, sizeof(rule.s));
  return rule;
}

// Updates a column's state, and returns its new weight. word(v) must return a reference to that
// column of the state's vector v.
template <class Rule, class T, class Word>
JZCH_HD T UpdateColumn(const Rule& rule, T w, float g, Word word, uint32_t noise) {
  float state[Rule::kVectors + 1];
  for (int v = 0; v < Rule::kVectors; ++v) state[v] = BitCast<float>(word(v));
  const float next = rule.Apply(Widen(w), g, state);
  for (int v = 0; v < Rule::kVectors; ++v) word(v) = BitCast<uint32_t>(state[v]);
  return Round<T>(next, noise);
}

template <class... Rules>
struct RuleList {
  template <class... More>
  RuleList<Rules..., More...> operator+(RuleList<More...>) const;

  // Calls `use` with a value of each rule's type.
  template <class Use>
  static void ForEach(Use use) {
    (use(Rules{}), ...);
  }

  static JZCH_HD Fault Check(int32_t number, const Control& control) {
    Fault fault = kNoFault;
    ((fault = number == Rules::kNumber ? RuleOf<Rules>(control).Check() : fault), ...);
    return fault;
  }
};

}  // namespace jzch
