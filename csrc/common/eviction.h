// The choice of victims, which are the rows to evict. To free m rows, a segment examines a window
// of consecutive rows that starts at its clock hand (Head::hand). It takes the m rows of lowest
// priority, where the earlier row wins a tie, and frees them in the window's order.
#pragma once

#include "common/bookkeeping.h"

namespace jzch {

constexpr uint64_t kNotEvictable = ~uint64_t{0};

// The priority under kAdaptive. The highest idle time / credit goes first, and then the lowest
// credit. The credit is the row's count, from 1 to kMaxCredit, so a row that was only inserted, or
// whose count is unknown, starts as one that was trained once.
JZCH_HD uint64_t AdaptivePriority(uint32_t idle, uint32_t touches) {
  const uint32_t credit = Min(Max(touches / kOneTouch, 1U), kMaxCredit);
  // The quotient is exact, and unequal ones differ by at least 720720 / (15 * 16). Dropping their
  // lowest 11 bits keeps them apart, and spares a radix select a pass.
  const uint64_t quotient = uint64_t{idle} * (kCreditMultiple / credit) >> 11;
  return (kNotEvictable >> 1) - (quotient * kMaxCredit + (kMaxCredit - credit));
}

class Window {
 public:
  JZCH_HD Window(const WriteCall& call, int32_t segment)
      : first_(segment * call.table.rows),
        rows_(call.table.rows),
        policies_(call.policies),
        slots_(call.table.slots) {
    const Head& head = call.table.heads[segment];
    const uint32_t room = Room(call.table, head);
    wanted_ = Evicts(call) && head.wanted > room ? head.wanted - room : 0;
    hand_ = head.hand % rows_;
    now_ = Max(head.clock, Now(call, head));
    // With eight candidates for each victim, the hit rate matches that of the exact policy.
    // Pinned and free rows are not candidates, so the window grows by their number.
    const uint64_t candidates = Max<uint64_t>(uint64_t{8} * wanted_, 64);
    size_ = static_cast<uint32_t>(Min<uint64_t>(candidates + head.pinned + room, rows_));
  }

  JZCH_HD uint32_t wanted() const { return wanted_; }
  JZCH_HD uint32_t size() const { return size_; }
  JZCH_HD uint32_t next_hand() const { return Wrap(size_); }
  JZCH_HD int32_t row(uint32_t i) const { return first_ + static_cast<int32_t>(Wrap(i)); }

  JZCH_HD Slot slot(uint32_t i) const { return slots_[row(i)]; }

  // The priority of the window's i-th row. Lower values are evicted first.
  JZCH_HD uint64_t Priority(uint32_t i) const { return PriorityOf(slot(i)); }

  JZCH_HD uint64_t PriorityOf(const Slot& slot) const {
    if ((slot.score & (kHeld | kPinned)) != kHeld) return kNotEvictable;
    if (policies_.eviction == kTtl && Idle(slot, now_) < policies_.period) return kNotEvictable;
    const uint32_t touches = Touches(policies_, slot, now_);
    if (policies_.eviction == kAdaptive) return AdaptivePriority(Idle(slot, now_), touches);
    return policies_.eviction == kLfu ? Join(slot.stamp, touches) : Join(touches, slot.stamp);
  }

  // Only kTtl can leave a window short of candidates, since it spares rows that have not expired.
  // The window then doubles until it has enough.
  JZCH_HD bool CanWiden() const { return policies_.eviction == kTtl && size_ < rows_; }
  JZCH_HD void Widen() { size_ = Min(2 * size_, rows_); }

 private:
  JZCH_HD uint32_t Wrap(uint32_t i) const {
    return hand_ + i >= rows_ ? hand_ + i - rows_ : hand_ + i;
  }

  int32_t first_;
  uint32_t rows_;
  Policies policies_;
  const Slot* slots_;
  uint32_t wanted_, hand_, size_, now_;
};

JZCH_HD void RecordEvictions(Head& head, const Window& window, uint32_t victims) {
  head.hand = window.next_hand();
  head.vacant += victims;
  head.evicted += victims;
}

}  // namespace jzch
