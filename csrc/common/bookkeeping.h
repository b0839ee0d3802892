// The bookkeeping of a write: which rows are given out, which are freed, and what is counted. Every
// backend calls these functions, and decides only which thread does the work. So all backends hold
// the same ids in the same rows.
//
// For each segment a backend calls CheckSegment, and then follows the phases of calls.h:
//   - kMark: it classifies the distinct ids with StatusOf, and calls RecordMark.
//   - kEvict: it calls Release for the victims of eviction.h, and then RecordQuota.
//   - kApply: it calls RowForRank and Admit for each new id, Touched for each row, and RecordApply.
//   - kCount: it adds the ids that still have no row to the sketch of admission.h.
//   - kFinish and kAudit: it calls RecordFinish and Audit.
#pragma once

#include "common/cache.h"
#include "common/calls.h"
#include "common/clock.h"
#include "common/counts.h"
#include "common/index.h"
#include "common/rules.h"

namespace jzch {

JZCH_HD bool IsSound(const Table& table, const Head& head) {
  return head.format == kFormat && head.used <= RowsForIds(table) && head.vacant <= head.used &&
         HasMagic(table);
}

// Returns the fault that forbids writing to a segment, or kNoFault.
JZCH_HD Fault CheckSegment(const WriteCall& call, int32_t segment) {
  const Head& head = call.table.heads[segment];
  if (!IsSound(call.table, head) || head.position != call.table.heads[0].position + segment) {
    return kCorrupt;
  }
  if (FaultOf(head) != kNoFault) return FaultOf(head);
  const Control& control = *call.control;
  if (IsCache(head) && call.is(Operation::kErase) && control.removal == kPrune) return kOnlyCache;
  if (control.fault != kNoFault) return AsFault(control.fault);
  if (!IsUpdate(call)) return kNoFault;
  const Link& link = call.links[segment];
  if (link.rule != static_cast<uint32_t>(call.rule)) return kWrongRule;
  if (link.version != head.version || link.lineage != head.lineage) return kWrongState;
  const bool behind = OnlyTrains(call) ? control.step < link.step : control.step <= link.step;
  if (behind || control.step > INT32_MAX) return kLostCount;
  const bool rate_is_sane = control.rate >= 0 && control.rate < INFINITY;
  return rate_is_sane ? Rules::Check(call.rule, control) : kBadRate;
}

// The number of rows that can be given out without evicting.
JZCH_HD uint32_t Room(const Table& table, const Head& head) {
  return RowsForIds(table) - head.used + head.vacant;
}

// Decides which new ids get a row, once eviction is over. If there are too few rows, the new ids
// are taken as a circle in order of hash, and `quota` consecutive ones get rows. Their starting
// point is drawn anew at each write, so no id is shut out for good by its hash.
JZCH_HD void RecordQuota(const Table& table, Head& head) {
  head.quota = Min(head.wanted, Room(table, head));
  head.turn = head.quota < head.wanted
                  ? Scale(static_cast<uint32_t>(Mix64(Join(head.clock, head.version) + kGolden)),
                          head.wanted)
                  : 0;
}

// How many of the next `count` new ids get a row.
JZCH_HD uint32_t CountGranted(const Table& table, const Head& head, uint32_t count) {
  const auto before = [&](uint32_t place) {
    return place <= head.wanted ? Min(place, head.quota)
                                : head.quota + Min(place - head.wanted, head.quota);
  };
  return Min(before(head.turn + count) - before(head.turn), Room(table, head));
}

// Returns the row for a new id, or kNone if it is dropped. `id_rank` is the id's rank by hash among
// this call's new ids in the segment. Rows come from the free stack first, and then from those that
// were never used.
JZCH_HD int32_t RowForRank(const Table& table, int32_t segment, uint32_t id_rank) {
  const Head& head = table.heads[segment];
  const uint32_t rank = CountGranted(table, head, id_rank);
  if (CountGranted(table, head, id_rank + 1) == rank) return kNone;
  const int32_t first = segment * table.rows;
  const uint32_t row = rank < head.vacant ? table.free[first + (head.vacant - 1 - rank)]
                                          : head.used + (rank - head.vacant);
  return first + static_cast<int32_t>(Min<uint32_t>(row, table.rows - 1));
}

// Gives a row to an id, and adds it to the index. The caller must write the row's weights.
template <class Words>
JZCH_HD void Admit(const Table& table, int32_t segment, uint64_t hash, uint64_t id, int32_t row) {
  table.slots[row] = {static_cast<uint32_t>(id), static_cast<uint32_t>(id >> 32), 0,
                      kHeld | kFresh};
  AddEntry<Words>(table, segment, hash, row);
}

// Returns the place on the free stack for the `rank`-th row that is being freed. Head::vacant is
// raised only after all of them have been pushed.
JZCH_HD uint32_t& FreeStackEntry(const Table& table, int32_t segment, uint32_t rank) {
  const uint32_t top = Min<uint32_t>(table.heads[segment].vacant + rank, table.rows - 1);
  return table.free[segment * table.rows + top];
}

// Frees a held row, and pushes it on the free stack as the `rank`-th.
template <class Words>
JZCH_HD void Release(const Table& table, int32_t segment, const TableLayout& layout, int32_t row,
                     uint32_t rank) {
  const Slot slot = table.slots[row];
  EraseEntry<Words>(table, segment, Hash(layout, Join(slot.low, slot.high)), row);
  table.slots[row] = {};
  FreeStackEntry(table, segment, rank) = row - segment * table.rows;
}

// Returns the layout of the table that owns a segment. A padding segment belongs to no table, and
// gets the first layout. That is harmless, since it never holds a row.
JZCH_HD const TableLayout& TableOf(const Table& table, int32_t segment) {
  for (int32_t m = 1; m < table.table_count; ++m) {
    if (HasSegment(table.layouts[m], table.heads[segment].position)) return table.layouts[m];
  }
  return table.layouts[0];
}

// Returns what a slot becomes when this write acts on its row.
JZCH_HD Slot Touched(const WriteCall& call, Slot slot, uint32_t now) {
  if (call.is(Operation::kPut)) return {slot.low, slot.high, slot.stamp, slot.score & ~kPinned};
  if (OnlyTrains(call)) return {slot.low, slot.high, slot.stamp, slot.score & ~kFresh};
  slot.score = IsUpdate(call)
                   ? kHeld | CountAfterUpdate(call.policies, slot, now, call.control->step)
                   : kHeld | (slot.score & kFresh) | CountAfterInsert(call.policies, slot, now);
  slot.stamp = Max(slot.stamp, now);
  return slot;
}

// Removes an id's vector from a cache, but keeps the row reserved for the id.
JZCH_HD void MakeReserved(Slot& slot) { slot = {slot.low, slot.high, 0, kFresh}; }

// The words between a record's vector and its optimizer state: the stamp and the score.
constexpr int32_t kRecordScores = 2;

// The number of elements in each of a write's values.
JZCH_HD int32_t ValueWidth(const WriteCall& call) {
  if (call.is(Operation::kPut)) return call.table.width + kRecordScores + call.state_width;
  return AppliesRule(call) || call.is(Operation::kAssign) ? call.table.width : 0;
}

// Stores the stamp, score and optimizer state of a record. Threads can share the work: this one
// takes the state's words `first`, `first + step` and so on.
JZCH_HD void PutRecord(const WriteCall& call, int32_t row, const float* record, int32_t first,
                       int32_t step) {
  const float* words = record + call.table.width;
  if (first == 0) {
    const uint32_t score = BitCast<uint32_t>(words[1]) & ~kPinned;
    const uint32_t flags = (score == kFresh ? 0 : kHeld) | (call.state_width == 0 ? kFresh : 0);
    call.table.slots[row].stamp = BitCast<uint32_t>(words[0]);
    call.table.slots[row].score = score | flags;
  }
  for (int32_t i = first; i < call.state_width; i += step) {
    call.state[int64_t{row} * call.state_width + i] = BitCast<uint32_t>(words[kRecordScores + i]);
  }
}

// Counts the distinct ids that one call has for one segment.
struct Tally {
  uint32_t held;
  uint32_t unseen;  // The ids that ask for a new row.
  uint32_t waiting;
  uint32_t reserved;  // The ids, among `held`, whose rows were only reserved.
};

JZCH_HD bool Evicts(const WriteCall& call) {
  return call.policies.eviction != kKeep && !call.is(Operation::kErase) && !OnlyTrains(call);
}

// Whether this write may evict, in which case its held rows must be pinned. Most writes evict
// nothing, and skip the pins. Call this before RecordMark.
JZCH_HD bool MayEvict(const WriteCall& call, int32_t segment, Tally tally) {
  const Head& head = call.table.heads[segment];
  const bool more_rounds = (call.control->phases & kEvict) == 0;
  return Evicts(call) && (more_rounds || head.wanted + tally.unseen > Room(call.table, head));
}

JZCH_HD void RecordMark(Head& head, Tally tally) {
  head.pinned += tally.held;
  head.wanted += tally.unseen;
}

JZCH_HD void RecordApply(const WriteCall& call, int32_t segment, Tally tally) {
  if (OnlyTrains(call)) return;
  Head& head = call.table.heads[segment];
  if (call.is(Operation::kErase)) {
    if (!NeedsFetch(call, segment)) head.vacant += tally.held;
    head.removed += tally.held;
    return;
  }
  const uint32_t placed = CountGranted(call.table, head, tally.unseen);
  head.turn += tally.unseen;
  const uint32_t reused = Min(placed, head.vacant);
  head.vacant -= reused;
  head.used += placed - reused;
  head.inserted += placed + tally.reserved;
  head.dropped += tally.unseen - placed;
  if (IsUpdate(call)) {
    head.hits += tally.held - tally.reserved;
    head.misses += tally.unseen + tally.waiting + tally.reserved;
    head.waiting += tally.waiting;
  }
  if (UsesSketch(call)) head.sightings += tally.waiting + (tally.unseen - placed);
}

JZCH_HD Fault Audit(const Head& head) {
  return (head.fault & kUnfetchedId) != 0 ? kNotFetched : kNoFault;
}

JZCH_HD void RecordFinish(const WriteCall& call, int32_t segment) {
  Head& head = call.table.heads[segment];
  AdvanceClock(call, head);
  head.wanted = head.pinned = head.quota = head.turn = 0;
  if (!IsUpdate(call)) return;
  ++head.version;
  if (IsCache(head) && call.links[segment].step == 0) ++head.optimizers;
  head.lineage = static_cast<uint32_t>(Mix64(Mix64(head.hits + head.lineage) + head.misses));
  call.links[segment] = {head.version, head.lineage, static_cast<uint32_t>(call.rule),
                         call.control->step};
}

}  // namespace jzch
