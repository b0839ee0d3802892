// A segment's clock, which stamps each row with the time of its last touch. A write that is given
// no time advances the clock by one tick. Ticks are not in the caller's units, so the rows that
// such a write stamps are called *undated*. The next write that is given a time first restamps
// those rows with that time.
#pragma once

#include "common/calls.h"

namespace jzch {

// Returns the lowest undated stamp, or 0 if there is none. A head from a checkpoint may not record
// whether its clock counted ticks (`ticks_from` is 0). The clock is then taken to have counted
// ticks if `now` is far ahead of it.
JZCH_HD uint32_t FirstUndated(const Head& head, uint32_t now) {
  if (head.ticks_from == 0) {
    return head.clock != 0 && Max(now, head.clock) - head.clock > head.clock / kSameClock ? 1 : 0;
  }
  return head.ticks_from <= head.clock && head.clock != ~0U ? head.ticks_from : 0;
}

// An edit of one table leaves the clocks of the rest of its stack alone.
JZCH_HD bool MovesClock(const WriteCall& call, const Head& head) {
  const uint32_t only = call.control->table_index;
  return only >= static_cast<uint32_t>(call.table.table_count) ||
         HasSegment(call.table.layouts[only], head.position);
}

// Whether the write uses the time that the caller gave. A cache with undated rows ignores it and
// keeps counting ticks, because most of those rows are in the store and cannot be restamped.
JZCH_HD bool TakesCallersTime(const WriteCall& call, const Head& head) {
  return call.timed && (head.tier == 0 || FirstUndated(head, call.control->now) == 0);
}

// Returns the time of this write. A time that the caller gave may be behind the head's clock.
JZCH_HD uint32_t Now(const WriteCall& call, const Head& head) {
  if (TakesCallersTime(call, head)) return call.control->now;
  const bool ticks = !call.is(Operation::kErase) && !call.is(Operation::kPut) && head.clock != ~0U;
  return head.clock + (ticks ? 1 : 0);
}

JZCH_HD void SetCallersTime(Head& head, uint32_t time) {
  head.clock = time;
  head.ticks_from = Min(time, ~0U - 1) + 1;
}

// Restamps a segment's undated rows. A write that is given a time does so before it reads any
// stamp.
class Restamper {
 public:
  JZCH_HD Restamper(const WriteCall& call, int32_t segment)
      : slots_(call.table.slots + int64_t{segment} * call.table.rows) {
    const Head& head = call.table.heads[segment];
    const bool timed = TakesCallersTime(call, head) && MovesClock(call, head);
    first_ = timed ? FirstUndated(head, call.control->now) : 0;
    time_ = Max(call.control->now, first_ - 1);
    used_ = head.used;
  }

  JZCH_HD bool due() const { return first_ != 0; }

  JZCH_HD Slot Restamped(Slot slot) const {
    if (due() && slot.stamp >= first_) slot.stamp = time_;
    return slot;
  }

  // Restamps the rows `first`, `first + step` and so on, so that threads can share the work.
  JZCH_HD void Apply(uint32_t first, uint32_t step) const {
    for (uint32_t row = first; row < used_; row += step) slots_[row] = Restamped(slots_[row]);
  }

  JZCH_HD void Record(Head& head) const { SetCallersTime(head, time_); }

 private:
  Slot* slots_;
  uint32_t first_, time_, used_;
};

// Moves the clock to the time of the write, as the write ends.
JZCH_HD void AdvanceClock(const WriteCall& call, Head& head) {
  if (!MovesClock(call, head)) return;
  const uint32_t latest = Max(head.clock, Now(call, head));
  if (head.clock == 0 && latest != 0) head.ticks_from = 1;
  if (TakesCallersTime(call, head)) SetCallersTime(head, latest);
  head.clock = latest;
}

}  // namespace jzch
