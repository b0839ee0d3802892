// xxHash's 64-bit XXH3, with no seed and the default secret. It reads no byte outside its input.
#pragma once

#include <cstdint>
#include <cstring>

#include "common/portable.h"

namespace jzch::xxh3 {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

constexpr uint64_t kPrimes32[] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D};
constexpr uint64_t kPrimes64[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                  0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5};
constexpr uint64_t kMixers[] = {0x165667919E3779F9, 0x9FB21C651E98DF25};

constexpr int64_t kSecretBytes = 192;
constexpr uint8_t kSecret[kSecretBytes] = {
    0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c,
    0xde, 0xd4, 0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f,
    0xcb, 0x79, 0xe6, 0x4e, 0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21,
    0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43, 0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c,
    0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb, 0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3,
    0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19, 0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8,
    0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7, 0xc7, 0x0b, 0x4f, 0x1d,
    0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78, 0x73, 0x64,
    0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
    0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e,
    0x2b, 0x16, 0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce,
    0x45, 0xcb, 0x3a, 0x8f, 0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e};

template <class T = uint64_t>
T Load(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

inline uint64_t Key(int64_t at) { return Load(kSecret + at); }

inline uint64_t RotateLeft(uint64_t bits, int by) { return bits << by | bits >> (64 - by); }

inline uint64_t FoldedProduct(uint64_t a, uint64_t b) {
  const __uint128_t product = __uint128_t{a} * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

inline uint64_t Avalanche(uint64_t hash) {
  hash = (hash ^ hash >> 37) * kMixers[0];
  return hash ^ hash >> 32;
}

// Mixes 16 bytes with the 16 of the secret that start at `key`.
inline uint64_t Mix(const uint8_t* bytes, int64_t key) {
  return FoldedProduct(Load(bytes) ^ Key(key), Load(bytes + 8) ^ Key(key + 8));
}

inline uint64_t HashUpTo3(const uint8_t* text, int64_t size) {
  uint64_t hash = text[size - 1] | size << 8 | text[0] << 16 | uint32_t{text[size / 2]} << 24;
  hash ^= static_cast<uint32_t>(Key(0) ^ Key(4));
  hash = (hash ^ hash >> 33) * kPrimes64[1];
  hash = (hash ^ hash >> 29) * kPrimes64[2];
  return hash ^ hash >> 32;
}

inline uint64_t HashUpTo8(const uint8_t* text, int64_t size) {
  uint64_t hash = Join(Load<uint32_t>(text + size - 4), Load<uint32_t>(text)) ^ Key(8) ^ Key(16);
  hash = (hash ^ RotateLeft(hash, 49) ^ RotateLeft(hash, 24)) * kMixers[1];
  hash = (hash ^ ((hash >> 35) + size)) * kMixers[1];
  return hash ^ hash >> 28;
}

inline uint64_t HashUpTo16(const uint8_t* text, int64_t size) {
  const uint64_t low = Load(text) ^ Key(24) ^ Key(32);
  const uint64_t high = Load(text + size - 8) ^ Key(40) ^ Key(48);
  return Avalanche(size + __builtin_bswap64(low) + high + FoldedProduct(low, high));
}

inline uint64_t HashUpTo128(const uint8_t* text, int64_t size) {
  uint64_t sum = size * kPrimes64[0];
  for (int64_t at = 0; 2 * at < size; at += 16) {
    sum += Mix(text + at, 2 * at) + Mix(text + size - 16 - at, 2 * at + 16);
  }
  return Avalanche(sum);
}

inline uint64_t HashUpTo240(const uint8_t* text, int64_t size) {
  uint64_t sum = size * kPrimes64[0];
  for (int64_t at = 0; at < 128; at += 16) sum += Mix(text + at, at);
  sum = Avalanche(sum);
  for (int64_t at = 128; at + 16 <= size; at += 16) sum += Mix(text + at, at - 128 + 3);
  return Avalanche(sum + Mix(text + size - 16, 119));
}

// Eight sums take the text a stripe at a time, and are scrambled after each block of stripes.
inline uint64_t HashLong(const uint8_t* text, int64_t size) {
  constexpr int64_t kStripe = 64, kLastKey = kSecretBytes - kStripe;
  uint64_t sums[8] = {kPrimes32[2], kPrimes64[0], kPrimes64[1], kPrimes64[2],
                      kPrimes64[3], kPrimes32[1], kPrimes64[4], kPrimes32[0]};
  const auto add_stripe = [&](const uint8_t* stripe, int64_t key) {
    for (int64_t i = 0; i < 8; ++i) {
      const uint64_t keyed = Load(stripe + 8 * i) ^ Key(key + 8 * i);
      sums[i] += Load(stripe + 8 * (i ^ 1)) + (keyed & 0xFFFFFFFF) * (keyed >> 32);
    }
  };
  for (int64_t at = 0, key = 0; at + kStripe < size; at += kStripe) {
    add_stripe(text + at, key);
    key += 8;
    if (key < kLastKey) continue;
    for (int64_t i = 0; i < 8; ++i) {
      sums[i] = (sums[i] ^ sums[i] >> 47 ^ Key(kLastKey + 8 * i)) * kPrimes32[0];
    }
    key = 0;
  }
  add_stripe(text + size - kStripe, kLastKey - 7);
  uint64_t hash = size * kPrimes64[0];
  for (int64_t i = 0; i < 8; i += 2) {
    hash += FoldedProduct(sums[i] ^ Key(11 + 8 * i), sums[i + 1] ^ Key(19 + 8 * i));
  }
  return Avalanche(hash);
}

// Hashes a text, which must have at least one byte.
inline uint64_t Hash(const uint8_t* text, int64_t size) {
  if (size <= 16) {
    if (size > 8) return HashUpTo16(text, size);
    return size > 3 ? HashUpTo8(text, size) : HashUpTo3(text, size);
  }
  if (size <= 128) return HashUpTo128(text, size);
  return size <= 240 ? HashUpTo240(text, size) : HashLong(text, size);
}

}  // namespace jzch::xxh3
