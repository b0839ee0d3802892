// The seeded hash of an id, and the segment that it picks.
#pragma once

#include "common/layout.h"

namespace jzch {

constexpr uint64_t kGolden = 0x9e3779b97f4a7c15ULL;

// A bijection with full avalanche, using SplitMix64's constants.
JZCH_HD uint64_t Mix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
  return x ^ x >> 31;
}

// A 32-bit bijection with full avalanche, using MurmurHash3's constants.
JZCH_HD uint32_t Mix32(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bU;
  x = (x ^ x >> 13) * 0xc2b2ae35U;
  return x ^ x >> 16;
}

// Maps a uniform word onto [0, size), keeping order.
JZCH_HD uint32_t Scale(uint32_t word, uint32_t size) {
  return static_cast<uint32_t>(uint64_t{word} * size >> 32);
}

JZCH_HD uint64_t HashKey(const TableLayout& layout) {
  return Mix64(Join(layout.seed_low, layout.seed_high) + kGolden);
}

// Within one table, equal hashes mean equal ids.
JZCH_HD uint64_t Hash(uint64_t key, uint64_t id) { return Mix64(id ^ key); }
JZCH_HD uint64_t Hash(const TableLayout& layout, uint64_t id) { return Hash(HashKey(layout), id); }

// Returns the index of the hash's segment among the table's own segments.
JZCH_HD uint32_t SegmentIndexOf(const TableLayout& layout, uint64_t hash) {
  return Scale(static_cast<uint32_t>(hash >> 32), layout.segments);
}

// Returns the position of the hash's segment among the segments of the whole stack, on all devices.
// A higher hash never has a lower position.
JZCH_HD uint32_t PositionOf(const TableLayout& layout, uint64_t hash) {
  const uint32_t k = SegmentIndexOf(layout, hash);
  if (k < layout.run || layout.run == 0) return layout.first + k;
  return layout.first + k / layout.run * layout.stride + k % layout.run;
}

// Gives a random word for each column. The words depend on all 64 bits of the id's hash, and on
// `purpose`, which keeps the streams for different uses apart.
class RandomStream {
 public:
  JZCH_HD RandomStream(uint64_t hash, uint64_t purpose)
      : key_(Mix64(hash + (purpose + 1) * kGolden)) {}

  JZCH_HD uint32_t operator[](uint32_t column) const {
    const uint32_t start = static_cast<uint32_t>(key_) + column * 0x9e3779b9U;
    return Mix32(Mix32(start) ^ static_cast<uint32_t>(key_ >> 32));
  }

 private:
  uint64_t key_;
};

}  // namespace jzch
