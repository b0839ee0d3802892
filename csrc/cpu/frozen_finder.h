// Finds the rows of a block of ids in a frozen table, in a pipeline with the pooling that uses
// them. An id's bucket is prefetched first. Later the bucket gives a guess at the row, whose record
// is prefetched. Later still the guess is confirmed from the record, which has the id beside the
// vector.
#pragma once

#include <algorithm>

#include "common/frozen.h"
#include "cpu/memory.h"
#include "cpu/simd.h"
#include "cpu/table_runs.h"
#include "cpu/terms.h"

namespace jzch::cpu {

// The finder resolves kStep terms at a time, in short loops that keep their state in registers.
class FrozenFinder {
 public:
  static constexpr int32_t kStep = 64;
  static constexpr int32_t kPrefetchRecords = 128;

  FrozenFinder(const FrozenTable& table, bool unseen_zeros)
      : table_(table), unseen_zeros_(unseen_zeros) {}

  // Hashes the terms, and starts the pipeline.
  void Start(const Terms& terms) {
    terms_ = &terms;
    Vectorised([this] { StartPipeline(); });
  }

  // Finds the final rows of the terms [begin, end), and guesses those that come kPrefetchRecords
  // later. The caller prefetches the records of those guesses as it adds these terms.
  void Resolve(int32_t begin, int32_t end) {
    Vectorised([=] { Confirm(begin, end); });
  }

  const int32_t* rows() const { return rows_; }

  void FillRowless(int64_t term, int32_t first, int32_t count, float* out) const {
    Vectorised([=] {
      jzch::FillRowless(table_, terms_->table_ids[term], hashes_[term], rows_[term], first, count,
                        out);
    });
  }

 protected:
  const FrozenTable& table() const { return table_; }

 private:
  static constexpr int32_t kPrefetchBuckets = 128;
  static constexpr int32_t kSlack = Max(kPrefetchBuckets, kPrefetchRecords);

  void StartPipeline() {
    const FrozenTable table = table_;
    const Terms& terms = *terms_;
    ForEachTableRun(terms.table_ids, terms.size,
                    [&](int32_t table_index, int64_t begin, int64_t end) {
                      const FrozenLayout layout = table.layout(table_index);
                      const uint64_t key = HashKey(layout.source());
                      for (int64_t i = begin; i < end; ++i) hashes_[i] = Hash(key, terms.ids[i]);
                      for (int64_t i = begin; i < end; ++i) {
                        const BucketPlace place = BucketPlaceOf(table, layout, hashes_[i]);
                        shards_[i] = place.shard;
                        buckets_[i] = place.bucket;
                      }
                    });
    for (int64_t i = 0, size = terms.size; i < size; ++i) tags_[i] = FrozenTagOf(hashes_[i]);
    for (int64_t i = terms.size; i < terms.size + kSlack; ++i) buckets_[i] = rows_[i] = 0;
    for (int32_t i = 0; i < Min(terms.size, kPrefetchBuckets); ++i) {
      Prefetch(table.index + buckets_[i]);
    }
    Guess(table, 0, kPrefetchRecords);
    for (int32_t i = 0; i < Min(terms.size, kPrefetchRecords); ++i) {
      Prefetch(table.record(Max(rows_[i], 0)), RecordWords(table.storage, table.width) * size_t{4});
    }
  }

  void Confirm(int32_t begin, int32_t end) {
    const FrozenTable table = table_;
    Guess(table, begin + kPrefetchRecords, end + kPrefetchRecords);
    const int64_t words = RecordWords(table.storage, table.width);
    const uint64_t* ids = terms_->ids;
    for (int64_t i = begin; i < end; ++i) {
      const auto matches = [&](const uint32_t* id) { return Join(id[0], id[1]) == ids[i]; };
      if (__builtin_expect(rows_[i] == kNone || !matches(table.records + rows_[i] * words), 0)) {
        rows_[i] = Search(i);
      }
    }
  }

  void Guess(const FrozenTable& table, int32_t begin, int32_t end) {
    end = Min(end, terms_->size);
    for (int64_t i = begin; i < end; ++i) {
      Prefetch(table.index + buckets_[i + kPrefetchBuckets]);
      const FrozenBucket& bucket = table.index[buckets_[i]];
      const uint32_t matches = Match(bucket, tags_[i]);
      rows_[i] = matches == 0 || shards_[i] == kNone
                     ? kNone
                     : RowIn(table, shards_[i], bucket.start + LowestBit(matches));
    }
    if (!table.has_magic() && begin < end) std::fill(rows_ + begin, rows_ + end, kNone);
  }

  int32_t Search(int64_t i) const {
    if (shards_[i] == kNone) return kNone;
    const FrozenLayout& layout = table_.layout(terms_->table_ids[i]);
    return SourceOf(table_, unseen_zeros_,
                    Find(table_, layout, {shards_[i], buckets_[i]}, hashes_[i], terms_->ids[i]));
  }

  const FrozenTable table_;
  bool unseen_zeros_;
  const Terms* terms_ = nullptr;
  alignas(64) uint64_t hashes_[Terms::kBlock];
  uint8_t tags_[Terms::kBlock];
  int32_t shards_[Terms::kBlock];
  uint32_t buckets_[Terms::kBlock + kSlack];
  int32_t rows_[Terms::kBlock + kSlack];  // Each is a guess until Resolve has reached it.
};

}  // namespace jzch::cpu
