// A batch sorted so that each distinct id is one run of entries in batch order. It lives in scratch
// memory, and its size follows the batch.
//
// An entry's key is its id's row. An id without one takes the number of one of its entries, after
// the rows. Which entry, and the order of `runs`, are left to chance, and no result depends on
// them.
#pragma once

#include "common/ledger.h"
#include "cuda/sums.cuh"

namespace jzch::cuda {

// What the batch has for one segment.
struct Share {
  Tally tally;
  uint32_t unfetched;
  uint32_t pins;             // Whether its held rows are to be pinned.
  uint32_t first_bin, bins;  // See ranks.cuh.
};

struct alignas(8) Term {
  int32_t bag;
  float scale;
};

enum RunFlags : uint32_t { kAdmitted = 1, kZeroState = 2 };

struct alignas(16) Run {
  Span span;    // Its places in sorted order.
  int32_t row;  // Or kNone if it asks for one, or kWaiting.
  uint32_t flags;
};

// A run in the list of a bin. In a bfloat16 table, every run with a row has its hash here.
struct alignas(16) Rival {
  uint64_t hash;
  uint32_t bin;
  uint32_t next;  // One more than the next run's number; 0 at the end.
};

struct Totals {
  uint32_t runs, bins;  // How many the plan has.
  // Of a write:
  uint32_t fault;      // The highest of any segment.
  uint32_t phases;     // Zero after a fault.
  uint32_t unfetched;  // Whether this call, or an earlier round, named an id that was not fetched.
  uint32_t dropped;    // Ids that this call dropped,
  unsigned long long dropped_before;  // and all earlier ones.
};

struct Plan {
  int32_t size;
  int32_t segments;
  uint32_t rows;  // Of the table; none in a merge.
  Totals* totals;
  Share* shares;  // For each segment.
  // For each place in sorted order:
  const uint32_t* keys;
  const int32_t* entries;
  Term* terms;
  // For each run:
  Run* runs;
  Rival* rivals;
  // For each bin:
  uint32_t* bin_sizes;
  uint32_t* bin_lists;
  float* partials;  // See sums.cuh.
  Bytes cub;

  // The key of the missing entries, which come last.
  JZCH_HD uint32_t missing() const { return rows + size; }

  // Most runs are short, so the search starts nearby.
  __device__ int32_t EndOfRun(int32_t place) const {
    const uint32_t key = keys[place];
    int64_t inside = place;
    int64_t step = 1;
    for (; inside + step < size && keys[inside + step] == key; step *= 2) inside += step;
    const int64_t open = Min<int64_t>(step, size - inside) - 1;
    return static_cast<int32_t>(inside + 1 + LowerBound(keys + inside + 1, open, key + 1));
  }
};

// Sorts the batch into runs, and tallies them. For a write, it routes by the table and finds each
// run's row; otherwise it routes by `router`, and every run counts as unseen.
Plan MakePlan(cudaStream_t stream, const WriteCall* write, const Router& router, const Batch& batch,
              int32_t width, Bytes scratch);

}  // namespace jzch::cuda
