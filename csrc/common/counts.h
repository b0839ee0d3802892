// How many updates have touched a row. The count is the low bits of Slot::score, in fixed point.
#pragma once

#include "common/calls.h"

namespace jzch {

// Adaptive eviction divides a row's idle time by its count, up to this.
constexpr uint32_t kMaxCredit = 16;
constexpr uint32_t kCreditMultiple = 720720;  // The least common multiple of 1 to kMaxCredit.

JZCH_HD bool Decays(const Policies& policies) {
  return policies.eviction == kLfu && policies.period != 0;
}

JZCH_HD uint32_t Idle(const Slot& slot, uint32_t now) { return Max(now, slot.stamp) - slot.stamp; }

// Whether a count is in the coarse encoding of kLargeCount. This applies only without decay.
JZCH_HD bool IsLarge(uint32_t count) { return (count & kLargeCount) == kLargeCount; }

// Returns a slot's count as of the time `now`, after any decay, for comparing it with other slots.
// It computes 2^x by a series, because each backend's own exp2 rounds differently and all must
// choose the same victims.
JZCH_HD uint32_t Touches(const Policies& policies, const Slot& slot, uint32_t now) {
  const uint32_t touches = slot.score & kTouchMask;
  if (!Decays(policies)) return IsLarge(touches) ? kTouchMask : touches;
  const uint32_t halvings = Idle(slot, now) / policies.period;
  if (halvings >= 30) return 0;
  const float x = static_cast<float>(Idle(slot, now) % policies.period) /
                  static_cast<float>(policies.period) * 0.69314718F;
  const float power = 1.0F + x * (1.0F + x * (0.5F + x * (1.0F / 6 + x * (1.0F / 24 + x / 120))));
  const float decayed = static_cast<float>(touches) / (power * static_cast<float>(1U << halvings));
  return Min(static_cast<uint32_t>(rintf(decayed)), touches);
}

// Returns a slot's count after an insert, which does not count as a touch. Decay never turns a
// count into the marker kUnknownCount, and never changes that marker.
JZCH_HD uint32_t CountAfterInsert(const Policies& policies, const Slot& slot, uint32_t now) {
  const uint32_t stored = slot.score & kTouchMask;
  if (!Decays(policies) || stored == kUnknownCount) return stored;
  const uint32_t decayed = Touches(policies, slot, now);
  return decayed == kUnknownCount ? decayed - 1 : decayed;
}

// Returns a slot's count after the update of this step. A large count has units of kLargeStep
// touches, so it rises in only one of every kLargeStep steps. Multiplying the step by the golden
// ratio spreads those steps evenly, so an id that comes at regular intervals is counted fairly.
JZCH_HD uint32_t CountAfterUpdate(const Policies& policies, const Slot& slot, uint32_t now,
                                  uint32_t step) {
  if (Decays(policies)) return Min(Touches(policies, slot, now) + kOneTouch, kTouchMask);
  const uint32_t count = slot.score & kTouchMask;
  if (!IsLarge(count)) return count + kOneTouch <= kTouchMask ? count + kOneTouch : kLargeCount;
  const bool rises = step * static_cast<uint32_t>(kGolden >> 32) <= ~0U / kLargeStep;
  return Min(count + (rises ? 2 : 0), kTouchMask);
}

}  // namespace jzch
