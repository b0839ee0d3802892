// All the optimizers' rules. The docstrings in jzch/optim give them as formulas.
#pragma once

#include "common/rules/adagrad.h"
#include "common/rules/adam.h"
#include "common/rules/sgd.h"

namespace jzch {

using Rules = decltype(SgdFamily{} + AdagradFamily{} + AdamFamily{});

// Calls `use` with a value of the type of the rule of this number. Returns false if there is none.
template <class Use>
bool WithRule(int32_t number, Use use) {
  bool found = false;
  Rules::ForEach([&](auto rule) {
    if (decltype(rule)::kNumber != number) return;
    found = true;
    use(rule);
  });
  return found;
}

}  // namespace jzch
