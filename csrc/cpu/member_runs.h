// Cuts a block of entries into runs of one member, so that a loop over a run can be vectorised.
#pragma once

#include "common/layout.h"

namespace jzch::cpu {

// The member of all these entries that are not missing; negative if there is no such one.
inline int32_t OnlyMember(const int32_t* members, int32_t count) {
  int32_t highest = kNone;
  uint32_t lowest = ~0U;
  for (int32_t i = 0; i < count; ++i) {
    highest = Max(highest, members[i]);
    lowest = Min(lowest, static_cast<uint32_t>(members[i]));
  }
  return lowest == static_cast<uint32_t>(highest) ? highest : kNone;
}

// Calls use(member, begin, end) for runs that cover the entries. Those of a run have that member or
// a negative one. Members come in long runs, with missing entries among them.
template <class Use>
void ForEachMemberRun(const int32_t* members, int32_t count, Use use) {
  constexpr int32_t kRun = 256;
  for (int32_t begin = 0; begin < count;) {
    const int32_t stop = Min(count, begin + kRun);
    const int32_t only = OnlyMember(members + begin, stop - begin);
    while (begin < stop) {
      int32_t member = only, end = stop;
      if (only < 0) {
        member = members[begin];
        for (end = begin + 1; end < stop && (members[end] == member || members[end] < 0);) ++end;
      }
      use(member, begin, end);
      begin = end;
    }
  }
}

}  // namespace jzch::cpu
