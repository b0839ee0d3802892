// Cuts a block of entries into runs that each belong to one table, so that a loop over a run can be
// vectorised.
#pragma once

#include "common/layout.h"

namespace jzch::cpu {

// Returns the table index that all the present entries share, or a negative number if they do not
// share one.
inline int32_t OnlyTable(const int32_t* table_ids, int32_t count) {
  int32_t highest = kNone;
  uint32_t lowest = ~0U;
  for (int32_t i = 0; i < count; ++i) {
    highest = Max(highest, table_ids[i]);
    lowest = Min(lowest, static_cast<uint32_t>(table_ids[i]));
  }
  return lowest == static_cast<uint32_t>(highest) ? highest : kNone;
}

// Calls use(table_index, begin, end) for runs that cover the entries. Each entry of a run has that
// table index, or a negative one if it is missing. In practice the runs are long, with missing
// entries scattered through them.
template <class Use>
void ForEachTableRun(const int32_t* table_ids, int32_t count, Use use) {
  constexpr int32_t kRun = 256;
  for (int32_t begin = 0; begin < count;) {
    const int32_t stop = Min(count, begin + kRun);
    const int32_t only = OnlyTable(table_ids + begin, stop - begin);
    while (begin < stop) {
      int32_t table_index = only, end = stop;
      if (only < 0) {
        table_index = table_ids[begin];
        for (end = begin + 1;
             end < stop && (table_ids[end] == table_index || table_ids[end] < 0);) {
          ++end;
        }
      }
      use(table_index, begin, end);
      begin = end;
    }
  }
}

}  // namespace jzch::cpu
