// The arrays of a table, as the kernels see them. This is the checkpoint format:
// docs/checkpoints.md describes it, and jzch/_base/_format.py mirrors it.
//
// A table is made of equal *segments*, and an id's hash picks one. Each segment has its own rows,
// index, stack of free rows, and *head*, which holds its counters. So segments can be written
// concurrently and split over devices. A row has a vector in `weights`, and a *slot* with its id
// and its eviction scores. Several tables of one width can share the arrays as a *stack*, in which
// each owns some of the segments.
//
// An empty segment is all zeros, apart from the head's format, position and lineage.
#pragma once

#include "common/portable.h"

namespace jzch {

constexpr uint32_t kFormat = 1;
constexpr int32_t kNone = -1;  // No row, no segment, or a missing id.

constexpr int32_t kMaxWidth = 1 << 16;
constexpr int32_t kMaxStateWidth = 4 * kMaxWidth;
constexpr int32_t kMaxCount = INT32_MAX - 1;  // The most rows on a device, and entries in a batch.

// Bits of Slot::score.
constexpr uint32_t kHeld = 1U << 31;   // The row belongs to the slot's id.
constexpr uint32_t kFresh = 1U << 30;  // Its optimizer state counts as zero, whatever is stored.
// The current write has its id, so it must not be evicted. This is never set between writes.
constexpr uint32_t kPinned = 1U << 29;
// These bits count the updates that touched the row, in units of 1 / kOneTouch. All ones means that
// the count has saturated.
constexpr uint32_t kTouchMask = kPinned - 1;
constexpr uint32_t kOneTouch = 64;
// A count that does not decay needs no fraction, so two values of the fraction serve as markers.
// kUnknownCount says that the row was imported without its count. An odd value from kLargeCount up
// says that the count has passed 2^23: kLargeCount + 2n stands for 2^23 + n * kLargeStep.
constexpr uint32_t kUnknownCount = 2;
constexpr uint32_t kLargeCount = (1U << 28) + 1;
constexpr uint32_t kLargeStep = 16;

// If a head does not record whether its clock counted ticks, a caller's time is taken to continue
// that clock when it is ahead by at most clock / kSameClock. See clock.h.
constexpr uint32_t kSameClock = 16;

// The id and scores of a row, or all zeros while the row is free. A score of kFresh alone marks a
// reserved row; see cache.h.
struct alignas(16) Slot {
  uint32_t low, high;  // The id.
  uint32_t stamp;      // The time of its last touch.
  uint32_t score;
};

// One cache line of the index. See index.h.
constexpr int kBucketSize = 12;
struct alignas(16) Bucket {
  uint32_t tags[kBucketSize / 4];  // One byte for each entry, lowest first; 0 is empty.
  uint32_t passed;                 // Held ids whose probe went past this bucket.
  uint32_t rows[kBucketSize];      // Rows within the segment.
};

// One cache line of counts of ids that have no row. See admission.h.
struct alignas(16) SketchLine {
  uint32_t words[16];
};

// Why a call was refused.
enum Fault : uint32_t {
  kNoFault = 0,
  kCorrupt = 1,     // A head has another format or contradicts itself, or kMagic is gone.
  kWrongState = 2,  // The optimizer state comes from another table, or from another step.
  kWrongRule = 3,   // The optimizer state comes from another optimizer.
  kLostCount = 4,   // The step count is behind the per-row state.
  kBadDecay = 5,    // AdagradW needs 0 <= learning_rate * weight_decay < 1.
  kBadRate = 6,     // The learning rate is negative or not finite.
  kNotFetched = 7,  // A cache has no row for an id.
  kOnlyCache = 8,   // A write that needs every row was given a cache.
  kIncomplete = 9,  // A read that needs every row was given a cache.
  kBadTime = 10,    // A traced time or duration is negative, or does not fit 32 bits.
  kBadVector = 11,  // An inserted vector is not finite.
  kNoCounts = 12,   // Pruning by count found a row with kUnknownCount.
  kMisplaced = 13,  // A table lies on other shards than those that its ids were sent to.
};

// A bit of Head::fault: the current write has an id that was not fetched. See Phase::kAudit.
constexpr uint32_t kUnfetchedId = 1U << 31;

// The counters of one segment.
struct Head {
  uint32_t format;
  // This segment's position among those of all devices. It tells a shard where it starts.
  uint32_t position;
  uint32_t used;    // Rows from here up have never been given out.
  uint32_t vacant;  // The height of the free stack.
  uint32_t hand;    // The clock hand: the row at which the next search for victims starts.
  uint32_t clock;
  uint32_t version;  // Optimizer updates so far.
  uint32_t lineage;  // A digest of the seed and of those updates.
  // The first Fault that a backend could not raise. All the heads on a device get it.
  uint32_t fault;
  uint32_t wanted;     // During a write: the number of rows that new ids ask for.
  uint32_t pinned;     // During a write: the number of held rows that the batch names.
  uint32_t sightings;  // Ids counted in the sketch since it last decayed.
  uint64_t hits, misses, inserted, evicted, dropped, removed, waiting;
  uint32_t quota;  // During a write: the number of new ids that get a row.
  uint32_t turn;   // During a write: the next new id's place in the draw. See RecordQuota.
  uint32_t tier;   // A cache's key in its store; 0 in any other table.
  // The first time that was counted in ticks, or 0 if that is not known. See clock.h.
  uint32_t ticks_from;
  uint32_t optimizers;  // The number of optimizers that have taken their first step on this cache.
  uint32_t digest;      // A digest of all that a cache's shard has exchanged with the store.
};

enum InitKind : uint32_t { kInitZeros = 0, kInitNormal = 1, kInitUniform = 2, kInitLearned = 3 };

// Describes one table of a stack. Its k-th segment is stored at this position:
//   first + (k / run) * stride + k % run
struct TableLayout {
  uint32_t segments, first, run, stride;
  uint32_t seed_low, seed_high;
  uint32_t init;
  float init_offset, init_scale;
  uint32_t name;   // A hash of the table's name; 0 for a table outside a collection.
  uint32_t magic;  // kMagic, or 0 in a table that was made without one.
  // Head::version minus this, with wrapping, is the number of updates that the rows' counts cover.
  // The top bit of that difference is set once a policy has decayed counts or left some out. The
  // next bit is then set too if only the waits for admission were left out.
  uint32_t since;
};

JZCH_HD bool HasSegment(const TableLayout& layout, uint32_t position) {
  const uint32_t offset = position - layout.first;
  const uint32_t stride = Max(layout.stride, 1U);
  const uint64_t k = uint64_t{offset / stride} * layout.run + offset % stride;
  return offset % stride < layout.run && k < layout.segments;
}

// The magic number. A float32 cannot represent it exactly. So a cast or an average of a table's
// arrays, which ruins its ids, also changes this word and is detected.
constexpr uint32_t kMagic = 0xC5EA1ED5;

// Kept with the optimizer state of each segment, so that a write can tell whether that state
// belongs to this table at this step.
struct Link {
  uint32_t version, lineage;  // The head's values when the state was made or last written.
  uint32_t rule;
  uint32_t step;  // The step of the last update; 0 before the first.
};

static_assert(sizeof(Slot) == 16 && sizeof(Bucket) == 64 && sizeof(Head) == 128 &&
              sizeof(TableLayout) == 48 && sizeof(Link) == 16);

// The segments of a stack that are on this device. A row number is segment * rows + the row within
// the segment.
struct Table {
  void* weights;
  Slot* slots;
  Bucket* index;
  uint32_t* free;
  Head* heads;
  const TableLayout* layouts;
  int32_t table_count;
  int32_t segments;
  int32_t rows;     // In each segment.
  int32_t buckets;  // In each segment; a prime.
  int32_t width;
  bool bf16;  // The weights are bfloat16, not float32.
  SketchLine* sketch = nullptr;
  int32_t sketch_lines = 0;  // In each segment.
  // The weights are in host memory, so a GPU's lookup first copies the rows that it reads.
  bool on_host = false;
};

JZCH_HD int64_t RowBytes(const Table& table) { return int64_t{table.width} * (table.bf16 ? 2 : 4); }

// Whether the stack's tables have a *learned vector*, which their ids without a row read. Each
// segment keeps a copy of its table's in its last row, which is never given to an id.
JZCH_HD bool Learns(const Table& table) { return table.layouts[0].init == kInitLearned; }

// The rows of a segment that ids can have.
JZCH_HD uint32_t RowsForIds(const Table& table) { return table.rows - (Learns(table) ? 1 : 0); }

JZCH_HD bool HasMagic(const Table& table) {
  const uint32_t magic = table.layouts[0].magic;
  return magic == kMagic || magic == 0;
}

JZCH_HD Fault AsFault(uint32_t word) {
  return word <= kMisplaced ? static_cast<Fault>(word) : kCorrupt;
}

JZCH_HD Fault FaultOf(const Head& head) { return AsFault(head.fault & ~kUnfetchedId); }

// Returns the fault that makes every read of the table give NaN, or kNoFault.
JZCH_HD Fault FaultOf(const Table& table) {
  const Head& head = table.heads[0];
  return HasMagic(table) && head.format == kFormat ? FaultOf(head) : kCorrupt;
}

}  // namespace jzch
