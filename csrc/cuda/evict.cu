// Chooses and frees victims. A block owns a segment: a radix select finds the priority of the last
// victim, and one more pass over the window frees the victims in order.
#include "common/eviction.h"
#include "cuda/admit.cuh"

namespace jzch::cuda {
namespace {

constexpr int kDigits = 256;
static_assert(kDigits == kBlock, "a thread owns one digit's count");

struct Prefix {
  uint32_t before, total;
};

// The sum of `value` over the block's earlier threads, and over all of them.
__device__ Prefix ScanBlock(uint32_t value) {
  __shared__ uint32_t warp_totals[kBlock / kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned warp = threadIdx.x / kWarp;
  uint32_t sum = value;
  for (unsigned step = 1; step < kWarp; step *= 2) {
    const uint32_t earlier = __shfl_up_sync(~0U, sum, step);
    if (lane >= step) sum += earlier;
  }
  if (lane == kWarp - 1) warp_totals[warp] = sum;
  __syncthreads();
  Prefix prefix{sum - value, 0};
  for (unsigned other = 0; other < kBlock / kWarp; ++other) {
    if (other < warp) prefix.before += warp_totals[other];
    prefix.total += warp_totals[other];
  }
  __syncthreads();
  return prefix;
}

__device__ uint32_t CountCandidates(const Window& window) {
  uint32_t own = 0;
  for (uint32_t i = threadIdx.x; i < window.size(); i += kBlock) {
    own += window.Priority(i) != kImmune ? 1 : 0;
  }
  return ScanBlock(own).total;
}

// The victims are the rows of lower priority than this, and the first `ties` rows of equal
// priority.
struct Cut {
  uint64_t priority;
  uint32_t ties;
};

__device__ Cut FindCut(const Window& window) {
  __shared__ uint32_t counts[kDigits];
  __shared__ Cut next;
  Cut cut{0, window.wanted()};
  uint64_t known = 0;  // The bits of cut.priority that are settled.
  for (int shift = 56; shift >= 0; shift -= 8) {
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < window.size(); i += kBlock) {
      const uint64_t priority = window.Priority(i);
      if (priority != kImmune && (priority & known) == cut.priority) {
        atomicAdd(&counts[priority >> shift & 0xff], 1U);
      }
    }
    __syncthreads();
    const uint32_t own = counts[threadIdx.x];
    const Prefix prefix = ScanBlock(own);
    // If the candidates are no more than are wanted, they all go.
    if (prefix.total <= cut.ties) return {Min(cut.priority | ~known, kImmune - 1), ~0U};
    if (prefix.before < cut.ties && cut.ties <= prefix.before + own) {
      next = {cut.priority | uint64_t{threadIdx.x} << shift, cut.ties - prefix.before};
    }
    __syncthreads();
    cut = next;
    known |= uint64_t{0xff} << shift;
  }
  return cut;
}

// Returns how many rows it freed.
__device__ uint32_t FreeVictims(const WriteCall& call, int32_t segment, const Window& window) {
  const Cut cut = FindCut(window);
  const Member& member = MemberOf(call.table, segment);
  uint32_t lower = 0;  // So far: rows below the cut, and rows on it.
  uint32_t equal = 0;
  for (uint32_t tile = 0; tile < window.size(); tile += kBlock) {
    const uint32_t i = tile + threadIdx.x;
    const uint64_t priority = i < window.size() ? window.Priority(i) : kImmune;
    const Prefix prefix = ScanBlock(priority < cut.priority    ? 1
                                    : priority == cut.priority ? 1 << 16
                                                               : 0);
    const uint32_t lower_before = lower + (prefix.before & 0xffff);
    const uint32_t equal_before = equal + (prefix.before >> 16);
    if (priority < cut.priority || (priority == cut.priority && equal_before < cut.ties)) {
      const uint32_t rank = lower_before + Min(equal_before, cut.ties);
      Release<AtomicWords>(call.table, segment, member, window.row(i), rank);
    }
    lower += prefix.total & 0xffff;
    equal += prefix.total >> 16;
  }
  return lower + Min(equal, cut.ties);
}

JZCH_KERNEL EvictKernel(WriteCall call, Plan plan) {
  for (int32_t segment = blockIdx.x; segment < call.table.segments; segment += gridDim.x) {
    Head& head = call.table.heads[segment];
    if (threadIdx.x == 0 && Runs(plan, kMark)) RecordMark(head, TallyOf(plan, segment));
    __syncthreads();  // The window depends on the marks.
    Window window(call, segment);
    if (!Runs(plan, kEvict)) continue;
    if (window.wanted() > 0) {
      while (window.CanWiden() && CountCandidates(window) < window.wanted()) window.Widen();
      const uint32_t victims = FreeVictims(call, segment, window);
      __syncthreads();  // Release reads the height of the free stack.
      if (threadIdx.x == 0) RecordEvictions(head, window, victims);
    }
    if (threadIdx.x == 0) RecordQuota(call.table, head);
  }
}

}  // namespace

void Evict(cudaStream_t stream, const WriteCall& call, const Plan& plan) {
  Launch("evict", EvictKernel, stream, int64_t{call.table.segments} * kBlock, call, plan);
}

}  // namespace jzch::cuda
