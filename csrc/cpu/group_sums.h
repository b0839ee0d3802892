// Sums the scaled values of each group's entries, which in an update gives each distinct id its
// gradient. It takes a few groups at a time, so that the sums are still in the cache when used.
#pragma once

#include <algorithm>

#include "cpu/groups.h"

namespace jzch::cpu {

class GroupSums {
 public:
  static constexpr int32_t kMostGroups = 16;

  GroupSums(Values values, int32_t width)
      : values_(values),
        width_(width),
        capacity_(std::clamp(2048 / Max(width, 1), 1, kMostGroups)),
        sums_(size_t{1} * capacity_ * width) {}

  // Takes the next few groups from `first`, and sums those that have a row. Returns the number of
  // groups taken, with or without a row.
  int32_t Add(const Groups& groups, int32_t first) const;

  // The sum of group `first + i`, from the last call of Add.
  const float* operator[](int64_t i) const { return &sums_[i * width_]; }

 private:
  template <class T, int kColumns>
  void AddColumns(const Groups& groups, int32_t first, int32_t count, int64_t column) const;

  Values values_;
  int32_t width_, capacity_;
  Scratch<float> sums_;
};

}  // namespace jzch::cpu
