// The index of a segment, which maps an id to its row: open addressing over 64-byte buckets, with
// double hashing.
//
// An index entry is a one-byte tag and a row, and the row's slot has the full id. Each bucket
// counts the ids that probed past it, so a search ends at the first bucket whose count is zero, and
// erasing leaves no tombstone. There are 1.5 entries for each row and the number of buckets is
// prime, so an insertion always finds room. No result depends on where an entry lands.
//
// Searches may run concurrently. So may insertions, and so may erasures, if `Words` is atomic.
// Operations of different kinds must not overlap.
#pragma once

#if defined(__SSE2__) && !defined(__CUDACC__)
#include <emmintrin.h>
#endif

#include "common/hash.h"

namespace jzch {

JZCH_HD uint32_t TagOf(uint64_t hash) { return Max(static_cast<uint32_t>(hash >> 32) & 0xffU, 1U); }

// The buckets that a hash visits in one segment.
class Probe {
 public:
  JZCH_HD Probe(const Table& table, int32_t segment, uint64_t hash)
      : index_(table.index + int64_t{segment} * table.buckets),
        hash_(hash),
        size_(table.buckets),
        at_(Scale(static_cast<uint32_t>(hash), size_)) {}

  JZCH_HD Bucket& bucket() const { return index_[at_]; }
  JZCH_HD uint32_t tag() const { return TagOf(hash_); }

  JZCH_HD void Advance() {
    at_ += 1 + Scale(static_cast<uint32_t>(hash_ * kGolden >> 32), size_ - 1);
    if (at_ >= size_) at_ -= size_;
  }

 private:
  Bucket* index_;
  uint64_t hash_;
  uint32_t size_, at_;
};

// Bit i is set where byte i of the word equals the tag.
JZCH_HD uint32_t MatchWord(uint32_t word, uint32_t tag) {
  const uint32_t x = word ^ tag * 0x01010101U;
  const uint32_t zero = ~(((x & 0x7f7f7f7fU) + 0x7f7f7f7fU) | x) & 0x80808080U;
  return (zero >> 7) * 0x01020408U >> 24;
}

// Returns a mask in which bit i is set if entry i has the tag. `Tagged` is Bucket or FrozenBucket,
// which both start with their tags.
template <class Tagged>
JZCH_HD uint32_t Match(const Tagged& bucket, uint32_t tag) {
#if defined(__SSE2__) && !defined(__CUDACC__)
  const __m128i tags = _mm_load_si128(reinterpret_cast<const __m128i*>(&bucket));
  return _mm_movemask_epi8(_mm_cmpeq_epi8(tags, _mm_set1_epi8(static_cast<char>(tag)))) & 0xfff;
#else
  return MatchWord(bucket.tags[0], tag) | MatchWord(bucket.tags[1], tag) << 4 |
         MatchWord(bucket.tags[2], tag) << 8;
#endif
}

// The row that an entry names. It is within the segment even if the index is corrupt.
JZCH_HD int32_t RowAt(const Table& table, int32_t segment, const Bucket& bucket, int entry) {
  const uint32_t last = table.rows - 1;
  return segment * table.rows + static_cast<int32_t>(Min(bucket.rows[entry], last));
}

JZCH_HD bool Holds(const Slot& slot, uint64_t id) {
  return (Join(slot.low, slot.high) == id) & ((slot.score & (kHeld | kFresh)) != 0);
}

JZCH_HD bool InSegment(const Table& table, int32_t segment, int32_t row) {
  return static_cast<uint32_t>(row) - segment * table.rows < static_cast<uint32_t>(table.rows);
}

// Whether a hint, which may be any number, is the id's row. Checking the segment tells apart equal
// ids of different tables in a stack.
JZCH_HD bool IsRowOf(const Table& table, int32_t segment, uint64_t id, int32_t hint) {
  return InSegment(table, segment, hint) && Holds(table.slots[hint], id);
}

// The id's row, or kNone.
JZCH_HD int32_t Find(const Table& table, int32_t segment, uint64_t hash, uint64_t id) {
  Probe probe(table, segment, hash);
  for (int32_t left = table.buckets; left > 0; --left, probe.Advance()) {
    const Bucket& bucket = probe.bucket();
    for (uint32_t found = Match(bucket, probe.tag()); found != 0; found &= found - 1) {
      const int32_t row = RowAt(table, segment, bucket, LowestBit(found));
      const Slot slot = table.slots[row];
      if (Holds(slot, id)) return row;
    }
    if (bucket.passed == 0) break;
  }
  return kNone;
}

// Access to index words by a thread that has the segment to itself.
struct PlainWords {
  static JZCH_HD uint32_t Load(const uint32_t* word) { return *word; }
  static JZCH_HD void Store(uint32_t* word, uint32_t value) { *word = value; }
  static JZCH_HD void Add(uint32_t* word, uint32_t value) { *word += value; }
  static JZCH_HD bool Replace(uint32_t* word, uint32_t /*expected*/, uint32_t value) {
    *word = value;
    return true;
  }
};

// Adds an entry for an id that has none.
template <class Words>
JZCH_HD void AddEntry(const Table& table, int32_t segment, uint64_t hash, int32_t row) {
  Probe probe(table, segment, hash);
  for (int32_t left = table.buckets; left > 0; --left, probe.Advance()) {
    Bucket& bucket = probe.bucket();
    for (int word = 0; word < kBucketSize / 4; ++word) {
      for (;;) {
        const uint32_t tags = Words::Load(&bucket.tags[word]);
        const uint32_t empty = MatchWord(tags, 0);
        if (empty == 0) break;
        const int byte = LowestBit(empty);
        if (Words::Replace(&bucket.tags[word], tags, tags | probe.tag() << 8 * byte)) {
          Words::Store(&bucket.rows[4 * word + byte], row - segment * table.rows);
          return;
        }
      }
    }
    Words::Add(&bucket.passed, 1);
  }
}

// Erases the entry of a held row.
template <class Words>
JZCH_HD void EraseEntry(const Table& table, int32_t segment, uint64_t hash, int32_t row) {
  Probe probe(table, segment, hash);
  for (int32_t left = table.buckets; left > 0; --left, probe.Advance()) {
    Bucket& bucket = probe.bucket();
    for (int word = 0; word < kBucketSize / 4; ++word) {
      uint32_t found = MatchWord(Words::Load(&bucket.tags[word]), probe.tag());
      for (; found != 0; found &= found - 1) {
        const int byte = LowestBit(found);
        if (RowAt(table, segment, bucket, 4 * word + byte) == row) {
          Words::Add(&bucket.tags[word], 0U - (probe.tag() << 8 * byte));
          return;
        }
      }
    }
    Words::Add(&bucket.passed, ~0U);
  }
}

}  // namespace jzch
