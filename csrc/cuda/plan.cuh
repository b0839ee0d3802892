// The batches of some stacks, sorted together so that each distinct id is one run of entries in
// batch order. It lives in scratch memory, and its size follows the batches.
//
// An entry's key is its id's row. An id that needs more than an update of a held row is a
// *candidate*, and takes the number of one of its entries, after the rows. Which entry, and the
// order of the listed runs, are left to chance, and no result depends on them.
#pragma once

#include <vector>

#include "common/bookkeeping.h"
#include "cuda/sums.cuh"

namespace jzch::cuda {

// As many as fit in a kernel's parameters. A write with more takes several passes.
constexpr int kWriteStacks = 8;

// The chunks of a long run in a stack that is updated in tiles. See tiles.cu.
constexpr int kTileBits = 6;

// A run of more chunks is hot: a whole block sums them.
constexpr int32_t kHotChunks = 16;

// A stack's places are padded to a multiple of four, so that a lane can load as many at once.
JZCH_HD int64_t PaddedPlaces(int64_t size) { return (size / 4 + 1) * 4; }

// What the batch has for one segment.
struct SegmentInfo {
  Tally tally;
  uint32_t ranked;  // Its candidates that take or give up a row. See ranks.cuh.
  uint32_t unfetched;
  uint32_t busy;          // Whether its bookkeeping needs a whole block.
  uint32_t first_ranked;  // The ranked candidates of the segments that come before it.
  uint64_t hash_key;      // That of its table, in a bfloat16 table.
};

// A run that no tile updates.
struct alignas(16) Run {
  Span span;                  // Its places in sorted order.
  int32_t row;                // Or kNone if it asks for one, or kWaiting.
  uint32_t table_index : 30;  // Of a candidate.
  uint32_t admitted : 1;      // Its row starts from its initial vector.
  uint32_t fresh : 1;         // Its state counts as zero.
  uint64_t hash;              // Of a candidate, and in a bfloat16 table.
  int32_t segment;
  uint32_t next;  // In the list of its bin: one more than the next run's number, or 0.
};

// What a tile does after it has added the term of a place: one of these, or the update of a row.
enum TileAction : int32_t {
  kContinue = -1,     // The next place is of the same run.
  kDropSum = -2,      // The run is listed.
  kStorePartial = -3  // It is listed too, and this is the end of one of its chunks.
};

struct Totals {
  uint32_t runs, hot_runs, busy_segments, ranked;  // How many the plan has.
  // Of a write:
  uint32_t listed;     // The ranked candidates of the segments that are in `busy` so far.
  uint32_t fault;      // The highest of any segment.
  uint32_t unfetched;  // Whether this call, or an earlier round, named an id that was not fetched.
};

// One stack's part of the plan. A merge has no table, and its `call` has only a batch and values.
struct Plan {
  WriteCall call;
  Router merge_router;
  int32_t segments;
  int32_t width;       // Of the values.
  uint32_t rows;       // Of the table.
  uint32_t first_key;  // Those of the stacks before it are lower.
  int32_t lanes;       // In a group that owns a row.
  int32_t tile;        // The places in a tile; 0 unless it is updated in tiles.
  Totals* totals;
  SegmentInfo* segment_info;  // For each segment,
  int32_t* busy;              // and a list of some.
  // For each place in sorted order:
  uint32_t* keys;
  int32_t* entries;     // Null if nothing needs them. The sort then moves `sources` itself.
  int32_t* sources;     // The number of its value.
  float* scales;        // Null if all are 1.
  int32_t* actions;     // With tiles: a row or a TileAction,
  uint64_t* hashes;     // and in a bfloat16 table the hash of the row's id.
  int32_t* cuts;        // Where each tile's work starts, and the last one's ends.
  Run* runs;            // The hot ones are listed from the end.
  int32_t* candidates;  // By the entry that stands for each: its row, as in a Run.
  uint32_t* cells;      // A hash set of the candidates, and later a list of the ranked ones.
  uint32_t* bins;       // See ranks.cuh.
  float* partials;      // See sums.cuh.

  JZCH_HD int32_t size() const { return call.batch.size; }
  JZCH_HD int32_t tiles() const {
    return tile == 0 ? 0 : static_cast<int32_t>((static_cast<uint32_t>(size()) + tile - 1) / tile);
  }
  JZCH_HD int chunk_bits() const { return tile == 0 ? kChunkBits : kTileBits; }
  JZCH_HD bool has_table() const { return call.table.heads != nullptr; }

  // The key of the missing entries, which come last.
  JZCH_HD uint32_t missing() const { return first_key + rows + size(); }

  // A table's router is read on the device, since its base is in the heads.
  __device__ Router router() const { return has_table() ? RouterOf(call.table) : merge_router; }

  // The phases to run, which are none after a fault.
  __device__ bool Runs(Phase phase) const {
    return totals->fault == kNoFault && (call.control->phases & phase) != 0;
  }

  // The entry that stands for a key's candidate, or kNone if the key is a row.
  __device__ int32_t Representative(uint32_t key) const {
    return key - first_key < rows ? kNone : static_cast<int32_t>(key - first_key - rows);
  }

  __device__ int32_t RowOf(uint32_t key) const {
    return Representative(key) < 0 ? static_cast<int32_t>(key - first_key)
                                   : candidates[Representative(key)];
  }

  // The place furthest from this one in its run, going forward if `direction` is 1 and back if it
  // is -1. Most runs are short, so the search starts nearby.
  __device__ int32_t EdgeOfRun(int32_t place, int direction) const {
    const uint32_t key = keys[place];
    const uint32_t room = direction > 0 ? size() - 1 - place : place;
    const auto is_inside = [&](uint32_t distance) {
      return distance <= room && keys[place + direction * static_cast<int32_t>(distance)] == key;
    };
    uint32_t inside = 0, step = 1;
    for (; step < 1U << 30 && is_inside(inside + step); step *= 8) inside += step;
    for (step = step < 1U << 30 ? step / 2 : step; step > 0; step /= 2) {
      if (is_inside(inside + step)) inside += step;
    }
    return place + direction * static_cast<int32_t>(inside);
  }

  // Whether rows that were touched may still be pinned, since an eviction came in between.
  __device__ bool LeavesPins() const {
    return Evicts(call) && totals->busy_segments > 0 && Runs(kEvict);
  }

  __device__ void Unpin(int32_t row) const { atomicAnd(&call.table.slots[row].score, ~kPinned); }
};

struct Plans {
  Plan of[kWriteStacks];
  int count;
};

using StackGrid = Grid<kWriteStacks>;

// A grid with threads_for(plan) threads for each stack.
template <class ThreadsFor>
StackGrid GridOver(const Plans& plans, ThreadsFor threads_for) {
  return {plans.count, [&](int i) -> int64_t { return threads_for(plans.of[i]); }};
}

// Whether a stack's update goes in tiles, for which one load of each lane must cover a row.
inline bool HasTiles(const WriteCall& call) {
  return AppliesRule(call) && call.table.width % 4 == 0 && call.table.width <= 4 * kWarp;
}

// Plans the writes from `first`, or as many of them as one pass can take. This classifies and
// tallies the ids, and pins the rows that an eviction must spare. It takes its memory from the
// front of `scratch`. If it Runs(kApply), it also touches the rows that are held.
Plans PlanWrites(cudaStream_t stream, const std::vector<WriteCall>& calls, size_t first,
                 Bytes& scratch);

// Every id is a candidate that is to be ranked. `cub` is set to memory that CUB may use.
Plans PlanMerge(cudaStream_t stream, const MergeCall& call, Bytes scratch, Bytes& cub);

}  // namespace jzch::cuda
