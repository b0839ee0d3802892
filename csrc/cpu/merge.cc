// Merges equal ids and sums their values. The batch is sorted into segments (partition.h), and then
// a task owns a segment. A first pass counts each segment's distinct ids, to learn where its
// results start, and a second writes them.
#include <algorithm>
#include <numeric>

#include "cpu/group_sums.h"
#include "cpu/kernels.h"

namespace jzch::cpu {
namespace {

void MergeSegment(const MergeCall& call, const Partition& partition, int32_t segment,
                  int32_t first) {
  Groups groups(partition, segment, segment + 1);
  groups.Gather(segment);
  const auto put = [&](Group& group, int32_t rank) {
    const int64_t out = group.row = first + rank;
    const uint64_t id = groups.id(group);
    const uint64_t hash = groups.hash(group);
    call.low[out] = static_cast<uint32_t>(id);
    call.high[out] = static_cast<uint32_t>(id >> 32);
    call.table_ids[out] = groups.table_index();
    call.segments[out] = segment;
    call.hashes[2 * out] = static_cast<uint32_t>(hash);
    call.hashes[2 * out + 1] = static_cast<uint32_t>(hash >> 32);
  };
  groups.InHashOrder([](const Group& /*group*/) { return true; }, put);

  const GroupSums sums(call.values, call.width);
  for (int32_t done = 0, count = 0; done < groups.size(); done += count) {
    count = sums.Add(groups, done);
    for (int32_t k = 0; k < count; ++k) {
      const Group& group = groups[done + k];
      for (int32_t i = 0; i < group.size; ++i) {
        call.inverse[groups.at(group.first + i).position] = group.row;
      }
      if (group.row >= call.sum_count) continue;
      const int64_t later_row = Min(groups[done + k + kPrefetchDistance].row, call.sum_count - 1);
      Prefetch(call.sums + Max<int64_t>(later_row, 0) * call.width, call.width * sizeof(float));
      AddTerm(call.sums + int64_t{group.row} * call.width, sums[k], 1.0F, call.width, true);
    }
  }
}

}  // namespace

void Merge(const Workers& workers, const MergeCall& call) {
  const int64_t size = call.batch.size;
  const int32_t segments = call.router.segments;
  const Partition partition(call.router, call.batch, nullptr, false, workers.threads);
  Partition::SortAll(workers, {&partition});
  const Scratch<int32_t> firsts(segments + size_t{1});
  firsts[0] = 0;
  RunTasks(workers, segments, size, [&](int64_t task) {
    const auto segment = static_cast<int32_t>(task);
    firsts[segment + 1] = Groups(partition, segment, segment + 1).Count(segment);
  });
  std::partial_sum(firsts.data(), firsts.data() + segments + 1, firsts.data());

  const int64_t distinct = firsts[segments];
  std::fill(call.low + distinct, call.low + size, 0);
  std::fill(call.high + distinct, call.high + size, 0);
  std::fill(call.table_ids + distinct, call.table_ids + size, kNone);
  std::fill(call.segments + distinct, call.segments + size, segments);
  std::fill(call.hashes + 2 * distinct, call.hashes + 2 * size, 0);
  // XLA may have just mapped this buffer, and huge pages make its first writes cheaper.
  const size_t sum_bytes = call.width * sizeof(float);
  const int64_t written = Min<int64_t>(distinct, call.sum_count);
  AdviseHugePages(call.sums, call.sum_count * sum_bytes);
  Zero(workers, {call.sums + written * call.width, (call.sum_count - written) * sum_bytes});
  std::fill(call.inverse, call.inverse + size, kNone);
  ParallelFor(workers, segments, size, [&](int64_t segment) {
    MergeSegment(call, partition, static_cast<int32_t>(segment), firsts[segment]);
  });
}

}  // namespace jzch::cpu
