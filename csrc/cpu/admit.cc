// The bookkeeping of a write for one segment, on one thread. It classifies the segment's distinct
// ids, evicts rows if the new ids need room, and gives those ids rows in order of hash.
#include "cpu/admit.h"

#include "common/eviction.h"
#include "cpu/select.h"

namespace jzch::cpu {
namespace {

void PrefetchBucket(const Table& table, int32_t segment, uint64_t hash) {
  Prefetch(&Probe(table, segment, hash).bucket());
}

// Finds the IdStatus of each group, and tallies them. It reads the rows' slots only on a cache,
// where a row may be merely reserved.
Tally Classify(const WriteCall& call, int32_t segment, const Groups& groups) {
  Tally tally{};
  const bool checks_reserved = NeedsFetch(call, segment);
  if (checks_reserved) PrefetchSlots(call.table, groups);
  for (Group& group : groups) {
    if (group.row != kNone && !(checks_reserved && IsReserved(call.table.slots[group.row]))) {
      ++tally.held;
      continue;
    }
    const uint64_t hash = groups.hash(group);
    switch (StatusOf(call, segment, hash, group.row)) {
      case IdStatus::kTakesReserved:
        group.admitted = true;
        ++tally.reserved;
        [[fallthrough]];
      case IdStatus::kHasRow:
        ++tally.held;
        break;
      case IdStatus::kNeedsRow:
        PrefetchBucket(call.table, segment, hash);
        ++tally.unseen;
        break;
      case IdStatus::kUnfetched:
        call.table.heads[segment].fault |= kUnfetchedId;
        [[fallthrough]];
      case IdStatus::kWaits:
        group.row = kWaiting;
        ++tally.waiting;
    }
  }
  return tally;
}

// Frees the rows that the new ids need. See common/eviction.h.
void Evict(const WriteCall& call, int32_t segment) {
  constexpr uint32_t kPrefetchSlots = 128;
  const Table table = call.table;
  Window window(call, segment);
  if (window.wanted() == 0) return;

  const size_t room = window.CanWiden() ? table.rows : window.size();
  const Scratch<uint64_t> priorities(2 * room);
  uint32_t candidates = 0;
  for (uint32_t i = 0; i < window.size(); window.Widen()) {
    for (const uint32_t size = window.size(); i < size; ++i) {
      if (i % 4 == 0) Prefetch(&table.slots[window.row(Min(i + kPrefetchSlots, size - 1))]);
      const uint64_t priority = priorities[i] = window.Priority(i);
      candidates += priority != kNotEvictable ? 1 : 0;
    }
    if (candidates >= window.wanted() || !window.CanWiden()) break;
  }
  const auto victims = static_cast<int32_t>(Min(candidates, window.wanted()));
  const Scratch<int32_t> places(victims);
  Vectorised([&] {
    ListLowest(priorities.data(), window.size(), victims, &priorities[room], places.data());
  });

  const TableLayout& layout = TableOf(table, segment);
  for (int32_t rank = -kPrefetchDistance; rank < victims; ++rank) {
    if (rank < victims - kPrefetchDistance) {
      const Slot& next = table.slots[window.row(places[rank + kPrefetchDistance])];
      PrefetchBucket(table, segment, Hash(layout, Join(next.low, next.high)));
    }
    if (rank >= 0) Release<PlainWords>(table, segment, layout, window.row(places[rank]), rank);
  }
  RecordEvictions(table.heads[segment], window, victims);
}

// Gives each new id a row if there is room or, for an erase, frees the rows of the batch's ids.
void GiveRows(const WriteCall& call, int32_t segment, const Groups& groups, Tally tally) {
  const Table& table = call.table;
  if (call.is(Operation::kErase) && NeedsFetch(call, segment)) {
    for (const Group& group : groups) {
      if (group.row >= 0) MakeReserved(table.slots[group.row]);
    }
  } else if (call.is(Operation::kErase)) {
    groups.InHashOrder([](const Group& group) { return group.row >= 0; },
                       [&](const Group& group, uint32_t rank) {
                         Release<PlainWords>(table, segment, table.layouts[groups.table_index()],
                                             group.row, rank);
                       });
  } else if (tally.unseen > 0) {
    groups.InHashOrder([](const Group& group) { return group.row == kNone; },
                       [&](Group& group, uint32_t rank) {
                         group.row = RowForRank(table, segment, rank);
                         group.admitted = group.row != kNone;
                         if (!group.admitted) return;
                         Admit<PlainWords>(table, segment, groups.hash(group), groups.id(group),
                                           group.row);
                       });
  }
  RecordApply(call, segment, tally);
}

// Counts the ids that have no row in the sketch, and decays the sketch when that is due.
void CountWaiting(const WriteCall& call, int32_t segment, const Groups& groups) {
  const uint32_t phases = call.control->phases;
  for (const Group& group : groups) {
    if ((phases & kCount) != 0 && group.row < 0) {
      SketchCounters(call.table, segment, groups.hash(group)).Add<PlainWords>();
    }
  }
  if (const SketchDecay decay(call, segment); (phases & kFinish) != 0 && decay.due()) {
    decay.Apply(0, 1);
    call.table.heads[segment].sightings = 0;
  }
}

}  // namespace

bool AssignRows(const WriteCall& call, int32_t segment, const Groups& groups) {
  const Table& table = call.table;
  const uint32_t phases = call.control->phases;
  Head& head = table.heads[segment];
  const Tally tally = Classify(call, segment, groups);

  if (const Restamper restamper(call, segment); (phases & kMark) != 0 && restamper.due()) {
    restamper.Apply(0, 1);
    restamper.Record(head);
  }
  if ((phases & kMark) != 0 && !call.is(Operation::kErase)) {
    const bool may_evict = MayEvict(call, segment, tally);
    RecordMark(head, tally);
    if (may_evict) PrefetchSlots(table, groups);
    for (int32_t i = 0; may_evict && i < groups.size(); ++i) {
      if (groups[i].row >= 0) table.slots[groups[i].row].score |= kPinned;
    }
  }
  if ((phases & kEvict) != 0) {
    Evict(call, segment);
    RecordQuota(table, head);
  }
  if ((phases & kApply) != 0) GiveRows(call, segment, groups, tally);
  if (UsesSketch(call)) CountWaiting(call, segment, groups);
  return (phases & kApply) != 0;
}

}  // namespace jzch::cpu
