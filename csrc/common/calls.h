// The arguments of each kernel. Pointers are to the memory of the device that runs it.
#pragma once

#include "common/hash.h"

namespace jzch {

// A long sum is made in chunks of at most this many terms, in batch order, and then the chunks are
// added. That bounds the rounding error. A hot id's chunks count its own entries. A bag's count all
// entries from its first present one, so padding moves none.
constexpr int32_t kChunk = 256;

struct Bytes {
  void* data;
  size_t size;
};

// Numbered vectors in one array. Vector i starts at element i * unit, and a wider one takes several
// numbers. So the vectors of tables of any widths can lie side by side in a matrix.
template <class Data>
struct Vectors {
  Data* data;
  int32_t unit;
  bool bf16;  // The elements are bfloat16, not float32.

  template <class T>
  JZCH_HD T* at(int64_t number) const {
    return static_cast<T*>(data) + number * unit;
  }
};

using Values = Vectors<const void>;

// Ids, each an entry of one bag. Contents are never trusted: an entry whose table or bag is out of
// range is missing.
struct Batch {
  const uint32_t* low;
  const uint32_t* high;
  const int32_t* table_ids;
  const int32_t* bag_ids;  // The number of each entry's value; null if all bags have `length`.
  const float* scales;     // Each entry's coefficient; null if all are 1.
  int32_t size;
  int32_t bags;
  int32_t length;
  const int32_t* hints = nullptr;  // For a write: where each id may be. See trusts_hints.

  JZCH_HD uint64_t id(int64_t entry) const { return Join(low[entry], high[entry]); }
  JZCH_HD float scale(int64_t entry) const { return scales != nullptr ? scales[entry] : 1.0F; }

  JZCH_HD int32_t hint(int64_t entry) const { return hints != nullptr ? hints[entry] : kNone; }

  JZCH_HD int32_t bag_id(int64_t entry) const {
    if (bag_ids == nullptr) return static_cast<int32_t>(entry) / length;
    return bag_ids[entry] >= 0 && bag_ids[entry] < bags ? bag_ids[entry] : kNone;
  }
};

// Sends an entry to one of `segments` segments, which start at position `base` of the whole table.
struct Router {
  const TableLayout* layouts;
  int32_t table_count;
  int32_t segments;
  uint32_t base;

  JZCH_HD bool Has(int32_t table_index) const {
    return table_index >= 0 && table_index < table_count;
  }

  // The segment at a position of the whole table, or kNone.
  JZCH_HD int32_t SegmentAt(uint32_t position) const {
    const uint32_t segment = position - base;
    return segment < static_cast<uint32_t>(segments) ? static_cast<int32_t>(segment) : kNone;
  }

  // The entry's segment, or kNone if it is missing. Sets `hash` unless it is.
  JZCH_HD int32_t Route(const Batch& batch, int64_t entry, uint64_t& hash) const {
    const int32_t table_index = batch.table_ids[entry];
    if (!Has(table_index)) return kNone;
    hash = Hash(layouts[table_index], batch.id(entry));
    return SegmentAt(PositionOf(layouts[table_index], hash));
  }
};

JZCH_HD Router RouterOf(const Table& table) {
  return {table.layouts, table.table_count, table.segments, table.heads[0].position};
}

struct LocateCall {
  Table table;
  Batch batch;
  bool for_fetch;  // Reserved rows count as rows, and an id without one gives -2 - its segment.
  int32_t* rows;   // [size]
  uint32_t* token;
};

// Replicas of a table each search one of `parts` parts of its rows.
struct RowPartition {
  uint32_t part, parts;
};

// Finds one table's k best ids for each query, best first, and then missing ones.
template <class Stored>
struct SearchCall {
  Stored table;
  int32_t table_index;
  const float* queries;  // [queries, width]
  Batch excluded;        // A bag for each query.
  const RowPartition* partition;
  int32_t k;
  bool alone;     // As in LookupCall.
  float* scores;  // [queries, k], as are the next three.
  uint32_t *low, *high;
  bool* present;
  uint32_t* token;
};

// Merges equal ids, without a table. Results are ordered by (segment, hash); past the distinct ids,
// `table_ids` is kNone, `segments` is the router's count and the rest is zero.
struct MergeCall {
  Router router;
  Batch batch;
  Values values;
  int32_t width;
  uint32_t* low;       // [size]
  uint32_t* high;      // [size]
  int32_t* table_ids;  // [size]
  int32_t* segments;   // [size]
  uint32_t* hashes;    // [size, 2]: low word, high word.
  float* sums;         // [size, width]
  int32_t* inverse;    // [size]: the result that each entry went to, or kNone.
};

// Takes rows of an array to a block, or `puts` them back. One that is out of range reads zeros, and
// is not put.
struct MoveCall {
  bool puts;
  char* array;  // [segments, rows, row_bytes]
  int32_t segments, rows;
  int64_t row_bytes;
  const int32_t* segment;  // [size]
  const int32_t* row;      // [size]; no two are the same row if it `puts`.
  int32_t size;
  char* block;  // [size, row_bytes]

  // The array's row for one of the block, or null.
  JZCH_HD char* Stored(int64_t i) const {
    const bool inside = segment[i] >= 0 && segment[i] < segments && row[i] >= 0 && row[i] < rows;
    return inside ? array + (int64_t{segment[i]} * rows + row[i]) * row_bytes : nullptr;
  }
};

// What a write does to each distinct id. Each has an XLA target of its name.
enum class Operation : int32_t {
  kUpdate,   // An optimizer's step, which is kAdmit and kTrain in one.
  kAdmit,    // Keeps the books of a step. New rows get initial vectors, and fresh ones zero state.
  kTrain,    // After kAdmit, applies the rule to the ids that are held, and leaves the books alone.
  kPrepare,  // As kTrain, for a rule that the caller applies: it only gives fresh rows zero state.
  kAssign,   // Stores the last value given for it.
  kErase,
  kPut,    // As kAssign, but a value is a record: the vector, the stamp, the score, the state.
  kAudit,  // Has no ids, and runs only the phase of its name.
};

// The variants of Operation::kErase. They differ only on a cache.
enum Removal : uint32_t {
  kErase = 0,  // Leaves a reserved row, so that the id leaves the store too.
  kSpill = 1,  // Frees the row of an id that the store has taken.
  kPrune = 2,  // Is refused.
};

// A write is these phases in order. One call runs them all, or none to skip a step. Ids that arrive
// in rounds run each phase over all the rounds before the next, and give the same table provided
// that every segment gets its ids in order of hash, each id in one round.
enum Phase : uint32_t {
  kMark = 1,    // Pin the rows of held ids, and count the new ids.
  kEvict = 2,   // Free rows for the new ids.
  kApply = 4,   // Give out rows in order of hash, and act on each id.
  kCount = 16,  // Count the ids that are still without a row in the sketch.
  kFinish = 8,  // Advance the clock and the version.
  kAudit = 32,  // Make a fault of kUnfetchedId. On a mesh, all shards must do so together.
  kAllPhases = 63,
};

enum Policy : uint32_t { kKeep = 0, kLru = 1, kLfu = 2, kTtl = 3 };
enum AdmissionKind : uint32_t { kAdmitAll = 0, kAdmitAfter = 1, kAdmitByChance = 2 };

// The settings that are fixed when a program is compiled, so the host can leave out whole kernels.
struct Policies {
  uint32_t eviction;
  uint32_t period;  // kLfu's half-life, or 0 for none; kTtl's age.
  uint32_t admission;
  uint32_t threshold;  // The updates to wait for, or the highest draw that admits.
};

// The other settings of one write. They are an operand, so that they can be traced.
struct Control {
  uint32_t phases;
  uint32_t fault;  // One that the caller found in its traced arguments. It refuses the write.
  uint32_t now;    // If the call is `timed`.
  uint32_t step;   // 1 at the first update.
  uint32_t removal;
  uint32_t table_index;  // The one table of the stack that an edit is for, or any higher number.
  float rate;
  uint32_t settings[10];  // The rule's own.
};

// The write of one stack.
struct WriteCall {
  Table table;
  Batch batch;
  Operation operation;
  int32_t rule;  // Of an optimizer's step: its number, which is negative for a user's own.
  Policies policies;
  bool timed;  // Whether the caller gives the time.
  // Whether the hints come from a lookup of these ids in these very arrays. One that is a row of
  // the table is then the row of its id, which is held, and needs no other check.
  bool trusts_hints;
  const Control* control;
  Values values;    // Gradients; or in float32, vectors or records.
  uint32_t* state;  // [rows, state_width]; an optimizer's step and kPut only.
  int32_t state_width;
  Link* links;  // [segments]; an optimizer's step only.

  JZCH_HD bool is(Operation other) const { return operation == other; }
};

// Whether it is an optimizer's step, or a part of one.
JZCH_HD bool IsUpdate(const WriteCall& call) { return call.operation <= Operation::kPrepare; }

JZCH_HD bool AppliesRule(const WriteCall& call) {
  return call.is(Operation::kUpdate) || call.is(Operation::kTrain);
}

// Whether it leaves the books alone.
JZCH_HD bool OnlyTrains(const WriteCall& call) {
  return call.is(Operation::kTrain) || call.is(Operation::kPrepare);
}

}  // namespace jzch
