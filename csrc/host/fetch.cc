// A fetch's loops over ids and rows. jzch/tiers/_native.py owns the memory and checks the sizes.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <tuple>

#define JZCH_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr int64_t kCandidates = 8;  // For each victim, as in csrc/common/eviction.h.
constexpr int64_t kLeastWindow = 64;
constexpr int64_t kIdBytes = 8;  // A slot is an id, and then its stamp and score.
constexpr int64_t kScoreBytes = 8;
constexpr int64_t kSlotBytes = kIdBytes + kScoreBytes;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kPrefetchBytes = 8 * kCacheLine;  // The hardware follows a longer row by itself.
constexpr int64_t kRowsAhead = 8;

// GCC deletes the calls of a function that only prefetches, unless it has inlined them first.
[[gnu::always_inline]] inline void Prefetch(const uint8_t* rows, int64_t row, int64_t bytes) {
  for (int64_t at = 0; at < std::min(bytes, kPrefetchBytes); at += kCacheLine) {
    __builtin_prefetch(rows + row * bytes + at);
  }
}

}  // namespace

// Mirrored in jzch/tiers/_native.py.
struct Miss {
  uint64_t id;
  uint32_t member;
  int32_t segment;

  auto Key() const { return std::tie(member, id); }
};

// Lists the distinct ids that a probe found no row for, in order, and returns how many they are.
JZCH_EXPORT int64_t jzch_list_misses(const int32_t* rows, const uint32_t* low, const uint32_t* high,
                                     const uint32_t* members, int64_t size, Miss* misses) {
  Miss* end = misses;
  for (int64_t i = 0; i < size; ++i) {
    if (rows[i] < -1) *end++ = {uint64_t{high[i]} << 32 | low[i], members[i], -2 - rows[i]};
  }
  std::sort(misses, end, [](const Miss& a, const Miss& b) { return a.Key() < b.Key(); });
  const auto same = [](const Miss& a, const Miss& b) { return a.Key() == b.Key(); };
  return std::unique(misses, end, same) - misses;
}

// Sets the time of each of these rows that is one of the `total`.
JZCH_EXPORT void jzch_touch_rows(uint32_t* times, int64_t total, const int32_t* rows, int64_t size,
                                 uint32_t now) {
  for (int64_t i = 0; i < size; ++i) {
    if (rows[i] >= 0 && rows[i] < total) times[rows[i]] = now;
  }
}

// Lists the `wanted` oldest rows in a window of each segment, which starts at `hand`. Returns where
// the next window starts, or -1 if a segment has too few rows from before `now`. `ranks` is scratch
// for one segment.
JZCH_EXPORT int64_t jzch_choose_victims(const uint32_t* times, int64_t segments, int64_t rows,
                                        const int64_t* wanted, uint32_t now, int64_t hand,
                                        uint64_t* ranks, int32_t* victims) {
  const int64_t most = *std::max_element(wanted, wanted + segments);
  const int64_t width = std::max(kCandidates * most, kLeastWindow);
  const auto row = [&](int64_t step) { return hand + step - (hand + step < rows ? 0 : rows); };
  int64_t widest = 0;
  for (int64_t segment = 0; segment < segments; ++segment) {
    const int64_t count = wanted[segment];
    if (count <= 0) continue;
    int64_t spare = 0;
    int64_t step = 0;
    for (; step < rows && (step < width || spare < kCandidates / 2 * count); ++step) {
      const uint32_t time = times[segment * rows + row(step)];
      ranks[spare] = uint64_t{time} << 32 | step;
      spare += time < now;
    }
    if (spare < count) return -1;
    std::nth_element(ranks, ranks + count, ranks + spare);
    std::sort(ranks, ranks + count);
    for (int64_t i = 0; i < count; ++i) {
      *victims++ = segment * rows + row(static_cast<uint32_t>(ranks[i]));
    }
    widest = std::max(widest, step);
  }
  return (hand + widest) % rows;
}

// Copies out the ids of these rows, and their records as jzch/tiers/_record.py lays them out.
JZCH_EXPORT void jzch_pack_rows(const uint8_t* slots, const uint8_t* weights, int64_t vector_bytes,
                                const uint8_t* state, int64_t state_bytes, const int32_t* rows,
                                int64_t size, uint64_t* ids, uint8_t* records) {
  for (int64_t i = 0; i < size; ++i) {
    const int64_t ahead = rows[std::min(i + kRowsAhead, size - 1)];
    Prefetch(slots, ahead, kSlotBytes);
    Prefetch(weights, ahead, vector_bytes);
    Prefetch(state, ahead, state_bytes);
    const int64_t row = rows[i];
    memcpy(ids + i, slots + row * kSlotBytes, kIdBytes);
    records = std::copy_n(weights + row * vector_bytes, vector_bytes, records);
    records = std::copy_n(slots + row * kSlotBytes + kIdBytes, kScoreBytes, records);
    records = std::copy_n(state + row * state_bytes, state_bytes, records);
  }
}
