// Rules that keep no state.
#pragma once

#include "common/rules/base.h"

namespace jzch {

struct SgdSettings {};

struct Sgd : RuleBase<0, SgdSettings> {
  JZCH_HD float Apply(float w, float g, float* /*state*/) const { return w - rate * g; }
};

using SgdFamily = RuleList<Sgd>;

}  // namespace jzch
