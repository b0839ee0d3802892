// The arguments of each kernel, apart from a lookup's, which are in features.h. Pointers are to the
// memory of the device that runs the kernel.
#pragma once

#include "common/hash.h"

namespace jzch {

// A long sum is made in chunks of at most this many terms, in batch order, and then the chunks are
// added. That bounds the rounding error. The gradient of a frequent id is cut by counting that id's
// own entries. A bag is cut by counting all entries from its first present one, so padding before
// the bag does not move the cuts.
constexpr int32_t kChunk = 256;

struct Bytes {
  void* data;
  size_t size;
};

// Vectors in one array, addressed by number. Vector i starts at element i * unit, and a vector that
// is wider than `unit` takes up several numbers. So the vectors of tables of different widths can
// lie side by side in a matrix.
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

// A flat list of ids. Each *entry* is one occurrence of an id, with the index of its table in the
// stack and the bag that it belongs to. In a write or a merge, the bag is the number of the entry's
// vector among the call's values. The contents are never trusted: an entry whose table index or bag
// is out of range counts as missing.
struct Batch {
  const uint32_t* low;
  const uint32_t* high;
  const int32_t* table_ids;
  const int32_t* bag_ids;  // Each entry's bag; null if all bags have `length` entries.
  const float* scales;     // Each entry's coefficient; null if all are 1.
  int32_t size;
  int32_t bags;
  int32_t length;
  // For a write: the row that a lookup found for each entry. See WriteCall::trusts_hints.
  const int32_t* hints = nullptr;

  JZCH_HD uint64_t id(int64_t entry) const { return Join(low[entry], high[entry]); }
  JZCH_HD float scale(int64_t entry) const { return scales != nullptr ? scales[entry] : 1.0F; }

  JZCH_HD int32_t hint(int64_t entry) const { return hints != nullptr ? hints[entry] : kNone; }

  JZCH_HD int32_t bag_id(int64_t entry) const {
    if (bag_ids == nullptr) return static_cast<int32_t>(entry) / length;
    return bag_ids[entry] >= 0 && bag_ids[entry] < bags ? bag_ids[entry] : kNone;
  }
};

// Maps an entry to one of this device's `segments` segments. The first of them has the position
// `base` among the segments of all the devices.
struct Router {
  const TableLayout* layouts;
  int32_t table_count;
  int32_t segments;
  uint32_t base;

  JZCH_HD bool Has(int32_t table_index) const {
    return table_index >= 0 && table_index < table_count;
  }

  // Returns the local segment that has this global position, or kNone if another device has it.
  JZCH_HD int32_t SegmentAt(uint32_t position) const {
    const uint32_t segment = position - base;
    return segment < static_cast<uint32_t>(segments) ? static_cast<int32_t>(segment) : kNone;
  }

  // Returns the entry's segment, or kNone if the entry is missing or belongs to another device.
  // Sets `hash` unless the entry's table index is out of range.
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

// Finds the row of each entry, without reading any vector. See Located in cache.h.
struct LocateCall {
  Table table;
  Batch batch;
  // For a tier's fetch: reserved rows are reported too, and an id with no row gives -2 - its
  // segment.
  bool for_fetch;
  int32_t* rows;  // [size]
  uint32_t* token;
};

// Replicas of a table divide a search among them. This one searches part `part` of `parts`.
struct RowPartition {
  uint32_t part, parts;
};

// Finds, for each query, the k ids of one table with the highest inner product, best first. If
// there are fewer than k, the remaining results are marked as not present.
template <class Stored>
struct SearchCall {
  Stored table;
  int32_t table_index;
  const float* queries;  // [queries, width]
  Batch excluded;        // The ids to leave out, as one bag for each query.
  const RowPartition* partition;
  int32_t k;
  bool alone;     // As in LookupCall.
  float* scores;  // [queries, k], as are the next three.
  uint32_t *low, *high;
  bool* present;
  uint32_t* token;
};

// Merges equal ids and sums their values, without a table. The results are ordered by (segment,
// hash). After the last distinct id, `table_ids` is kNone, `segments` is the router's number of
// segments, and the other results are zero.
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
  float* sums;         // [sum_count, width]
  int32_t* inverse;    // [size]: the result that each entry went to, or kNone.
  int32_t sum_count;   // At most `size`. The sums of later results are left out.
};

// Gathers rows of an array into a dense block or, if `puts`, scatters the block into them. A row
// that is out of range is gathered as zeros, and is skipped by a scatter.
struct MoveCall {
  bool puts;
  char* array;  // [segments, rows, row_bytes]
  int32_t segments, rows;
  int64_t row_bytes;
  const int32_t* segment;  // [size]
  const int32_t* row;      // [size]; no two are the same row if it `puts`.
  int32_t size;
  char* block;  // [size, row_bytes]

  // Returns the array's row that matches row i of the block, or null if that is out of range.
  JZCH_HD char* Stored(int64_t i) const {
    const bool inside = segment[i] >= 0 && segment[i] < segments && row[i] >= 0 && row[i] < rows;
    return inside ? array + (int64_t{segment[i]} * rows + row[i]) * row_bytes : nullptr;
  }
};

// What a write does to each distinct id. Each has an XLA target of its name.
enum class Operation : int32_t {
  kUpdate,  // An optimizer's step, which is kAdmit and kTrain in one.
  // Does a step's bookkeeping. New rows get initial vectors, and fresh rows get zero state.
  kAdmit,
  kTrain,    // Follows kAdmit. It applies the rule to the held ids, and does no bookkeeping.
  kPrepare,  // As kTrain, for a rule that the caller applies: it only gives fresh rows zero state.
  kAssign,   // Stores the last value that the batch gives for the id.
  kErase,
  kPut,    // As kAssign, but a value is a record: the vector, the stamp, the score, the state.
  kAudit,  // Has no ids. It only runs Phase::kAudit.
};

// The variants of Operation::kErase. They differ only on a cache.
enum Removal : uint32_t {
  kErase = 0,  // Keeps the row as a reserved one, so that the id leaves the store too.
  kSpill = 1,  // Frees the row of an id that the store has taken.
  kPrune = 2,  // Is refused with kOnlyCache, since pruning must see every row.
};

// A write runs these phases, in the order in which they are listed. Normally one call runs them
// all, or none in order to skip a step. On a mesh the ids may arrive in several rounds, and each
// phase then runs over all the rounds before the next phase starts. That gives the same table,
// provided that every segment gets its ids in order of hash, and that each id is in one round.
enum Phase : uint32_t {
  kMark = 1,    // Pin the rows of held ids against eviction, and count the new ids.
  kEvict = 2,   // Free rows for the new ids.
  kApply = 4,   // Give out rows in order of hash, and act on each id.
  kCount = 16,  // Count the ids that are still without a row in the sketch.
  kFinish = 8,  // Advance the clock and the version.
  // Turn the kUnfetchedId bit into a fault. On a mesh, all shards must do so together.
  kAudit = 32,
  kAllPhases = 63,
};

enum Policy : uint32_t { kKeep = 0, kLru = 1, kLfu = 2, kTtl = 3, kAdaptive = 4 };
enum AdmissionKind : uint32_t { kAdmitAll = 0, kAdmitAfter = 1, kAdmitByChance = 2 };

// The settings that are fixed when a program is compiled, so the host can leave out whole kernels.
struct Policies {
  uint32_t eviction;
  uint32_t period;  // kLfu's half-life, or 0 for none; kTtl's age.
  uint32_t admission;
  // For kAdmitAfter, the number of updates that must name an id. For kAdmitByChance, the highest
  // random word that admits it.
  uint32_t threshold;
};

// The settings of a write that can change at each step. They are an operand and not an attribute,
// so that they can be traced values.
struct Control {
  uint32_t phases;
  // A Fault that the caller found in its traced arguments, which refuses the write.
  uint32_t fault;
  uint32_t now;   // The caller's time, if the call is `timed`.
  uint32_t step;  // The optimizer's step, which is 1 at the first update.
  uint32_t removal;
  // The table that an edit is for. A number past the stack's last table means all of them.
  uint32_t table_index;
  float rate;
  uint32_t settings[10];  // The rule's `Settings` struct.
};

// The write of one stack.
struct WriteCall {
  Table table;
  Batch batch;
  Operation operation;
  // For an optimizer's step: the rule's number, which is negative for a user's own rule.
  int32_t rule;
  Policies policies;
  bool timed;  // Whether the caller gives the time.
  // Whether the hints come from a lookup of these ids in these same table arrays. If so, a hint
  // that is in range is known to be the row that holds its id, and needs no other check.
  bool trusts_hints;
  const Control* control;
  // Gradients for an optimizer's step. Otherwise vectors or records, which must be float32.
  Values values;
  uint32_t* state;  // [rows, state_width]; an optimizer's step and kPut only.
  int32_t state_width;
  Link* links;  // [segments]; an optimizer's step only.

  JZCH_HD bool is(Operation other) const { return operation == other; }
};

// Whether the call is an optimizer's step, or a part of one.
JZCH_HD bool IsUpdate(const WriteCall& call) { return call.operation <= Operation::kPrepare; }

JZCH_HD bool AppliesRule(const WriteCall& call) {
  return call.is(Operation::kUpdate) || call.is(Operation::kTrain);
}

// Whether the call only trains rows, because a kAdmit call has done the step's bookkeeping.
JZCH_HD bool OnlyTrains(const WriteCall& call) {
  return call.is(Operation::kTrain) || call.is(Operation::kPrepare);
}

}  // namespace jzch
