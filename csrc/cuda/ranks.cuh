// Ranks a segment's candidates by hash, with no sort: CUB would want their number on the host. A
// segment cuts its range of hashes into as many bins as it has candidates to rank, so a bin has
// about one. A candidate's rank is the size of the earlier bins, and its place in its own.
//
// A merge gives the segments their bins in order. In a write each starts at a random one, so that
// none waits for the others' counts, and a bin may then list other segments' candidates too.
#pragma once

#include "cuda/plan.cuh"

namespace jzch::cuda {

// Rows are given out, and given back, in order of hash.
__device__ inline bool IsRanked(const Plan& plan, int32_t row) {
  return plan.call.is(Operation::kErase) ? row >= 0 : row == kNone;
}

// A segment's n-th bin, among all.
__device__ inline uint32_t BinAt(const Plan& plan, int32_t segment, uint32_t n) {
  const uint32_t all = plan.totals->ranked;
  const uint32_t bin =
      n + (plan.has_table() ? Scale(Mix32(segment), all) : plan.segment_info[segment].first_ranked);
  return bin < all ? bin : bin - all;
}

__device__ inline uint32_t BinOf(const Plan& plan, const Run& run) {
  // What PositionOf cuts off: how far the hash is through its segment's range.
  const uint32_t fraction =
      static_cast<uint32_t>(run.hash >> 32) * plan.router().layouts[run.table_index].segments;
  return BinAt(plan, run.segment, Scale(fraction, plan.segment_info[run.segment].ranked));
}

// Returns the `next` of the run of this number.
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
