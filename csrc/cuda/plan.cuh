// A batch sorted by (segment, hash), so that each distinct id is one run of entries in batch order.
// It lives in scratch memory, and its size follows the batch.
#pragma once

#include "common/calls.h"
#include "cuda/launch.cuh"

namespace jzch::cuda {

// How many runs, and how many of them are of ids that ask for a row. One word, so one scan counts
// both.
struct Counts {
  uint64_t word;

  __device__ uint32_t runs() const { return static_cast<uint32_t>(word); }
  __device__ uint32_t unseen() const { return static_cast<uint32_t>(word >> 32); }
  __device__ Counts operator-(Counts other) const { return {word - other.word}; }
};

// The counts on either side of a segment's entries. Both are zero if it has none.
struct Bounds {
  Counts before, after;
  uint32_t waiting;  // Its runs that admission turned away.
  uint32_t blank;    // Those that take a blank row.
};

struct alignas(8) Term {
  int32_t bag;
  float scale;
};

enum RunFlags : uint32_t { kAdmitted = 1, kZeroState = 2 };

struct alignas(16) Run {
  int32_t start;  // In sorted order. The next run's start is its end.
  int32_t entry;  // Its first, in the batch.
  int32_t row;
  uint32_t flags;
};

struct Totals {
  int32_t runs;
  uint32_t phases;  // Of a write; zero after a fault.
};

struct Plan {
  int32_t size;
  int32_t segment_count;
  Totals* totals;
  Bounds* bounds;  // For each segment.
  // For each place in sorted order:
  const int32_t* entries;
  const uint32_t* segments;  // segment_count for missing entries, which come last.
  Term* terms;
  uint64_t* counts;  // Counts, up to and including this place.
  Run* runs;         // [totals->runs + 1]
  float* partials;   // [2 * tiles, width]; see sums.cuh.

  __device__ bool has(int64_t place) const {
    return segments[place] < static_cast<uint32_t>(segment_count);
  }
  __device__ int32_t run_at(int64_t place) const {
    return static_cast<int32_t>(Counts{counts[place]}.runs()) - 1;
  }
};

// Sorts the batch into runs. For a write, it routes by the table and finds each run's row;
// otherwise it routes by `router`.
Plan MakePlan(cudaStream_t stream, const WriteCall* write, const Router& router, const Batch& batch,
              int32_t width, Bytes scratch);

}  // namespace jzch::cuda
