// Merges equal ids. A task owns a segment: a first pass counts its distinct ids, to learn where its
// results start, and a second writes them.
#include <algorithm>
#include <numeric>

#include "cpu/groups.h"
#include "cpu/kernels.h"

namespace jzch::cpu {
namespace {

void MergeSegment(const MergeCall& call, const Partition& partition, int32_t segment,
                  int32_t first) {
  const Entry* entries = partition.entries(segment);
  const Groups groups(partition, segment, call.values, call.width);
  thread_local Reused<Group*> order_memory;
  thread_local Reused<float> part_memory;
  Group** order = order_memory.Take(groups.size());
  float* part = part_memory.Take(call.width);
  std::iota(order, order + groups.size(), groups.begin());
  SortByHash(order, order + groups.size());

  for (int32_t rank = 0; rank < groups.size(); ++rank) {
    Group& group = *order[rank];
    const int64_t out = group.row = first + rank;
    call.low[out] = static_cast<uint32_t>(group.id);
    call.high[out] = static_cast<uint32_t>(group.id >> 32);
    call.members[out] = groups.member();
    call.segments[out] = segment;
    call.hashes[2 * out] = static_cast<uint32_t>(group.hash);
    call.hashes[2 * out + 1] = static_cast<uint32_t>(group.hash >> 32);
    if (call.width > 0) groups.Sum(group, call.width, call.sums + out * call.width, part);
  }
  for (int32_t i = 0; i < partition.size(segment); ++i) {
    call.inverse[entries[i].position] = groups[groups.group_of(i)].row;
  }
}

}  // namespace

void Merge(const Workers& workers, const MergeCall& call) {
  const int64_t size = call.batch.size;
  const int32_t segments = call.router.segments;
  const Partition partition(workers, call.router, call.batch);
  thread_local Reused<int32_t> memory;
  int32_t* firsts = memory.Take(segments + 1);
  firsts[0] = 0;
  RunTasks(workers, segments, size, [&](int64_t segment) {
    firsts[segment + 1] = Groups(partition, segment, nullptr, 0).size();
  });
  std::partial_sum(firsts, firsts + segments + 1, firsts);

  const int64_t distinct = firsts[segments];
  std::fill(call.low + distinct, call.low + size, 0);
  std::fill(call.high + distinct, call.high + size, 0);
  std::fill(call.members + distinct, call.members + size, kNone);
  std::fill(call.segments + distinct, call.segments + size, segments);
  std::fill(call.hashes + 2 * distinct, call.hashes + 2 * size, 0);
  std::fill(call.sums + distinct * call.width, call.sums + size * call.width, 0.0F);
  std::fill(call.inverse, call.inverse + size, kNone);
  ParallelFor(workers, segments, size, [&](int64_t segment) {
    MergeSegment(call, partition, static_cast<int32_t>(segment), firsts[segment]);
  });
}

}  // namespace jzch::cpu
