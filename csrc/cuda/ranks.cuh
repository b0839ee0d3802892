// Ranks a segment's candidates by hash. CUB cannot sort them, since it would need their number on
// the host. Instead, a segment cuts its range of hashes into as many bins as it has candidates to
// rank, so a bin has about one, in a linked list. A candidate's rank is the number of candidates in
// earlier bins, plus its rank within its own bin.
//
// All the segments' bins are in one array. A merge lays them out in order of segment. In a write,
// each segment's bins start at a pseudorandom offset, so that no segment waits for the others'
// counts. A bin may then list the candidates of several segments.
#pragma once

#include "cuda/plan.cuh"

namespace jzch::cuda {

// Whether a candidate with this Run::row needs a rank. Rows are given out and freed in order of
// hash, so that means the new ids or, in an erase, the held ones.
__device__ inline bool IsRanked(const Plan& plan, int32_t row) {
  return plan.call.is(Operation::kErase) ? row >= 0 : row == kNone;
}

// Returns the index of a segment's n-th bin in the array of all bins.
__device__ inline uint32_t BinAt(const Plan& plan, int32_t segment, uint32_t n) {
  const uint32_t all = plan.totals->ranked;
  const uint32_t bin =
      n + (plan.has_table() ? Scale(Mix32(segment), all) : plan.segment_info[segment].first_ranked);
  return bin < all ? bin : bin - all;
}

__device__ inline uint32_t BinOf(const Plan& plan, const Run& run) {
  // This is the fraction that PositionOf discards: how far the hash is through its segment's range.
  const uint32_t fraction =
      static_cast<uint32_t>(run.hash >> 32) * plan.router().layouts[run.table_index].segments;
  return BinAt(plan, run.segment, Scale(fraction, plan.segment_info[run.segment].ranked));
}

// Pushes the run with this index on a bin's list. Returns the value for the run's `next`.
__device__ inline uint32_t JoinBin(const Plan& plan, uint32_t bin, uint32_t number) {
  return atomicExch(&plan.bins[bin], number + 1);
}

// Calls visit(run) for each of a segment's runs in a bin, once all have joined.
template <class Visit>
__device__ void ForEachInBin(const Plan& plan, uint32_t bin, int32_t segment, Visit visit) {
  for (uint32_t next = plan.bins[bin]; next != 0; next = plan.runs[next - 1].next) {
    if (plan.runs[next - 1].segment == segment) visit(plan.runs[next - 1]);
  }
}

__device__ inline uint32_t RankInBin(const Plan& plan, uint32_t bin, const Run& run) {
  uint32_t rank = 0;
  ForEachInBin(plan, bin, run.segment,
               [&, hash = run.hash](const Run& other) { rank += other.hash < hash ? 1 : 0; });
  return rank;
}

}  // namespace jzch::cuda
