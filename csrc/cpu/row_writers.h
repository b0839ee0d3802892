// Writes the vectors and optimizer state of a segment's rows, once AssignRows has given them out.
#pragma once

#include "cpu/group_sums.h"

namespace jzch::cpu {

// Writes the rows of the groups that have one, and touches their slots at the time `now`.
using RowWriter = void (*)(const WriteCall& call, uint32_t now, const Groups& groups,
                           const GroupSums& gradients);

RowWriter WriterOf(const WriteCall& call);

// Prefetches a row's slot, and the first line of its weights and of its state.
inline void PrefetchRowStart(const WriteCall& call, int64_t row) {
  Prefetch(&call.table.slots[row]);
  Prefetch(static_cast<const char*>(call.table.weights) + row * RowBytes(call.table));
  if (call.state_width > 0) Prefetch(call.state + row * call.state_width);
}

inline void PrefetchWeights(const WriteCall& call, int64_t row) {
  const int64_t bytes = RowBytes(call.table);
  Prefetch(static_cast<const char*>(call.table.weights) + row * bytes, bytes);
}

inline void PrefetchSlotAndState(const WriteCall& call, int64_t row) {
  Prefetch(&call.table.slots[row]);
  const uint32_t* state = call.state + row * call.state_width;
  if (call.state_width == 1) Prefetch(state);
  if (call.state_width > 1) Prefetch(state, call.state_width * sizeof(uint32_t));
}

inline void PrefetchRow(const WriteCall& call, int64_t row) {
  PrefetchWeights(call, row);
  PrefetchSlotAndState(call, row);
}

}  // namespace jzch::cpu
