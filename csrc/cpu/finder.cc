#include "cpu/finder.h"

#include <algorithm>

#include "common/cache.h"
#include "cpu/memory.h"
#include "cpu/simd.h"
#include "cpu/table_runs.h"

namespace jzch::cpu {
namespace {

// Computes each entry's hash and segment. The hash of a missing entry is arbitrary.
void RouteAll(const Router router, const uint64_t* ids, const int32_t* table_ids, int32_t count,
              uint64_t* __restrict hashes, int32_t* __restrict segments) {
  ForEachTableRun(table_ids, count, [&](int32_t table_index, int64_t begin, int64_t end) {
    if (!router.Has(table_index)) {
      for (int64_t i = begin; i < end; ++i) {
        hashes[i] = 0;
        segments[i] = kNone;
      }
      return;
    }
    const TableLayout layout = router.layouts[table_index];
    const uint64_t key = HashKey(layout);
    for (int64_t i = begin; i < end; ++i) hashes[i] = Hash(key, ids[i]);
    const auto place = [&](auto position_of) {
      for (int64_t i = begin; i < end; ++i) {
        // A negative table index turns the segment into kNone, with no branch.
        segments[i] = router.SegmentAt(position_of(hashes[i])) | table_ids[i] >> 31;
      }
    };
    // The first branch computes PositionOf without its division, which would not vectorise.
    const bool adjacent = layout.segments <= layout.run || layout.run == layout.stride;
    if (adjacent || layout.run == 1) {
      const uint32_t stride = adjacent ? 1 : layout.stride;
      place([&](uint64_t hash) { return layout.first + SegmentIndexOf(layout, hash) * stride; });
    } else {
      place([&](uint64_t hash) { return PositionOf(layout, hash); });
    }
  });
}

}  // namespace

void Finder::Route(const Router& router, const int32_t* table_ids, int32_t count) {
  Vectorised([&] { RouteAll(router, ids, table_ids, count, hashes, segments); });
}

// Guesses each id's row from the first matching tag in its first bucket, which is nearly always
// right.
void Finder::Guess(const Table& table, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const Probe probe(table, Max(segments[i], 0), hashes[i]);
    buckets_[i] = &probe.bucket();
    tags_[i] = probe.tag();
  }
  std::fill(buckets_ + Max<int64_t>(count, kSlack), buckets_ + count + kSlack, table.index);
  for (int64_t i = 0; i < Min<int64_t>(count, kSlack); ++i) Prefetch(buckets_[i]);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    Prefetch(buckets_[i + kSlack]);
    const Bucket& bucket = *buckets_[i];
    rows[i] = bucket.rows[LowestBit(Match(bucket, tags_[i]) | 1U << (kBucketSize - 1))];
  }
  const uint32_t last = table.rows - 1;
  for (int64_t i = 0; i < count; ++i) {
    rows[i] = Max(segments[i], 0) * table.rows + Min<uint32_t>(rows[i], last);
  }
  std::fill_n(rows + count, kSlack, 0);
}

// Compares each id with the slot of its guessed row, and lists those that are not confirmed.
void Finder::Confirm(const Table& table, int64_t count) {
  for (int64_t i = 0; i < Min<int64_t>(count, kSlack); ++i) Prefetch(&table.slots[rows[i]]);
  int64_t listed = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    Prefetch(&table.slots[rows[i + kSlack]]);
    const Slot& slot = table.slots[rows[i]];
    const bool is_right =
        Join(slot.low, slot.high) == ids[i] && !IsReserved(slot) && segments[i] >= 0;
    if (__builtin_expect(!is_right, 0)) unconfirmed[listed++] = static_cast<int32_t>(i);
  }
  unconfirmed_count = static_cast<int32_t>(listed);
}

// Does a full search for each unconfirmed id. It first prefetches their second buckets and the
// slots of all matching tags.
void Finder::SearchUnconfirmed(const Table& table) {
  const auto prefetch_matches = [&](int32_t i, const Bucket& bucket) {
    for (uint32_t found = Match(bucket, tags_[i]); found != 0; found &= found - 1) {
      Prefetch(&table.slots[RowAt(table, segments[i], bucket, LowestBit(found))]);
    }
  };
  const auto second_bucket = [&](int32_t i) -> const Bucket& {
    Probe probe(table, segments[i], hashes[i]);
    probe.Advance();
    return probe.bucket();
  };
  const auto for_each_unconfirmed = [&](auto visit) {
    for (int32_t k = 0; k < unconfirmed_count; ++k) {
      if (segments[unconfirmed[k]] != kNone) visit(unconfirmed[k]);
    }
  };
  for (int32_t k = 0; k < unconfirmed_count; ++k) rows[unconfirmed[k]] = kNone;
  for_each_unconfirmed([&](int32_t i) {
    prefetch_matches(i, *buckets_[i]);
    if (buckets_[i]->passed != 0) Prefetch(&second_bucket(i));
  });
  for_each_unconfirmed([&](int32_t i) {
    if (buckets_[i]->passed != 0) prefetch_matches(i, second_bucket(i));
  });
  for_each_unconfirmed([&](int32_t i) { rows[i] = Find(table, segments[i], hashes[i], ids[i]); });
}

void Finder::FindAll(const Table& table, int32_t count, int32_t prefetched) {
  Vectorised([&] {
    const Table own = table;  // No store can alias a copy, so it stays in registers.
    Guess(own, count);
    for (int32_t i = 0; i < Min(count, prefetched); ++i) {
      Prefetch(static_cast<const char*>(own.weights) + rows[i] * RowBytes(own), RowBytes(own));
    }
    Confirm(own, count);
    SearchUnconfirmed(own);
  });
}

}  // namespace jzch::cpu
