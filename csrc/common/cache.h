// The rules for a table that is the cache of a store (see jzch/tiers). The kernels cannot tell a
// new id from one that only the store holds, so the host fetches every id of a batch into a row
// first. A new id gets a reserved row, which has the id but no vector. An id with no row at all was
// therefore not fetched: the kernels never give it a row, and never return its initial vector.
#pragma once

#include "common/admission.h"
#include "common/vectors.h"

namespace jzch {

JZCH_HD bool IsCache(const Head& head) { return head.tier != 0; }

// Whether the slot's row has no vector. If the slot has an id, the row is reserved for it.
JZCH_HD bool IsReserved(const Slot& slot) { return (slot.score & kHeld) == 0; }

// Whether this write's ids must have been fetched. That is so on a cache, except for the writes by
// which the host itself moves rows to and from the store.
JZCH_HD bool NeedsFetch(const WriteCall& call, int32_t segment) {
  const bool spills = call.is(Operation::kErase) && call.control->removal == kSpill;
  return IsCache(call.table.heads[segment]) && !call.is(Operation::kPut) && !spills;
}

// How a write treats one distinct id.
enum class IdStatus {
  kHasRow,
  // The id is admitted into the row that was reserved for it.
  kTakesReserved,
  kNeedsRow,   // The id asks for a new row.
  kWaits,      // The id is not admitted, and is left alone.
  kUnfetched,  // The id was not fetched. It is left alone, and the write records a fault.
};

// Classifies an id. `row` is the result of looking for it in the index.
JZCH_HD IdStatus StatusOf(const WriteCall& call, int32_t segment, uint64_t hash, int32_t row) {
  if (row != kNone && !IsReserved(call.table.slots[row])) return IdStatus::kHasRow;
  const bool cached = NeedsFetch(call, segment);
  if (cached && row == kNone) return IdStatus::kUnfetched;
  if (!cached && row != kNone) return IdStatus::kHasRow;
  if (cached && call.is(Operation::kErase)) return IdStatus::kWaits;
  if (!Admits(call, segment, hash)) return IdStatus::kWaits;
  return cached ? IdStatus::kTakesReserved : IdStatus::kNeedsRow;
}

// A lookup uses these in place of a row number.
constexpr int32_t kInitial = -2;  // The id reads its initial vector.
constexpr int32_t kUnknown = -3;  // The id reads NaN: it was not fetched, or the table has a fault.

// Returns an id's *source*, which says what a lookup reads for it: a row, kInitial, kUnknown, or
// kNone for zeros. `row` is the result of looking in the index. The table must have no fault.
JZCH_HD int32_t SourceOf(const Table& table, bool unseen_zeros, int32_t row) {
  if (row != kNone && !IsReserved(table.slots[row])) return row;
  if (row == kNone && IsCache(table.heads[0])) return kUnknown;
  return unseen_zeros ? kNone : kInitial;
}

constexpr int32_t kFaulted = -2;  // Locate returns this for each id of a table that has a fault.

// Returns Locate's result for an entry, from its segment and its row in the index. See LocateCall.
JZCH_HD int32_t Located(const LocateCall& call, int32_t segment, int32_t row) {
  if (call.for_fetch) return segment != kNone && row == kNone ? -2 - segment : row;
  if (segment != kNone && FaultOf(call.table) != kNoFault) return kFaulted;
  return row != kNone && IsReserved(call.table.slots[row]) ? kNone : row;
}

// Returns the row with the learned vector that an id reads. The id must belong to this device.
JZCH_HD int32_t LearnedRowOf(const Table& table, int32_t table_index, uint64_t hash) {
  const int32_t segment = RouterOf(table).SegmentAt(PositionOf(table.layouts[table_index], hash));
  return (Max(segment, 0) + 1) * table.rows - 1;
}

// The next three functions each have an overload for a frozen table, in frozen.h.
JZCH_HD const TableLayout& LayoutAt(const Table& table, int32_t table_index) {
  return table.layouts[table_index];
}

JZCH_HD bool HasLearned(const Table& table, int32_t /*table_index*/) { return Learns(table); }

// Copies columns [first, first + count) of the learned vector that an id of this device reads.
template <class T>
JZCH_HD void CopyLearned(const Table& table, int32_t table_index, uint64_t hash, int32_t first,
                         int32_t count, T* out) {
  const int64_t at = int64_t{LearnedRowOf(table, table_index, hash)} * table.width + first;
  for (int32_t i = 0; i < count; ++i) {
    out[i] = Round<T>(table.bf16 ? Widen(static_cast<const Bf16*>(table.weights)[at + i])
                                 : static_cast<const float*>(table.weights)[at + i]);
  }
}

// Writes columns [first, first + count) of the vector that an id's row starts from.
template <class T>
JZCH_HD void FillInitial(const Table& table, int32_t table_index, uint64_t hash, int32_t first,
                         int32_t count, T* out) {
  if (Learns(table)) return CopyLearned(table, table_index, hash, first, count, out);
  InitialVector(table.layouts[table_index], hash).Fill(first, count, out);
}

// Writes columns [first, first + count) of what an id reads if its source is kUnknown, or is
// kInitial in a table without a learned vector. `bf16` says that the table's vectors are bfloat16.
JZCH_HD void FillDrawn(const InitialVector& initial, int32_t source, bool bf16, int32_t first,
                       int32_t count, float* out) {
  initial.Fill(first, count, out);
  for (int32_t i = 0; i < count; ++i) {
    out[i] = source == kUnknown ? NAN : bf16 ? Widen(Round<Bf16>(out[i])) : out[i];
  }
}

// As FillDrawn, for any table. `Stored` is Table or FrozenTable.
template <class Stored>
JZCH_HD void FillRowless(const Stored& table, int32_t table_index, uint64_t hash, int32_t source,
                         int32_t first, int32_t count, float* out) {
  if (source == kInitial && HasLearned(table, table_index)) {
    return CopyLearned(table, table_index, hash, first, count, out);
  }
  FillDrawn({LayoutAt(table, table_index), hash}, source, table.bf16, first, count, out);
}

}  // namespace jzch
