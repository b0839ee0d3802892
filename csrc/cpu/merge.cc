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
  const Groups groups(partition, segment, nullptr);
  const Scratch<float> part(call.width);
  const auto put = [&](Group& group, int32_t rank) {
    const int64_t out = group.row = first + rank;
    const uint64_t id = groups.id(group);
    const uint64_t hash = groups.hash(group);
    call.low[out] = static_cast<uint32_t>(id);
    call.high[out] = static_cast<uint32_t>(id >> 32);
    call.members[out] = groups.member();
    call.segments[out] = segment;
    call.hashes[2 * out] = static_cast<uint32_t>(hash);
    call.hashes[2 * out + 1] = static_cast<uint32_t>(hash >> 32);
  };
  groups.InHashOrder([](const Group& /*group*/) { return true; }, put);

  for (const Group& group : groups) {
    for (int32_t i = 0; i < group.size; ++i) {
      call.inverse[groups.at(group.first + i).position] = group.row;
    }
    if (call.width == 0) continue;
    float* out = call.sums + int64_t{group.row} * call.width;
    const float* sum = groups.Sum(group, call.values, call.width, out, part.data());
    if (sum != out) AddTerm(out, sum, 1.0F, call.width, true);
  }
}

}  // namespace

void Merge(const Workers& workers, const MergeCall& call) {
  const int64_t size = call.batch.size;
  const int32_t segments = call.router.segments;
  const Partition partition(workers, call.router, call.batch);
  const Scratch<int32_t> firsts(segments + size_t{1});
  firsts[0] = 0;
  RunTasks(workers, segments, size, [&](int64_t segment) {
    firsts[segment + 1] = Groups(partition, static_cast<int32_t>(segment), nullptr).size();
  });
  std::partial_sum(firsts.data(), firsts.data() + segments + 1, firsts.data());

  const int64_t distinct = firsts[segments];
  std::fill(call.low + distinct, call.low + size, 0);
  std::fill(call.high + distinct, call.high + size, 0);
  std::fill(call.members + distinct, call.members + size, kNone);
  std::fill(call.segments + distinct, call.segments + size, segments);
  std::fill(call.hashes + 2 * distinct, call.hashes + 2 * size, 0);
  // XLA may have just mapped it.
  AdviseHugePages(call.sums, size * call.width * sizeof(float));
  Zero(workers,
       {call.sums + distinct * call.width, (size - distinct) * call.width * sizeof(float)});
  std::fill(call.inverse, call.inverse + size, kNone);
  ParallelFor(workers, segments, size, [&](int64_t segment) {
    MergeSegment(call, partition, static_cast<int32_t>(segment), firsts[segment]);
  });
}

}  // namespace jzch::cpu
