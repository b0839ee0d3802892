// Hashes and routes a block of entries, in loops that the compiler vectorises.
#pragma once

#include "common/calls.h"

namespace jzch::cpu {

// The member of all these entries that are not missing; negative if there is no such one. Members
// come in long runs, with missing entries among them.
inline int32_t OnlyMember(const int32_t* members, int32_t count) {
  int32_t highest = kNone;
  uint32_t lowest = ~0U;
  for (int32_t i = 0; i < count; ++i) {
    highest = Max(highest, members[i]);
    lowest = Min(lowest, static_cast<uint32_t>(members[i]));
  }
  return lowest == static_cast<uint32_t>(highest) ? highest : kNone;
}

// As Router::Route, for so many entries from `first`. The hash of a missing entry is arbitrary.
inline void RouteAll(const Router router, const Batch& batch, int64_t first, int32_t count,
                     uint64_t* __restrict hashes, int32_t* __restrict segments) {
  const int32_t* members = batch.members + first;
  const uint32_t* low = batch.low + first;
  const uint32_t* high = batch.high + first;
  constexpr int32_t kRun = 128;
  for (int32_t begin = 0; begin < count; begin += kRun) {
    const int32_t end = Min(count, begin + kRun);
    const int32_t only = OnlyMember(members + begin, end - begin);
    if (!router.Has(only)) {
      for (int32_t i = begin; i < end; ++i) {
        hashes[i] = 0;
        segments[i] = router.Route(batch, first + i, hashes[i]);
      }
      continue;
    }
    const Member member = router.members[only];
    const uint64_t key = HashKey(member);
    for (int32_t i = begin; i < end; ++i) hashes[i] = Hash(key, Join(low[i], high[i]));
    const auto place = [&](auto position_of) {
      for (int32_t i = begin; i < end; ++i) {
        segments[i] = router.SegmentAt(position_of(hashes[i])) | members[i] >> 31;
      }
    };
    // The first two are PositionOf without its division, which would not vectorise.
    if (member.segments <= member.run || member.run == member.stride) {
      place([&](uint64_t hash) { return member.first + NumberOf(member, hash); });
    } else if (member.run == 1) {
      place([&](uint64_t hash) { return member.first + NumberOf(member, hash) * member.stride; });
    } else {
      place([&](uint64_t hash) { return PositionOf(member, hash); });
    }
  }
}

}  // namespace jzch::cpu
