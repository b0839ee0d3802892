// Routes and finds many ids. Each stage is a tight loop over a block of them, so that its cache
// misses overlap and its branches are predictable. The prefetches are spread among the other work,
// as some processors drop those that come back to back.
#pragma once

#include "common/calls.h"
#include "common/index.h"
#include "cpu/memory.h"

namespace jzch::cpu {

// A Router that keeps the last entry's member at hand, since members come in long runs.
class Routes {
 public:
  explicit Routes(const Router& router) : router_(router) {}

  // As Router::Route.
  int32_t Route(int32_t member, uint64_t id, uint64_t& hash) {
    if (!router_.Has(member)) return kNone;
    if (member != number_) {
      number_ = member;
      member_ = router_.members[member];
      key_ = HashKey(member_);
    }
    hash = Hash(key_, id);
    return router_.SegmentAt(PositionOf(member_, hash));
  }

 private:
  Router router_;
  int32_t number_ = kNone;
  Member member_{};
  uint64_t key_ = 0;
};

class Finder {
 public:
  // Its buckets and slots fit in the first-level cache together.
  static constexpr int32_t kBlock = 128;

  struct Query {
    uint64_t id, hash;
    const Bucket* bucket;
    int32_t segment;
    int32_t row;  // The answer, or kNone.
  };

  explicit Finder(const Table& table) : table_(table) {}

  const Query& operator[](int32_t i) const { return queries_[i]; }

  void Ask(int32_t i, uint64_t id, uint64_t hash, int32_t segment) {
    queries_[i] = {id, hash, &Probe(table_, segment, hash).bucket(), segment, kNone};
    Prefetch(queries_[i].bucket);
  }

  // Answers the first `count` queries. Nearly all end at their first bucket's first match.
  void Answer(int32_t count) {
    const Table table = table_;
    uint32_t matches[kBlock];
    for (int32_t i = 0; i < count; ++i) {
      Query& query = queries_[i];
      matches[i] = Match(*query.bucket, TagOf(query.hash));
      const int entry = LowestBit(matches[i] | 1U << (kBucketSize - 1));
      // With no match, it looks at one hot slot of its own segment: others may be being written.
      const int32_t first = query.segment * table.rows;
      const int32_t offset = RowAt(table, query.segment, *query.bucket, entry) - first;
      query.row = first + (offset & -int32_t{matches[i] != 0});
      Prefetch(&table.slots[query.row]);
    }
    int32_t open[kBlock];
    int32_t opened = 0;
    for (int32_t i = 0; i < count; ++i) {
      Query& query = queries_[i];
      const bool found = (matches[i] != 0) & Holds(table.slots[query.row], query.id);
      matches[i] &= matches[i] - 1;
      query.row |= -int32_t{!found};
      open[opened] = i;
      opened += int32_t{!found} & int32_t{(matches[i] | query.bucket->passed) != 0};
    }
    for (int32_t k = 0; k < opened; ++k) {
      const Query& query = queries_[open[k]];
      PrefetchSlot(query.segment, *query.bucket, matches[open[k]]);
      if (query.bucket->passed != 0) Prefetch(&SecondBucket(query));
    }
    for (int32_t k = 0; k < opened; ++k) {
      const Query& query = queries_[open[k]];
      if (query.bucket->passed == 0) continue;
      const Bucket& second = SecondBucket(query);
      PrefetchSlot(query.segment, second, Match(second, TagOf(query.hash)));
    }
    for (int32_t k = 0; k < opened; ++k) {
      Query& query = queries_[open[k]];
      query.row = Find(table, query.segment, query.hash, query.id);
    }
  }

 private:
  const Bucket& SecondBucket(const Query& query) const {
    Probe probe(table_, query.segment, query.hash);
    probe.Advance();
    return probe.bucket();
  }

  void PrefetchSlot(int32_t segment, const Bucket& bucket, uint32_t matches) const {
    if (matches != 0) Prefetch(&table_.slots[RowAt(table_, segment, bucket, LowestBit(matches))]);
  }

  const Table& table_;
  Query queries_[kBlock];
};

}  // namespace jzch::cpu
