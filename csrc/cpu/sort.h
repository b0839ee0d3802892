// A stable radix sort for the few thousand entries of a segment.
#pragma once

#include <algorithm>
#include <utility>

#include "common/portable.h"
#include "cpu/divisor.h"

namespace jzch::cpu {

struct Keyed {
  uint32_t key;
  int32_t value;
};

// Sorts by keys of at most `highest`. The result is in `items` or `spare`, whichever it returns.
inline Keyed* SortByKey(Keyed* items, Keyed* spare, int32_t size, uint32_t highest) {
  constexpr int kWidestDigit = 11;
  const int bits = BitLength(highest);
  if (size < 2 || bits == 0) return items;
  // A digit gets at most a few possible values for each item, or clearing and summing the counts
  // would cost more than moving the items.
  const auto passes =
      static_cast<int>(CeilDiv(bits, std::clamp(BitLength(size) + 1, 4, kWidestDigit)));
  const auto digit = static_cast<int>(CeilDiv(bits, passes));
  const uint32_t mask = (1U << digit) - 1;
  int32_t next[1 << kWidestDigit];
  for (int shift = 0; shift < bits; shift += digit) {
    std::fill_n(next, mask + 1, 0);
    for (int32_t i = 0; i < size; ++i) ++next[items[i].key >> shift & mask];
    int32_t total = 0;
    for (uint32_t value = 0; value <= mask; ++value) total += std::exchange(next[value], total);
    for (int32_t i = 0; i < size; ++i) spare[next[items[i].key >> shift & mask]++] = items[i];
    std::swap(items, spare);
  }
  return items;
}

}  // namespace jzch::cpu
