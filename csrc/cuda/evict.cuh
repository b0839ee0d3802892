// Chooses and frees the victims of common/eviction.h. A block owns a segment, and takes three
// steps. It reads the window's priorities into shared memory, finds the priority of the last victim
// by a radix select, and then lists the victims in the window's order.
#pragma once

#include "common/eviction.h"
#include "cuda/atomics.cuh"
#include "cuda/block.cuh"

namespace jzch::cuda {

constexpr int kDigits = 256;
static_assert(kDigits == kBlock, "a thread owns one digit's count");

// The number of priorities that are kept in shared memory, of which a block may declare 48 KiB. The
// rest of a longer window is read from the table again in each pass.
#ifndef JZCH_KEPT_TILES
#define JZCH_KEPT_TILES 22
#endif
constexpr uint32_t kKept = JZCH_KEPT_TILES * kBlock;

// The window's priorities. The i-th is only ever handled by thread i % kBlock.
class Priorities {
 public:
  // Reads the window, and widens it until it has enough candidates.
  __device__ Priorities(Window& window, uint64_t* kept) : window_(window), kept_(kept) {
    uint32_t candidates = 0;
    for (uint32_t i = threadIdx.x;; window.Widen()) {
      while (i < window.size()) {
        constexpr int kInFlight = 4;
        Slot slots[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          slots[k] = window.slot(Min<uint32_t>(i + k * kBlock, window.size() - 1));
        }
#pragma unroll
        for (int k = 0; k < kInFlight && i < window.size(); ++k, i += kBlock) {
          const uint64_t priority = window.PriorityOf(slots[k]);
          if (i < kKept) kept[i] = priority;
          if (priority == kNotEvictable) continue;
          ++candidates;
          ones_ |= priority;
          zeros_ |= ~priority;
        }
      }
      if (!window.CanWiden() || ScanBlock(candidates).total >= window.wanted()) break;
    }
    const auto either = [](uint64_t a, uint64_t b) { return a | b; };
    ones_ = ReduceBlock(ones_, either);
    zeros_ = ReduceBlock(zeros_, either);
  }

  __device__ uint32_t size() const { return window_.size(); }
  __device__ uint64_t operator[](uint32_t i) const {
    return i < kKept ? kept_[i] : window_.Priority(i);
  }

  // The bits that some candidate has, and those in which the candidates differ.
  __device__ uint64_t ones() const { return ones_; }
  __device__ uint64_t varying() const { return ones_ & zeros_; }

 private:
  const Window& window_;
  const uint64_t* kept_;
  uint64_t ones_ = 0, zeros_ = 0;
};

// The victims are the rows of lower priority than this, and the first `ties` rows of equal
// priority.
struct Cut {
  uint64_t priority;
  uint32_t ties;
};

__device__ inline Cut FindCut(const Priorities& priorities, uint32_t wanted) {
  __shared__ uint32_t counts[kDigits];
  __shared__ Cut next;
  Cut cut{0, wanted};
  uint64_t known = 0;  // The bits of cut.priority that have been decided.
  for (int shift = 56; shift >= 0; known |= uint64_t{0xff} << shift, shift -= 8) {
    if ((priorities.varying() >> shift & 0xff) == 0) {
      cut.priority |= priorities.ones() & uint64_t{0xff} << shift;
      continue;
    }
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < priorities.size(); i += kBlock) {
      const uint64_t priority = priorities[i];
      if (priority != kNotEvictable && (priority & known) == cut.priority) {
        atomicAdd(&counts[priority >> shift & 0xff], 1U);
      }
    }
    __syncthreads();
    const uint32_t own = counts[threadIdx.x];
    const Prefix prefix = ScanBlock(own);
    // If there are no more candidates left than are wanted, all of them are victims.
    if (prefix.total <= cut.ties) return {Min(cut.priority | ~known, kNotEvictable - 1), ~0U};
    if (prefix.before < cut.ties && cut.ties <= prefix.before + own) {
      next = {cut.priority | uint64_t{threadIdx.x} << shift, cut.ties - prefix.before};
    }
    __syncthreads();
    cut = next;
  }
  return cut;
}

// Pushes the victims on the free stack, and returns their number.
__device__ inline uint32_t ListVictims(const Table& table, int32_t segment, Window& window) {
  __shared__ uint64_t kept[kKept];
  const Priorities priorities(window, kept);
  const Cut cut = FindCut(priorities, window.wanted());
  uint32_t lower = 0;  // These count the rows so far that are below the cut, and equal to it.
  uint32_t equal = 0;
  for (uint32_t tile = 0; tile < window.size(); tile += kBlock) {
    const uint32_t i = tile + threadIdx.x;
    const uint64_t priority = i < window.size() ? priorities[i] : kNotEvictable;
    const Prefix prefix = ScanBlock(priority < cut.priority    ? 1
                                    : priority == cut.priority ? 1 << 16
                                                               : 0);
    const uint32_t lower_before = lower + (prefix.before & 0xffff);
    const uint32_t equal_before = equal + (prefix.before >> 16);
    if (priority < cut.priority || (priority == cut.priority && equal_before < cut.ties)) {
      const uint32_t rank = lower_before + Min(equal_before, cut.ties);
      FreeStackEntry(table, segment, rank) = window.row(i) - segment * table.rows;
    }
    lower += prefix.total & 0xffff;
    equal += prefix.total >> 16;
  }
  return lower + Min(equal, cut.ties);
}

// Frees the victims' rows, and returns their number. All the threads of a block must call it.
__device__ inline uint32_t Evict(const Table& table, int32_t segment, Window& window) {
  const uint32_t victims = ListVictims(table, segment, window);
  // The list is complete after this barrier, so the threads free the victims in parallel and their
  // waits for memory overlap.
  __syncthreads();
  const TableLayout& layout = TableOf(table, segment);
  for (uint32_t rank = threadIdx.x; rank < victims; rank += kBlock) {
    const auto row =
        static_cast<int32_t>(segment * table.rows + FreeStackEntry(table, segment, rank));
    Release<AtomicWords>(table, segment, layout, row, rank);
  }
  return victims;
}

}  // namespace jzch::cuda
