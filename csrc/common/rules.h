// All the optimizers' rules. The docstrings in jzch/optim give them as formulas.
#pragma once

#include "common/rules/adagrad.h"
#include "common/rules/adam.h"
#include "common/rules/sgd.h"

namespace jzch {

using Rules = decltype(SgdFamily{} + AdagradFamily{} + AdamFamily{});

// Calls `use` with a value of the action's rule type. Returns false if the action has none.
template <class Use>
bool WithRule(int32_t action, Use use) {
  bool found = false;
  Rules::ForEach([&](auto rule) {
    if (decltype(rule)::kNumber != action) return;
    found = true;
    use(rule);
  });
  return found;
}

}  // namespace jzch
