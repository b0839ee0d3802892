// Finds a block of ids in a table. Each pass is a short loop that prefetches, so that the cache
// misses overlap.
#pragma once

#include "common/calls.h"
#include "common/index.h"

namespace jzch::cpu {

class Finder {
 public:
  static constexpr int32_t kBlock = 1024;
  static constexpr int32_t kSlack = 192;  // Also how far ahead its passes fetch.

  // The queries, for the caller to fill in. With a segment of kNone, nothing is looked for.
  alignas(64) uint64_t ids[kBlock];
  uint64_t hashes[kBlock];
  int32_t segments[kBlock];

  // The results: each id's row, or kNone. Up to kSlack past the last are zeros, to fetch.
  int32_t rows[kBlock + kSlack];

  // Some of the queries, in order. They include all that have no row, or a reserved one.
  int32_t unconfirmed[kBlock];
  int32_t unconfirmed_count;

  // Sets the hashes and segments of the ids, as Router::Route does.
  void Route(const Router& router, const int32_t* table_ids, int32_t count);

  // The vectors of the first `prefetched` ids are fetched with their slots, and not after them,
  // which spares a short block one of three waits for memory.
  void FindAll(const Table& table, int32_t count, int32_t prefetched = 0);

 private:
  void Guess(const Table& table, int64_t count);
  void Confirm(const Table& table, int64_t count);
  void SearchUnconfirmed(const Table& table);

  alignas(64) const Bucket* buckets_[kBlock + kSlack];
  uint8_t tags_[kBlock];
};

}  // namespace jzch::cpu
