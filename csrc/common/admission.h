// The admission policies, which decide whether an id without a row is to get one. A decision reads
// the count-min sketch as it was before the update, and counting only adds to the sketch. So
// neither depends on the order of the ids.
#pragma once

#include "common/calls.h"

namespace jzch {

// Used in place of a row number: the id has no row, and is not to get one in this write.
constexpr int32_t kWaiting = -2;

constexpr uint32_t kMaxSightings = 0xff;

// An id's four one-byte counters in a count-min sketch. They share a cache line, one in each
// quarter of it.
class SketchCounters {
 public:
  JZCH_HD SketchCounters(const Table& table, int32_t segment, uint64_t hash) {
    const uint64_t bits = Mix64(hash ^ kGolden);
    const uint32_t line = Scale(static_cast<uint32_t>(bits >> 32), table.sketch_lines);
    words_ = table.sketch[int64_t{segment} * table.sketch_lines + line].words;
    bits_ = static_cast<uint32_t>(bits);
  }

  JZCH_HD uint32_t Read() const {
    uint32_t least = kMaxSightings;
    for (int i = 0; i < 4; ++i) least = Min(least, *word(i) >> shift(i) & 0xff);
    return least;
  }

  template <class Words>
  JZCH_HD void Add() const {
    for (int i = 0; i < 4; ++i) {
      uint32_t seen = Words::Load(word(i));
      while ((seen >> shift(i) & 0xff) != kMaxSightings &&
             !Words::Replace(word(i), seen, seen + (1U << shift(i)))) {
        seen = Words::Load(word(i));
      }
    }
  }

 private:
  JZCH_HD uint32_t* word(int i) const { return words_ + (4 * i + (bits_ >> 4 * i & 3)); }
  JZCH_HD uint32_t shift(int i) const { return 8 * (bits_ >> (4 * i + 2) & 3); }

  uint32_t* words_;
  uint32_t bits_;
};

// Whether the admission policy lets an id without a row ask for one. The id may still be dropped if
// its segment has no room.
JZCH_HD bool Admits(const WriteCall& call, int32_t segment, uint64_t hash) {
  const Policies& policies = call.policies;
  if (OnlyTrains(call)) return false;
  if (!IsUpdate(call) || policies.admission == kAdmitAll) return true;
  if (policies.admission == kAdmitAfter) {
    return SketchCounters(call.table, segment, hash).Read() + 1 >= policies.threshold;
  }
  return RandomStream(hash, Join(call.control->step, 2))[0] <= policies.threshold;
}

JZCH_HD bool UsesSketch(const WriteCall& call) {
  return IsUpdate(call) && !OnlyTrains(call) && call.policies.admission == kAdmitAfter;
}

// Decays a segment's sketch. If n sightings admit an id, the counters are halved each time the
// sketch has counted 4n ids for each of its lines. A shorter period would keep even the commonest
// id below n, and a longer one would fill the counters until they admit ids that were never seen.
class SketchDecay {
 public:
  JZCH_HD SketchDecay(const WriteCall& call, int32_t segment)
      : lines_(call.table.sketch + int64_t{segment} * call.table.sketch_lines),
        size_(int64_t{16} * call.table.sketch_lines) {
    const int64_t period = size_ / 4 * Max(call.policies.threshold, 1U);
    halvings_ =
        static_cast<uint32_t>(Min<int64_t>(call.table.heads[segment].sightings / period, 8));
  }

  JZCH_HD bool due() const { return halvings_ > 0; }

  // Decays the sketch's words `first`, `first + step` and so on, so that threads can share the
  // work.
  JZCH_HD void Apply(int64_t first, int64_t step) const {
    const uint32_t mask = (0xffU >> halvings_) * 0x01010101U;
    for (int64_t i = first; i < size_; i += step) {
      uint32_t& word = lines_[i / 16].words[i % 16];
      word = word >> halvings_ & mask;
    }
  }

 private:
  SketchLine* lines_;
  int64_t size_;  // In words.
  uint32_t halvings_;
};

}  // namespace jzch
