// The arrays of a table, as the kernels see them. This is the checkpoint format:
// docs/checkpoints.md describes it, and jzch/_base/_format.py mirrors it.
//
// A table is equal segments. Each has its own rows, index, free stack and head, so segments can be
// written concurrently and split over devices. Arrays of zeros are an empty segment, apart from the
// head's format, position and lineage.
#pragma once

#include "common/portable.h"

namespace jzch {

constexpr uint32_t kFormat = 1;
constexpr int32_t kNone = -1;  // No row, no segment, or a missing id.

constexpr int32_t kMaxWidth = 1 << 16;
constexpr int32_t kMaxStateWidth = 4 * kMaxWidth;
constexpr int32_t kMaxCount = INT32_MAX - 1;  // Of a device's rows, and of a batch's entries.

// Bits of Slot::score.
constexpr uint32_t kHeld = 1U << 31;    // The row belongs to the slot's id.
constexpr uint32_t kFresh = 1U << 30;   // Its optimizer state counts as zero, whatever is stored.
constexpr uint32_t kPinned = 1U << 29;  // The write under way names it. Never set between writes.
constexpr uint32_t kTouchMask = kPinned - 1;  // Updates that touched it. All ones: too many.
constexpr uint32_t kOneTouch = 64;
// A count that does not decay needs no fraction, so two fractions are marks. The first says that
// the row was imported without its count. The second, in the upper half of the range, says that the
// count has passed 2^23: kLargeCount + 2n stands for 2^23 + n * kLargeStep.
constexpr uint32_t kUnknownCount = 2;
constexpr uint32_t kLargeCount = (1U << 28) + 1;
constexpr uint32_t kLargeStep = 16;

// A time goes on from a clock of unknown kind if it is ahead by at most this part of it.
constexpr uint32_t kSameClock = 16;

// Who owns a row. All zeros while nobody does. A score of kFresh alone is a reserved row; see
// cache.h.
struct alignas(16) Slot {
  uint32_t low, high;  // The id.
  uint32_t stamp;      // The time of its last touch.
  uint32_t score;
};

// One cache line of the index. See index.h.
constexpr int kBucketSize = 12;
struct alignas(16) Bucket {
  uint32_t tags[kBucketSize / 4];  // One byte an entry, lowest first; 0 is empty.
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
  kCorrupt = 1,  // A head is not of this format or contradicts itself, or the magic number changed.
  kWrongState = 2,  // The optimizer state comes from another table, or from another step.
  kWrongRule = 3,   // The optimizer state comes from another optimizer.
  kLostCount = 4,   // The step count is behind the per-row state.
  kBadDecay = 5,    // AdagradW needs 0 <= learning_rate * weight_decay < 1.
  kBadRate = 6,     // The learning rate is negative or not finite.
  kNotFetched = 7,  // A cache has no row for an id.
  kOnlyCache = 8,   // A write that is meant for every row met a cache.
  kIncomplete = 9,  // So did a read.
  kBadTime = 10,    // A traced time or duration is negative, or does not fit 32 bits.
  kBadVector = 11,  // An inserted vector is not finite.
  kNoCounts = 12,   // Pruning by count met a row with kUnknownCount.
  kMisplaced = 13,  // A table lies on other shards than those that its ids were sent to.
};

// A bit of Head::fault: the write under way named an id that was not fetched. See kAudit.
constexpr uint32_t kUnfetchedId = 1U << 31;

struct Head {
  uint32_t format;
  uint32_t position;  // Of this segment in the whole table, so a shard knows where it starts.
  uint32_t used;      // Rows from here up have never been given out.
  uint32_t vacant;    // The height of the free stack.
  uint32_t hand;      // Where the next search for victims starts.
  uint32_t clock;
  uint32_t version;    // Optimizer updates so far.
  uint32_t lineage;    // A digest of the seed and of those updates.
  uint32_t fault;      // The first that a backend could not raise. All of a device's heads get it.
  uint32_t wanted;     // Within one write: the rows that new ids ask for,
  uint32_t pinned;     // and the held rows that it names.
  uint32_t sightings;  // Ids counted in the sketch since it last decayed.
  uint64_t hits, misses, inserted, evicted, dropped, removed, waiting;
  uint32_t quota;       // Within one write: the new ids that get a row,
  uint32_t turn;        // and the place of the next in their lottery.
  uint32_t tier;        // A cache's key in its store; 0 in any other table.
  uint32_t ticks_from;  // The first time that was a tick, or 0 if that is not known. See clock.h.
  uint32_t optimizers;  // How many have taken their first step on this cache.
  uint32_t digest;      // Of all that the shard has exchanged with the store.
};

enum InitKind : uint32_t { kInitZeros = 0, kInitNormal = 1, kInitUniform = 2 };

// One of the tables stacked in a set of arrays. Its k-th segment is stored at position
// first + (k / run) * stride + k % run.
struct TableLayout {
  uint32_t segments, first, run, stride;
  uint32_t seed_low, seed_high;
  uint32_t init;
  float init_offset, init_scale;
  uint32_t name;   // A hash of it; 0 for a plain table.
  uint32_t magic;  // kMagic, or 0 in a table that was made without one.
  uint32_t since;  // Head::version less this, with wrapping, is how many updates it has counted.
                   // The top bit of that is set once a policy has decayed or left out counts.
};

JZCH_HD bool HasSegment(const TableLayout& layout, uint32_t position) {
  const uint32_t offset = position - layout.first;
  const uint32_t stride = Max(layout.stride, 1U);
  const uint64_t k = uint64_t{offset / stride} * layout.run + offset % stride;
  return offset % stride < layout.run && k < layout.segments;
}

// No float32 holds it, so a cast or an average of a table's arrays, which ruins its ids, shows.
constexpr uint32_t kMagic = 0xC5EA1ED5;

// Ties one segment's optimizer state to the segment.
struct Link {
  uint32_t version, lineage;  // The head's, when the state was made or last written.
  uint32_t rule;
  uint32_t step;  // Of the last update; 0 before the first.
};

static_assert(sizeof(Slot) == 16 && sizeof(Bucket) == 64 && sizeof(Head) == 128 &&
              sizeof(TableLayout) == 48 && sizeof(Link) == 16);

// The segments on this device. A "row" is segment * rows + the row within the segment.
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
  bool on_host = false;      // A GPU's lookup must copy the rows that it reads from host memory.
};

JZCH_HD int64_t RowBytes(const Table& table) { return int64_t{table.width} * (table.bf16 ? 2 : 4); }

JZCH_HD bool HasMagic(const Table& table) {
  const uint32_t magic = table.layouts[0].magic;
  return magic == kMagic || magic == 0;
}

JZCH_HD Fault AsFault(uint32_t word) {
  return word <= kMisplaced ? static_cast<Fault>(word) : kCorrupt;
}

JZCH_HD Fault FaultOf(const Head& head) { return AsFault(head.fault & ~kUnfetchedId); }

// Why every read of a table gives NaN, if there is a reason.
JZCH_HD Fault FaultOf(const Table& table) {
  const Head& head = table.heads[0];
  return HasMagic(table) && head.format == kFormat ? FaultOf(head) : kCorrupt;
}

}  // namespace jzch
