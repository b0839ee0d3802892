// The choice of victims. To free m rows, a segment takes the m of lowest priority in a window that
// starts at its hand, the earlier row winning a tie, and frees them in the window's order.
#pragma once

#include "common/ledger.h"

namespace jzch {

constexpr uint64_t kImmune = ~uint64_t{0};

// Lower goes first; kImmune never goes.
JZCH_HD uint64_t Priority(const Slot& slot) {
  if ((slot.score & (kHeld | kPinned)) != kHeld) return kImmune;
  return Join(slot.score & kTouchMask, slot.stamp);
}

class Window {
 public:
  JZCH_HD Window(const WriteCall& call, int32_t segment)
      : first_(segment * call.table.rows), rows_(call.table.rows) {
    const Head& head = call.table.heads[segment];
    const uint32_t room = Room(call.table, head);
    const bool evicts = call.control->policy != kKeep && call.action != kRemove;
    wanted_ = evicts && head.wanted > room ? head.wanted - room : 0;
    hand_ = head.hand % rows_;
    // Eight candidates a victim match exact LRU in hit rate. Pinned and free rows are none.
    const uint64_t candidates = Max<uint64_t>(uint64_t{8} * wanted_, 64);
    size_ = static_cast<uint32_t>(Min<uint64_t>(candidates + head.pinned + room, rows_));
  }

  JZCH_HD uint32_t wanted() const { return wanted_; }
  JZCH_HD uint32_t size() const { return size_; }
  JZCH_HD uint32_t next_hand() const { return Wrap(size_); }
  JZCH_HD int32_t row(uint32_t i) const { return first_ + static_cast<int32_t>(Wrap(i)); }

 private:
  JZCH_HD uint32_t Wrap(uint32_t i) const {
    return hand_ + i >= rows_ ? hand_ + i - rows_ : hand_ + i;
  }

  int32_t first_;
  uint32_t rows_, wanted_, hand_, size_;
};

JZCH_HD void RecordEvictions(Head& head, const Window& window, uint32_t victims) {
  head.hand = window.next_hand();
  head.vacant += victims;
  head.evicted += victims;
}

}  // namespace jzch
