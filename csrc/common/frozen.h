// A frozen table, which is read-only. Its records are sorted by hash, and its index says where the
// records of each range of hashes start. docs/architecture.md describes the arrays. No number in
// them is trusted to be in range.
#pragma once

#include "common/cache.h"
#include "common/index.h"
#include "common/vectors.h"

namespace jzch {

// How a vector's elements are stored. The integers read as scale * code + bias.
enum Storage : int32_t { kFloat32 = 0, kBfloat16 = 1, kFloat16 = 2, kInt8 = 3, kInt4 = 4 };

JZCH_HD constexpr int32_t BitsOf(Storage storage) {
  return storage == kFloat32 ? 32 : storage == kInt8 ? 8 : storage == kInt4 ? 4 : 16;
}

// The words before a record's elements: two for the id, and for integer storage a scale and a bias.
// The elements follow, packed from the low bits of each word.
JZCH_HD constexpr int32_t LeadingWords(Storage storage) { return storage >= kInt8 ? 4 : 2; }

JZCH_HD constexpr int32_t RecordWords(Storage storage, int32_t width) {
  return LeadingWords(storage) +
         static_cast<int32_t>(CeilDiv(int64_t{width} * BitsOf(storage), 32));
}

// Converts a float16 without passing through a denormal float, which the kernels would flush to
// zero. A stored element is never infinite or NaN.
JZCH_HD float FromFloat16(uint32_t code) {
  const uint32_t size = code & 0x7fffU;
  const float tiny = static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F;
  const uint32_t is_tiny = 0U - static_cast<uint32_t>(size < 0x400U);
  const uint32_t bits =
      (BitCast<uint32_t>(tiny) & is_tiny) | (((size << 13) + (112U << 23)) & ~is_tiny);
  return BitCast<float>(bits | (code & 0x8000U) << 16);
}

JZCH_HD float Decode(Storage storage, uint32_t code, float scale, float bias) {
  if (storage == kFloat32) return BitCast<float>(code);
  if (storage == kBfloat16) return BitCast<float>(code << 16);
  if (storage == kFloat16) return FromFloat16(code);
  return scale * static_cast<float>(static_cast<int32_t>(code)) + bias;
}

// One bucket of the index. It stands for the records of one range of hashes, which end where those
// of the next bucket start.
struct alignas(16) FrozenBucket {
  // One byte of hash for each of the first kBucketSize records, or 0 where there is no record.
  uint32_t tags[kBucketSize / 4];
  uint32_t start;  // The row of its first record, within the shard.
};

// Describes one table of a frozen stack, on one shard. The fields without a comment are as in
// TableLayout.
struct FrozenLayout {
  // The table's number of buckets, and its first. Both are the same on every shard.
  uint32_t buckets, first;
  uint32_t shards, shard;  // The table's number of shards, and the index of this one.
  uint32_t seed_low, seed_high;
  uint32_t init;
  float init_offset, init_scale;
  uint32_t name, magic;
  // Width * 8 + Storage. A program that expects another encoding sees the mismatch.
  uint32_t coding;

  // The layout of the live table, as far as hashes and initial vectors need it.
  JZCH_HD TableLayout source() const {
    return {0, 0, 0, 0, seed_low, seed_high, init, init_offset, init_scale, name, magic, 0};
  }
};

static_assert(sizeof(FrozenBucket) == 16 && sizeof(FrozenLayout) == sizeof(TableLayout));

// The shards on this device. A "row" is shard * rows + the row within the shard.
struct FrozenTable {
  const uint32_t* records;
  const FrozenBucket* index;
  const FrozenLayout* layouts;  // The layouts on the first shard. Read them with `layout`.
  int32_t table_count;
  int32_t shards;
  int32_t rows;     // In each shard.
  int32_t buckets;  // In each shard. The last one only marks where the one before it ends.
  int32_t width;
  Storage storage;
  bool bf16;  // The live table was bfloat16, so initial vectors are rounded to that.
  // Whether each layout is followed by `width` floats, which are its table's learned vector.
  bool has_learned;

  JZCH_HD const FrozenLayout& layout(int32_t table_index) const {
    const int64_t floats = has_learned ? int64_t{table_index} * width : 0;
    return *reinterpret_cast<const FrozenLayout*>(
        reinterpret_cast<const float*>(layouts + table_index) + floats);
  }

  JZCH_HD bool has_magic() const {
    return layouts[0].magic == kMagic &&
           layouts[0].coding == static_cast<uint32_t>(width * 8 + storage);
  }

  JZCH_HD const uint32_t* record(int64_t row) const {
    return records + row * RecordWords(storage, width);
  }

  JZCH_HD uint64_t id(int64_t row) const { return Join(record(row)[0], record(row)[1]); }
};

JZCH_HD uint32_t FrozenTagOf(uint64_t hash) { return Max(static_cast<uint32_t>(hash) & 0xffU, 1U); }

// Where a hash belongs on this device.
struct BucketPlace {
  int32_t shard;    // kNone if another device has it.
  uint32_t bucket;  // An index into the buckets of all this device's shards.
};

JZCH_HD BucketPlace BucketPlaceOf(const FrozenTable& table, const FrozenLayout& layout,
                                  uint64_t hash) {
  const uint64_t spread = (hash >> 32) * layout.shards;
  const uint32_t shard = static_cast<uint32_t>(spread >> 32) - layout.shard;
  const uint32_t bucket = layout.first + Scale(static_cast<uint32_t>(spread), layout.buckets);
  const bool here = shard < static_cast<uint32_t>(table.shards);
  const auto buckets = static_cast<uint32_t>(table.buckets);
  return {here ? static_cast<int32_t>(shard) : kNone,
          here ? shard * buckets + Min(bucket, buckets - 2) : 0};
}

JZCH_HD int32_t RowIn(const FrozenTable& table, int32_t shard, uint32_t row) {
  return shard * table.rows + static_cast<int32_t>(Min(row, static_cast<uint32_t>(table.rows) - 1));
}

JZCH_HD bool IsFull(const FrozenBucket& bucket) {
  return bucket.tags[kBucketSize / 4 - 1] >> 24 != 0;
}

// Returns the id's row, or kNone. The records that have no tag in a full bucket are searched by
// bisection, so no choice of ids makes a lookup slow.
JZCH_HD int32_t Find(const FrozenTable& table, const FrozenLayout& layout, BucketPlace place,
                     uint64_t hash, uint64_t id) {
  const FrozenBucket bucket = table.index[place.bucket];
  for (uint32_t found = Match(bucket, FrozenTagOf(hash)); found != 0; found &= found - 1) {
    const int32_t row = RowIn(table, place.shard, bucket.start + LowestBit(found));
    if (table.id(row) == id) return row;
  }
  if (!IsFull(bucket)) return kNone;
  const uint64_t key = HashKey(layout.source());
  for (uint32_t low = bucket.start + kBucketSize, high = table.index[place.bucket + 1].start;
       low < high;) {
    const uint32_t middle = low + (high - low) / 2;
    const int32_t row = RowIn(table, place.shard, middle);
    if (table.id(row) == id) return row;
    if (Hash(key, table.id(row)) < hash) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return kNone;
}

// Returns the source of an id that belongs to this device, from the result of Find. See cache.h.
JZCH_HD int32_t SourceOf(const FrozenTable& table, bool unseen_zeros, int32_t row) {
  if (!table.has_magic()) return kUnknown;
  return row != kNone ? row : unseen_zeros ? kNone : kInitial;
}

JZCH_HD TableLayout LayoutAt(const FrozenTable& table, int32_t table_index) {
  return table.layout(table_index).source();
}

JZCH_HD bool HasLearned(const FrozenTable& table, int32_t table_index) {
  return table.has_learned && table.layout(table_index).init == kInitLearned;
}

JZCH_HD void CopyLearned(const FrozenTable& table, int32_t table_index, uint64_t /*hash*/,
                         int32_t first, int32_t count, float* out) {
  const auto* learned = reinterpret_cast<const float*>(&table.layout(table_index) + 1);
  for (int32_t i = 0; i < count; ++i) out[i] = learned[first + i];
}

}  // namespace jzch
