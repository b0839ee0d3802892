// A table that is the cache of a store. It cannot tell a new id from one that the store holds, so
// the host gives every id of a batch a row first; a new id's is reserved. An id without a row was
// not fetched: it is never given one here, and never reads its initial vector.
#pragma once

#include "common/admission.h"
#include "common/vectors.h"

namespace jzch {

JZCH_HD bool IsCache(const Head& head) { return head.tier != 0; }

// The row is kept for the slot's id, which has no vector.
JZCH_HD bool IsReserved(const Slot& slot) { return (slot.score & kHeld) == 0; }

// Whether this write is on a cache, and is not the host's own traffic with the store.
JZCH_HD bool NeedsFetch(const WriteCall& call, int32_t segment) {
  const bool spills = call.is(Operation::kErase) && call.control->removal == kSpill;
  return IsCache(call.table.heads[segment]) && !call.is(Operation::kPut) && !spills;
}

// What a write makes of an id.
enum class IdStatus {
  kHasRow,
  kTakesReserved,
  kNeedsRow,   // For a row.
  kWaits,      // It is left alone.
  kUnfetched,  // So is this one, but that is a fault.
};

// `row` is what the index gave.
JZCH_HD IdStatus StatusOf(const WriteCall& call, int32_t segment, uint64_t hash, int32_t row) {
  if (row != kNone && !IsReserved(call.table.slots[row])) return IdStatus::kHasRow;
  const bool cached = NeedsFetch(call, segment);
  if (cached && row == kNone) return IdStatus::kUnfetched;
  if (!cached && row != kNone) return IdStatus::kHasRow;
  if (cached && call.is(Operation::kErase)) return IdStatus::kWaits;
  if (!Admits(call, segment, hash)) return IdStatus::kWaits;
  return cached ? IdStatus::kTakesReserved : IdStatus::kNeedsRow;
}

// In place of a row.
constexpr int32_t kInitial = -2;  // The id reads its initial vector.
constexpr int32_t kUnknown = -3;  // It was not fetched, or the table has a fault.

// What a lookup of a table with no fault reads for an id, given what the index gave: a row, one of
// the above, or kNone.
JZCH_HD int32_t SourceOf(const Table& table, bool unseen_zeros, int32_t row) {
  if (row != kNone && !IsReserved(table.slots[row])) return row;
  if (row == kNone && IsCache(table.heads[0])) return kUnknown;
  return unseen_zeros ? kNone : kInitial;
}

constexpr int32_t kFaulted = -2;  // What locate gives where a lookup of any id gives NaN.

// What locate gives for an entry. See LocateCall.
JZCH_HD int32_t Located(const LocateCall& call, int32_t segment, int32_t row) {
  if (call.for_fetch) return segment != kNone && row == kNone ? -2 - segment : row;
  if (segment != kNone && FaultOf(call.table) != kNoFault) return kFaulted;
  return row != kNone && IsReserved(call.table.slots[row]) ? kNone : row;
}

// Writes columns [first, first + count) of what an id reads if its source is kInitial or kUnknown.
// `bf16` says that the table's vectors are bfloat16.
JZCH_HD void FillRowless(const InitialVector& initial, int32_t source, bool bf16, int32_t first,
                         int32_t count, float* out) {
  initial.Fill(first, count, out);
  for (int32_t i = 0; i < count; ++i) {
    out[i] = source == kUnknown ? NAN : bf16 ? Widen(Round<Bf16>(out[i])) : out[i];
  }
}

}  // namespace jzch
