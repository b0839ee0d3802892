// Finds the rows of a block of ids in a live table. One pass guesses each row from the index, a
// second confirms the guesses from the rows' slots, and a third searches in full for the few ids
// that are left. Each pass is a short loop that prefetches, so that the cache misses overlap.
#pragma once

#include "common/calls.h"
#include "common/index.h"

namespace jzch::cpu {

class Finder {
 public:
  static constexpr int32_t kBlock = 1024;
  static constexpr int32_t kSlack = 192;  // The arrays' padding, and the passes' prefetch distance.

  // The inputs. The caller fills in `ids`, and Route sets the other two. An id whose segment is
  // kNone is not looked for.
  alignas(64) uint64_t ids[kBlock];
  uint64_t hashes[kBlock];
  int32_t segments[kBlock];

  // The results: each id's row, or kNone. The kSlack elements after the last are zeros, so that a
  // loop can prefetch past the end.
  int32_t rows[kBlock + kSlack];

  // The indices of the ids whose first guess was not confirmed, in order. They include every id
  // that has no row, or only a reserved one.
  int32_t unconfirmed[kBlock];
  int32_t unconfirmed_count;

  // Sets the hashes and segments of the ids, as Router::Route does.
  void Route(const Router& router, const int32_t* table_ids, int32_t count);

  // Finds the rows of `count` ids. The vectors of the first `prefetched` ids are prefetched along
  // with their slots, and not after them. That saves a short block one of its three waits for
  // memory.
  void FindAll(const Table& table, int32_t count, int32_t prefetched = 0);

 private:
  void Guess(const Table& table, int64_t count);
  void Confirm(const Table& table, int64_t count);
  void SearchUnconfirmed(const Table& table);

  alignas(64) const Bucket* buckets_[kBlock + kSlack];
  uint8_t tags_[kBlock];
};

}  // namespace jzch::cpu
