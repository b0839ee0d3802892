#include "cpu/admit.h"

#include <algorithm>

#include "common/eviction.h"

namespace jzch::cpu {
namespace {

void PrefetchBucket(const Table& table, int32_t segment, uint64_t hash) {
  Prefetch(&Probe(table, segment, hash).bucket());
}

// Settles what the write makes of each group.
Tally Classify(const WriteCall& call, int32_t segment, const Groups& groups) {
  Tally tally{};
  for (Group& group : groups) {
    if (group.row != kNone && !IsBlank(call.table.slots[group.row])) {
      ++tally.held;
      continue;
    }
    switch (StandingOf(call, segment, groups.hash(group), group.row)) {
      case Standing::kTakesBlank:
        group.admitted = true;
        ++tally.blank;
        [[fallthrough]];
      case Standing::kHasRow:
        ++tally.held;
        break;
      case Standing::kAsks:
        ++tally.unseen;
        break;
      case Standing::kUnfetched:
        call.table.heads[segment].fault |= kUnfetchedId;
        [[fallthrough]];
      case Standing::kWaits:
        group.row = kWaiting;
        ++tally.waiting;
    }
  }
  return tally;
}

void Evict(const WriteCall& call, int32_t segment) {
  const Table& table = call.table;
  Window window(call, segment);
  if (window.wanted() == 0) return;

  // A priority and a place in the window.
  using Candidate = std::pair<uint64_t, uint32_t>;
  const Scratch<Candidate> candidates(window.CanWiden() ? table.rows : window.size());
  uint32_t count = 0;
  for (uint32_t i = 0; i < window.size(); ++i) {
    candidates[count] = {window.Priority(i), i};
    count += candidates[count].first != kImmune ? 1 : 0;
    if (i + 1 == window.size() && count < window.wanted() && window.CanWiden()) window.Widen();
  }
  const auto victims = static_cast<int32_t>(Min(count, window.wanted()));
  std::nth_element(candidates.data(), candidates.data() + victims, candidates.data() + count);
  const Scratch<Keyed> places(size_t{2} * victims);
  for (int32_t i = 0; i < victims; ++i) {
    places[i] = {candidates[i].second, window.row(candidates[i].second)};
  }
  const Keyed* order = SortByKey(places.data(), places.data() + victims, victims, window.size());

  const Member& member = MemberOf(table, segment);
  for (int32_t rank = -kAhead; rank < victims; ++rank) {
    if (rank < victims - kAhead) {
      const Slot& next = table.slots[order[rank + kAhead].value];
      PrefetchBucket(table, segment, Hash(member, Join(next.low, next.high)));
    }
    if (rank >= 0) Release<PlainWords>(table, segment, member, order[rank].value, rank);
  }
  RecordEvictions(table.heads[segment], window, victims);
}

void GiveRows(const WriteCall& call, int32_t segment, const Groups& groups, Tally tally) {
  const Table& table = call.table;
  if (call.action == kRemove && NeedsFetch(call, segment)) {
    for (const Group& group : groups) {
      if (group.row >= 0) MakeBlank(table.slots[group.row]);
    }
  } else if (call.action == kRemove) {
    groups.InHashOrder([](const Group& group) { return group.row >= 0; },
                       [&](const Group& group, uint32_t rank) {
                         Release<PlainWords>(table, segment, table.members[groups.member()],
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

void CountWaiting(const WriteCall& call, int32_t segment, const Groups& groups) {
  const uint32_t phases = call.control->phases;
  for (const Group& group : groups) {
    if ((phases & kCount) != 0 && group.row < 0) {
      Counters(call.table, segment, groups.hash(group)).Add<PlainWords>();
    }
  }
  if (const Fade fade(call, segment); (phases & kFinish) != 0 && fade.due()) {
    fade.Apply(0, 1);
    call.table.heads[segment].sightings = 0;
  }
}

}  // namespace

bool AssignRows(const WriteCall& call, int32_t segment, const Groups& groups) {
  const Table& table = call.table;
  const uint32_t phases = call.control->phases;
  Head& head = table.heads[segment];
  const Tally tally = Classify(call, segment, groups);

  if (const Dating dating(call, segment); (phases & kMark) != 0 && dating.due()) {
    dating.Apply(0, 1);
    dating.Record(head);
  }
  if ((phases & kMark) != 0 && call.action != kRemove) {
    const bool may_evict = MayEvict(call, segment, tally);
    RecordMark(head, tally);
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
