// Finds many ids in a frozen table. It is a pipeline like the Finder's: an id's shelf is fetched
// first, and then its record, which has the id beside the vector.
#pragma once

#include <algorithm>

#include "common/frozen.h"
#include "cpu/memory.h"
#include "cpu/routes.h"

namespace jzch::cpu {

// Finds a block of entries, a step at a time, in short loops that keep their state in registers.
class Shelver {
 public:
  static constexpr int32_t kBlock = 2048;
  static constexpr int32_t kStep = 32;

  // Hashes so many entries from `first`, and starts the pipeline.
  void Start(const FrozenCall& call, int64_t first, int32_t count) {
    first_ = first;
    for (int32_t begin = 0; begin < count; begin += kRun) {
      Shelve(call, begin, Min(count, begin + kRun));
    }
    Skip(count, count + kSlack);
    for (int32_t i = 0; i < Min(count, kShelvesAhead); ++i) FetchShelf(call.table, i);
    Guess(call.table, 0, kRecordsAhead);
    for (int32_t i = 0; i < Min(count, kRecordsAhead); ++i) FetchRecord(call.table, i);
  }

  // Sets `call.rows` for the next step. The caller then calls FetchAhead for each of its entries.
  void Resolve(const FrozenCall& call, int32_t begin, int32_t end) {
    const FrozenTable& table = call.table;
    Guess(table, begin + kRecordsAhead, end + kRecordsAhead);
    const bool sealed = table.sealed();
    for (int64_t i = begin; i < end; ++i) {
      const uint64_t id = call.batch.id(first_ + i);
      int32_t row = likely_[i];
      if (__builtin_expect(row == kNone || table.id(row) != id || !sealed, 0)) {
        row = Search(call, i, id);
      }
      call.rows[first_ + i] = row;
    }
  }

  bool IsHere(int64_t entry) const { return shards_[entry - first_] != kNone; }

  void FetchAhead(const FrozenTable& table, int64_t entry) const {
    FetchShelf(table, entry - first_ + kShelvesAhead);
    FetchRecord(table, entry - first_ + kRecordsAhead);
  }

 private:
  static constexpr int32_t kRecordsAhead = 64;
  static constexpr int32_t kShelvesAhead = kRecordsAhead + 64;
  static constexpr int32_t kSlack = kShelvesAhead;
  static constexpr int32_t kRun = 128;

  void Skip(int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      hashes_[i] = shelves_[i] = 0;
      shards_[i] = kNone;
    }
  }

  void Shelve(const FrozenCall& call, int32_t begin, int32_t end) {
    const FrozenTable table = call.table;
    const int32_t* members = call.batch.members + first_;
    const uint32_t* low = call.batch.low + first_;
    const uint32_t* high = call.batch.high + first_;
    const auto shelve = [&](int32_t number, int64_t from, int64_t to) {
      if (!table.Has(number)) return Skip(from, to);
      const FrozenMember member = table.members[number];
      const uint64_t key = HashKey(member.source());
      for (int64_t i = from; i < to; ++i) hashes_[i] = Hash(key, Join(low[i], high[i]));
      for (int64_t i = from; i < to; ++i) {
        const Shelving place = ShelvingOf(table, member, hashes_[i]);
        shards_[i] = place.shard | members[i] >> 31;
        shelves_[i] = place.shelf;
      }
    };
    if (const int32_t only = OnlyMember(members + begin, end - begin); only != kNone) {
      shelve(only, begin, end);
    } else {
      for (int32_t i = begin; i < end; ++i) shelve(members[i], i, i + 1);
    }
  }

  void Guess(const FrozenTable& table, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Shelf& shelf = table.index[shelves_[i]];
      const uint32_t matches = Match(shelf, ShelfTag(hashes_[i]));
      likely_[i] = matches == 0 || shards_[i] == kNone
                       ? kNone
                       : RowIn(table, shards_[i], shelf.start + LowestBit(matches));
    }
  }

  int32_t Search(const FrozenCall& call, int64_t i, uint64_t id) const {
    if (shards_[i] == kNone) return kNone;
    const FrozenMember& member = call.table.members[call.batch.members[first_ + i]];
    return SourceOf(call, Find(call.table, member, {shards_[i], shelves_[i]}, hashes_[i], id));
  }

  void FetchShelf(const FrozenTable& table, int64_t i) const {
    Prefetch(table.index + shelves_[i]);
  }

  void FetchRecord(const FrozenTable& table, int64_t i) const {
    const auto* first = reinterpret_cast<const char*>(table.record(Max(likely_[i], 0)));
    const int32_t bytes = Min(4 * RecordWords(table.storage, table.width), 512);
    const int32_t alignment = Min(bytes & -bytes, 64);
    for (int32_t offset = 0; offset < bytes - alignment; offset += 64) Prefetch(first + offset);
    Prefetch(first + bytes - 1);
  }

  int64_t first_ = 0;
  uint64_t hashes_[kBlock + kSlack];
  int32_t shards_[kBlock + kSlack];
  uint32_t shelves_[kBlock + kSlack];
  int32_t likely_[kBlock + kSlack];
};

}  // namespace jzch::cpu
