// Finds a block of ids in a frozen table, in one pipeline with their use: an id's shelf is fetched
// first, and then its record, which has the id beside the vector.
#pragma once

#include <algorithm>

#include "common/frozen.h"
#include "cpu/member_runs.h"
#include "cpu/memory.h"
#include "cpu/simd.h"
#include "cpu/terms.h"

namespace jzch::cpu {

// It works a step at a time, in short loops that keep their state in registers.
class Shelver {
 public:
  static constexpr int32_t kStep = 64;
  static constexpr int32_t kRecordsAhead = 128;

  Shelver(const FrozenTable& table, bool unseen_zeros)
      : table_(table), unseen_zeros_(unseen_zeros) {}

  // Hashes the terms, and starts the pipeline.
  void Start(const Terms& terms) {
    terms_ = &terms;
    Vectorised([this] { Shelve(); });
  }

  // Settles the rows of the next step. The caller then fetches the record of the row that is
  // kRecordsAhead of each.
  void Resolve(int32_t begin, int32_t end) {
    Vectorised([=] { Confirm(begin, end); });
  }

  const int32_t* rows() const { return rows_; }

  void FillRowless(int64_t term, int32_t first, int32_t count, float* out) const {
    Vectorised([=] {
      const InitialVector initial(table_.members[terms_->members[term]].source(), hashes_[term]);
      jzch::FillRowless(initial, rows_[term], table_.narrow, first, count, out);
    });
  }

 protected:
  const FrozenTable& table() const { return table_; }

 private:
  static constexpr int32_t kShelvesAhead = 128;
  static constexpr int32_t kSlack = Max(kShelvesAhead, kRecordsAhead);

  void Shelve() {
    const FrozenTable table = table_;
    const Terms& terms = *terms_;
    ForEachMemberRun(terms.members, terms.size, [&](int32_t number, int64_t begin, int64_t end) {
      const FrozenMember member = table.members[number];
      const uint64_t key = HashKey(member.source());
      for (int64_t i = begin; i < end; ++i) hashes_[i] = Hash(key, terms.ids[i]);
      for (int64_t i = begin; i < end; ++i) {
        const Shelving place = ShelvingOf(table, member, hashes_[i]);
        shards_[i] = place.shard;
        shelves_[i] = place.shelf;
      }
    });
    for (int64_t i = 0, size = terms.size; i < size; ++i) tags_[i] = ShelfTag(hashes_[i]);
    for (int64_t i = terms.size; i < terms.size + kSlack; ++i) shelves_[i] = rows_[i] = 0;
    for (int32_t i = 0; i < Min(terms.size, kShelvesAhead); ++i) {
      Prefetch(table.index + shelves_[i]);
    }
    Guess(table, 0, kRecordsAhead);
    for (int32_t i = 0; i < Min(terms.size, kRecordsAhead); ++i) {
      Prefetch(table.record(Max(rows_[i], 0)), RecordWords(table.storage, table.width) * size_t{4});
    }
  }

  void Confirm(int32_t begin, int32_t end) {
    const FrozenTable table = table_;
    Guess(table, begin + kRecordsAhead, end + kRecordsAhead);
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
      Prefetch(table.index + shelves_[i + kShelvesAhead]);
      const Shelf& shelf = table.index[shelves_[i]];
      const uint32_t matches = Match(shelf, tags_[i]);
      rows_[i] = matches == 0 || shards_[i] == kNone
                     ? kNone
                     : RowIn(table, shards_[i], shelf.start + LowestBit(matches));
    }
    if (!table.sealed() && begin < end) std::fill(rows_ + begin, rows_ + end, kNone);
  }

  int32_t Search(int64_t i) const {
    if (shards_[i] == kNone) return kNone;
    const FrozenMember& member = table_.members[terms_->members[i]];
    return SourceOf(table_, unseen_zeros_,
                    Find(table_, member, {shards_[i], shelves_[i]}, hashes_[i], terms_->ids[i]));
  }

  const FrozenTable table_;
  bool unseen_zeros_;
  const Terms* terms_ = nullptr;
  alignas(64) uint64_t hashes_[Terms::kBlock];
  uint8_t tags_[Terms::kBlock];
  int32_t shards_[Terms::kBlock];
  uint32_t shelves_[Terms::kBlock + kSlack];
  int32_t rows_[Terms::kBlock + kSlack];  // Guesses, until they are resolved.
};

}  // namespace jzch::cpu
