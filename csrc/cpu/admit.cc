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
  uint32_t held = 0;
  FindAll(
      call.table, 0, groups.size(),
      [&](int64_t i, Query& query) {
        query = {call.batch.id(groups[i].position), groups[i].hash, segment, kNone};
      },
      [](int32_t /*row*/) {},
      [&](int64_t i, const Query& query) {
        groups[i].row = query.row;
        held += query.row != kNone ? 1 : 0;
      });
  return {held, groups.size() - held};
}

void Evict(const WriteCall& call, int32_t segment) {
  const Table& table = call.table;
  const Window window(call, segment);
  if (window.wanted() == 0) return;

  // A priority and a place in the window.
  using Candidate = std::pair<uint64_t, uint32_t>;
  thread_local Reused<Candidate> memory;
  Candidate* candidates = memory.Take(window.size());
  uint32_t count = 0;
  for (uint32_t i = 0; i < window.size(); ++i) {
    candidates[count] = {Priority(table.slots[window.row(i)]), i};
    count += candidates[count].first != kImmune ? 1 : 0;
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

// Calls visit(group, rank) in order of hash, for the held groups or for the others.
template <class Visit>
void InHashOrder(const Groups& groups, bool held, Visit visit) {
  thread_local Reused<Group*> memory;
  Group** order = memory.Take(groups.size());
  uint32_t count = 0;
  for (Group& group : groups) {
    if ((group.row != kNone) == held) order[count++] = &group;
  }
  SortByHash(order, order + count);
  for (uint32_t rank = 0; rank < count; ++rank) visit(*order[rank], rank);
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
      if (groups[i].row != kNone) table.slots[groups[i].row].score |= kPinned;
    }
  }
  if ((phases & kEvict) != 0) Evict(call, segment);
  if ((phases & kApply) == 0) return false;

  if (call.action == kRemove) {
    InHashOrder(groups, true, [&](const Group& group, uint32_t rank) {
      const Member& member = table.members[call.batch.members[group.position]];
      Release<PlainWords>(table, segment, member, group.row, rank);
    });
  } else if (tally.unseen > 0) {
    InHashOrder(groups, false, [&](Group& group, uint32_t rank) {
      group.row = RowForRank(table, segment, rank);
      group.admitted = group.row != kNone;
      if (!group.admitted) return;
      Admit<PlainWords>(table, segment, group.hash, call.batch.id(group.position), group.row);
    });
  }
  RecordApply(call, head, tally);
  return true;
}

}  // namespace jzch::cpu
