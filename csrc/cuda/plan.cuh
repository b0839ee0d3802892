// The *plan* of a write or a merge: the batches of some stacks, sorted together so that each
// distinct id is one *run* of entries in batch order. A *place* is an index in that sorted order.
// The plan lives in scratch memory, and its size is proportional to the batches.
//
// An entry's sort key is normally its id's row. An id that needs more than an update of a held row,
// because it has no row, has a reserved one or is being erased, is a *candidate*. One of its
// entries is chosen as its representative, and the key is the number of rows plus that entry's
// index.
//
// The runs that tiles.cu does not update are *listed* in Plan::runs. Races decide the order of that
// list and the choice of representatives, but no result depends on either.
#pragma once

#include <vector>

#include "common/bookkeeping.h"
#include "cuda/sums.cuh"

namespace jzch::cuda {

// The most stacks whose plans fit in a kernel's parameters. A write with more takes several passes.
constexpr int kWriteStacks = 8;

// In a stack that is updated in tiles, a long run's chunks have 2^kTileBits entries. See tiles.cu.
constexpr int kTileBits = 6;

// A run with more chunks than this is *hot*, and an entire block adds up its chunks' sums.
constexpr int32_t kHotChunks = 16;

// A stack's places are padded to a multiple of four, so that a lane can load as many at once.
JZCH_HD int64_t PaddedPlaces(int64_t size) { return (size / 4 + 1) * 4; }

// What the batch contains for one segment.
struct SegmentInfo {
  Tally tally;
  uint32_t ranked;  // The number of candidates that take or free a row. See ranks.cuh.
  uint32_t unfetched;
  uint32_t busy;  // Whether its bookkeeping needs a whole block.
  // Where this segment's ranked candidates start, in a list of those of all the segments.
  uint32_t first_ranked;
  uint64_t hash_key;  // The hash key of the segment's table. It is set only for bfloat16.
};

// A listed run.
struct alignas(16) Run {
  Span span;                  // Its places in sorted order.
  int32_t row;                // Its row; or kNone if it asks for one; or kWaiting.
  uint32_t table_index : 30;  // Set only for a candidate.
  uint32_t admitted : 1;      // Its row starts from its initial vector.
  uint32_t fresh : 1;         // Its state counts as zero.
  uint64_t hash;              // Set for a candidate, and for every run of a bfloat16 table.
  int32_t segment;
  uint32_t next;  // The next run in its bin's linked list, as an index plus one, or 0.
};

// What a tile does after it has added the gradient at a place. An action that is not negative is a
// row, to update with the sum.
enum TileAction : int32_t {
  kContinue = -1,     // The next place is in the same run, so keep adding.
  kDropSum = -2,      // The run ends here, and is not the tile's to update.
  kStorePartial = -3  // A chunk of a long run ends here, so store its sum in `partials`.
};

struct Totals {
  uint32_t runs, hot_runs, busy_segments, ranked;  // The plan's number of each.
  // The rest are only for a write.
  uint32_t listed;     // The ranked candidates of the segments that are in `busy` so far.
  uint32_t fault;      // The highest Fault of any segment.
  uint32_t unfetched;  // Whether this call, or an earlier round, named an id that was not fetched.
};

// One stack's part of the plan. A merge has no table, and its `call` has only a batch and values.
struct Plan {
  WriteCall call;
  Router merge_router;
  int32_t segments;
  int32_t width;       // The width of the values to sum, or 0.
  uint32_t rows;       // The table's rows on this device.
  uint32_t first_key;  // This stack's lowest sort key. Earlier stacks have lower keys.
  int32_t lanes;       // The lanes in a group that owns a row.
  int32_t tile;        // The places in a tile; 0 unless it is updated in tiles.
  Totals* totals;
  SegmentInfo* segment_info;  // One for each segment.
  int32_t* busy;              // A list of the busy segments.
  // The next six have an element for each place in sorted order.
  uint32_t* keys;
  // The entry's index in the batch. If nothing needs that, it is null, and the sort moves `sources`
  // instead.
  int32_t* entries;
  int32_t* sources;     // The number of the entry's vector among the values.
  float* scales;        // Null if all are 1.
  int32_t* actions;     // With tiles: a row to update, or a TileAction.
  uint64_t* hashes;     // With tiles, in a bfloat16 table: the hash of the row's id.
  int32_t* cuts;        // Where each tile's work starts, and the last one's ends.
  Run* runs;            // The listed runs. The hot ones are stored from the end backwards.
  int32_t* candidates;  // Each candidate's Run::row, indexed by its representative.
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

  // Whether the write runs this phase. After a fault, it runs none.
  __device__ bool Runs(Phase phase) const {
    return totals->fault == kNoFault && (call.control->phases & phase) != 0;
  }

  // Returns the representative entry of a candidate's key, or kNone if the key is a row.
  __device__ int32_t Representative(uint32_t key) const {
    return key - first_key < rows ? kNone : static_cast<int32_t>(key - first_key - rows);
  }

  __device__ int32_t RowOf(uint32_t key) const {
    return Representative(key) < 0 ? static_cast<int32_t>(key - first_key)
                                   : candidates[Representative(key)];
  }

  // Returns the last place of this place's run if `direction` is 1, and its first if it is -1. Most
  // runs are short, so the search gallops out from the place.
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

  // Whether the kernels that write rows must unpin them. A touch normally clears the pin, but here
  // rows are touched before eviction, so they keep their pins if any segment may evict.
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

// Whether a stack is updated in tiles. That needs one load of four columns by each lane of a warp
// to cover a row.
inline bool HasTiles(const WriteCall& call) {
  return AppliesRule(call) && call.table.width % 4 == 0 && call.table.width <= 4 * kWarp;
}

// Plans the writes from `first`, or as many of them as one pass can take. This classifies and
// tallies the ids, and pins the rows that an eviction must spare. It takes its memory from the
// front of `scratch`. If it Runs(kApply), it also touches the rows that are held.
Plans PlanWrites(cudaStream_t stream, const std::vector<WriteCall>& calls, size_t first,
                 Bytes& scratch);

// Plans a merge, in which every id is a ranked candidate. Sets `cub` to memory that CUB may use.
Plans PlanMerge(cudaStream_t stream, const MergeCall& call, Bytes scratch, Bytes& cub);

}  // namespace jzch::cuda
