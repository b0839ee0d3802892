// What each operation does to the rows of a segment, once its ids have them.
#pragma once

#include "cpu/group_sums.h"

namespace jzch::cpu {

// Writes the rows of the groups that have one, and touches their slots at the time `now`.
using RowWriter = void (*)(const WriteCall& call, uint32_t now, const Groups& groups,
                           const GroupSums& gradients);

RowWriter WriterOf(const WriteCall& call);

// Fetches a row's slot, and the first line of its weights and of its state.
inline void FetchRowStart(const WriteCall& call, int64_t row) {
  Prefetch(&call.table.slots[row]);
  Prefetch(static_cast<const char*>(call.table.weights) + row * RowBytes(call.table));
  if (call.state_width > 0) Prefetch(call.state + row * call.state_width);
}

inline void FetchRowRest(const WriteCall& call, int64_t row) {
  const int64_t bytes = RowBytes(call.table);
  PrefetchRest(static_cast<const char*>(call.table.weights) + row * bytes, bytes);
  if (call.state_width <= 1) return;
  PrefetchRest(call.state + row * call.state_width, call.state_width * sizeof(uint32_t));
}

inline void FetchRow(const WriteCall& call, int64_t row) {
  FetchRowStart(call, row);
  FetchRowRest(call, row);
}

}  // namespace jzch::cpu
