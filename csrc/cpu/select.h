// Picks the lowest of many values, for eviction. Its inner loops have no branch that depends on a
// value.
#pragma once

#include <algorithm>

#include "common/hash.h"

namespace jzch::cpu {

// Writes the indices of the `count` lowest values to `places`, in increasing order. The lower index
// wins a tie. `spare` is scratch memory, with room for `size` values.
inline void ListLowest(const uint64_t* values, uint32_t size, uint32_t count, uint64_t* spare,
                       int32_t* places) {
  if (count == 0) return;
  // A quickselect finds the highest value that is to be listed, and how many values equal to it
  // are.
  const uint64_t* left = values;
  uint64_t pivot = 0;
  uint32_t ties = count;
  for (uint32_t remaining = size;; left = spare) {
    const auto sample = [&](uint32_t k) { return left[Scale(Mix32(remaining + k), remaining)]; };
    const uint64_t a = sample(0), b = sample(1), c = sample(2);
    pivot =
        4 * uint64_t{ties} < remaining ? std::min({a, b, c}) : std::clamp(c, Min(a, b), Max(a, b));
    uint32_t below = 0, equal = 0;
    for (uint32_t i = 0; i < remaining; ++i) {
      below += left[i] < pivot ? 1 : 0;
      equal += left[i] == pivot ? 1 : 0;
    }
    const bool is_high = ties <= below;
    if (!is_high && ties <= below + equal) {
      ties -= below;
      break;
    }
    if (!is_high) ties -= below + equal;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < remaining; ++i) {
      const uint64_t value = spare[kept] = left[i];
      kept += (is_high ? value < pivot : value > pivot) ? 1 : 0;
    }
    remaining = kept;
  }
  for (uint32_t i = 0, listed = 0; listed < count; ++i) {
    const uint32_t wins_tie = ((values[i] == pivot) & (ties > 0)) ? 1 : 0;
    places[listed] = static_cast<int32_t>(i);
    listed += values[i] < pivot ? 1 : wins_tie;
    ties -= wins_tie;
  }
}

}  // namespace jzch::cpu
