#include "cpu/admit.h"

#include <algorithm>

#include "common/eviction.h"
#include "cpu/finder.h"

namespace jzch::cpu {
namespace {

constexpr int32_t kAhead = 8;

void PrefetchBucket(const Table& table, int32_t segment, uint64_t hash) {
  Prefetch(&Probe(table, segment, hash).bucket());
}

Tally FindRows(const WriteCall& call, int32_t segment, const Groups& groups) {
  const Table table = call.table;
  Tally tally{};
  Finder finder(table);
  for (int32_t first = 0; first < groups.size();) {
    Group* block = &groups[first];
    const int32_t count = Min(Finder::kBlock, groups.size() - first);
    for (int32_t i = 0; i < count; ++i) {
      if (InSegment(table, segment, block[i].row)) Prefetch(&table.slots[block[i].row]);
    }
    Group* asking[Finder::kBlock];
    int32_t asked = 0;
    for (int32_t i = 0; i < count; ++i) {
      if (IsRowOf(table, segment, block[i].id, block[i].row)) continue;
      asking[asked] = &block[i];
      finder.Ask(asked++, block[i].id, block[i].hash, segment);
    }
    finder.Answer(asked);
    for (int32_t i = 0; i < asked; ++i) asking[i]->row = finder[i].row;
    for (int32_t i = 0; i < count; ++i) {
      switch (StandingOf(call, segment, block[i].hash, block[i].row)) {
        case Standing::kTakesBlank:
          block[i].admitted = true;
          ++tally.blank;
          [[fallthrough]];
        case Standing::kHasRow:
          ++tally.held;
          break;
        case Standing::kAsks:
          ++tally.unseen;
          break;
        case Standing::kUnfetched:
          table.heads[segment].unfetched = 1;
          [[fallthrough]];
        case Standing::kWaits:
          block[i].row = kWaiting;
          ++tally.waiting;
      }
    }
    first += count;
  }
  return tally;
}

void Evict(const WriteCall& call, int32_t segment) {
  const Table& table = call.table;
  Window window(call, segment);
  if (window.wanted() == 0) return;

  // A priority and a place in the window.
  using Candidate = std::pair<uint64_t, uint32_t>;
  thread_local Reused<Candidate> memory;
  Candidate* candidates = memory.Take(window.CanWiden() ? table.rows : window.size());
  uint32_t count = 0;
  for (uint32_t i = 0; i < window.size(); ++i) {
    candidates[count] = {window.Priority(i), i};
    count += candidates[count].first != kImmune ? 1 : 0;
    if (i + 1 == window.size() && count < window.wanted() && window.CanWiden()) window.Widen();
  }
  const uint32_t victims = Min(count, window.wanted());
  std::nth_element(candidates, candidates + victims, candidates + count);
  std::sort(candidates, candidates + victims,
            [](const Candidate& a, const Candidate& b) { return a.second < b.second; });

  const Member& member = MemberOf(table, segment);
  for (uint32_t rank = 0; rank < victims; ++rank) {
    if (rank + kAhead < victims) {
      const Slot& next = table.slots[window.row(candidates[rank + kAhead].second)];
      PrefetchBucket(table, segment, Hash(member, Join(next.low, next.high)));
    }
    Release<PlainWords>(table, segment, member, window.row(candidates[rank].second), rank);
  }
  RecordEvictions(table.heads[segment], window, victims);
}

// Calls visit(group, rank) in order of hash, for the held groups or for those that ask for a row.
template <class Visit>
void InHashOrder(const Groups& groups, bool held, Visit visit) {
  thread_local Reused<Group*> memory;
  Group** order = memory.Take(groups.size());
  uint32_t count = 0;
  for (Group& group : groups) {
    if (held ? group.row >= 0 : group.row == kNone) order[count++] = &group;
  }
  SortByHash(order, order + count);
  for (uint32_t rank = 0; rank < count; ++rank) visit(*order[rank], rank);
}

void GiveRows(const WriteCall& call, int32_t segment, const Groups& groups, Tally tally) {
  const Table& table = call.table;
  if (call.action == kRemove && NeedsFetch(call, segment)) {
    for (const Group& group : groups) {
      if (group.row >= 0) MakeBlank(table.slots[group.row]);
    }
  } else if (call.action == kRemove) {
    InHashOrder(groups, true, [&](const Group& group, uint32_t rank) {
      Release<PlainWords>(table, segment, table.members[groups.member()], group.row, rank);
    });
  } else if (tally.unseen > 0) {
    InHashOrder(groups, false, [&](Group& group, uint32_t rank) {
      group.row = RowForRank(table, segment, rank);
      group.admitted = group.row != kNone;
      if (!group.admitted) return;
      Admit<PlainWords>(table, segment, group.hash, group.id, group.row);
    });
  }
  RecordApply(call, segment, tally);
}

void CountWaiting(const WriteCall& call, int32_t segment, const Groups& groups) {
  const uint32_t phases = call.control->phases;
  for (const Group& group : groups) {
    if ((phases & kCount) != 0 && group.row < 0) {
      Counters(call.table, segment, group.hash).Add<PlainWords>();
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
  const Tally tally = FindRows(call, segment, groups);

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
