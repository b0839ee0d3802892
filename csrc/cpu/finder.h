// Finds many ids in one software pipeline, so that their cache misses overlap.
#pragma once

#include <algorithm>

#include "common/index.h"
#include "cpu/memory.h"

namespace jzch::cpu {

class Finder {
 public:
  static constexpr int32_t kBlock = 512;

  // The queries, for the caller to fill in. With a segment of kNone, nothing is looked for.
  uint64_t hashes[kBlock];
  int32_t segments[kBlock];

  // Calls use(i, row) for each query in order, where the row may be kNone. Well before that it
  // calls fetch(row) with the likely one.
  //
  // An id's bucket is fetched first. Its first match is nearly always right, so that slot and the
  // caller's row are then fetched together: two misses in sequence, not three.
  template <class IdAt, class Fetch, class Use>
  void FindAll(const Table& table, int32_t count, IdAt id_at, Fetch fetch, Use use) {
    for (int32_t i = 0; i < count; ++i) {
      const bool asked = segments[i] != kNone;
      buckets_[i] = &Probe(table, asked ? segments[i] : 0, asked ? hashes[i] : 0).bucket();
    }
    std::fill_n(buckets_ + count, kBucketsAhead + kRowsAhead, table.index);
    for (int32_t i = 0; i < kBucketsAhead; ++i) Prefetch(buckets_[i]);

    for (int64_t next = 0; next < count + kRowsAhead; ++next) {
      Prefetch(buckets_[next + kBucketsAhead]);
      if (next < count) likely_[next] = Guess(table, next, fetch);
      const int64_t i = next - kRowsAhead;
      if (i < 0) continue;
      int32_t row = likely_[i];
      if (__builtin_expect(row < 0 ? row == kFurther : !Holds(table.slots[row], id_at(i)), 0)) {
        row = Find(table, segments[i], hashes[i], id_at(i));
      }
      use(i, row);
    }
  }

 private:
  static constexpr int32_t kBucketsAhead = 20;
  static constexpr int32_t kRowsAhead = 20;
  static constexpr int32_t kFurther = -2;

  // The likely row; or kNone if there is surely none; or kFurther if a later bucket may have it.
  template <class Fetch>
  int32_t Guess(const Table& table, int64_t i, Fetch fetch) const {
    const int32_t segment = segments[i];
    if (segment == kNone) return kNone;
    const Bucket& bucket = *buckets_[i];
    const auto first_of = [&](uint32_t matches) {
      const int32_t row = RowAt(table, segment, bucket, LowestBit(matches));
      Prefetch(&table.slots[row]);
      fetch(row);
      return row;
    };
    const uint32_t matches = Match(bucket, TagOf(hashes[i]));
    if (__builtin_expect(matches == 0, 0)) {
      if (bucket.passed == 0) return kNone;
      Probe probe(table, segment, hashes[i]);
      probe.Advance();
      Prefetch(&probe.bucket());
      return kFurther;
    }
    if (const uint32_t more = matches & (matches - 1); __builtin_expect(more != 0, 0)) {
      first_of(more);
    }
    return first_of(matches);
  }

  const Bucket* buckets_[kBlock + kBucketsAhead + kRowsAhead];
  int32_t likely_[kBlock];
};

}  // namespace jzch::cpu
