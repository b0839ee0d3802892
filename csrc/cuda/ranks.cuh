// Ranks some of a plan's runs by (segment, hash), with no sort: CUB would want their number on the
// host. Each segment cuts its range of hashes into as many bins as it has runs to rank, so a bin
// has about one. A run's rank is the size of the earlier bins, and its place in its own.
//
// The steps are giving each share its bins, JoinBin for each run, SumBins, and RankOf, each after
// the last has ended.
#pragma once

#include "cuda/plan.cuh"
#include "cuda/sort.cuh"

namespace jzch::cuda {

// The id of a run, and where it belongs.
struct Identity {
  __device__ Identity(const Router& router, const Batch& batch, const Plan& plan, Run run) {
    const int32_t entry = plan.entries[run.span.start];
    id = batch.id(entry);
    member = batch.members[entry];
    segment = router.Route(batch, entry, hash);
  }

  uint64_t id, hash = 0;
  int32_t member, segment;
};

__device__ inline void JoinBin(const Router& router, const Plan& plan, int64_t run, Identity who) {
  // What PositionOf cuts off: how far the hash is through its segment's range.
  const uint32_t way = static_cast<uint32_t>(who.hash >> 32) * router.members[who.member].segments;
  const Share& share = plan.shares[who.segment];
  const uint32_t bin = share.first_bin + Scale(way, share.bins);
  atomicAdd(&plan.bin_sizes[bin], 1U);
  const uint32_t next = atomicExch(&plan.bin_lists[bin], static_cast<uint32_t>(run) + 1);
  plan.rivals[run] = {who.hash, bin, next};
}

inline void SumBins(cudaStream_t stream, const Plan& plan) {
  if (plan.size > 0) PrefixSum(stream, plan.cub, plan.bin_sizes, plan.size);
}

// Among the ranked runs of all segments. A segment's first has its `first_bin`.
__device__ inline uint32_t RankOf(const Plan& plan, int64_t run) {
  const Rival own = plan.rivals[run];
  uint32_t rank = own.bin == 0 ? 0 : plan.bin_sizes[own.bin - 1];
  for (uint32_t next = plan.bin_lists[own.bin]; next != 0;) {
    const Rival rival = plan.rivals[next - 1];
    rank += rival.hash < own.hash ? 1 : 0;
    next = rival.next;
  }
  return rank;
}

}  // namespace jzch::cuda
