// The host's loops over ids and rows for a tier's fetch, which moves rows between a store and the
// table that caches it. jzch/ffi/_fetch.py owns the memory and checks the sizes.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "common/layout.h"
#include "cpu/memory.h"

namespace {

constexpr int64_t kCandidates = 8;  // Candidates for each victim, as in csrc/common/eviction.h.
constexpr int64_t kLeastWindow = 64;
constexpr int64_t kSlotBytes = sizeof(jzch::Slot);
constexpr int64_t kIdBytes = offsetof(jzch::Slot, stamp);
constexpr int64_t kScoreBytes = kSlotBytes - kIdBytes;
constexpr int64_t kPrefetchRows = 8;
constexpr int64_t kPrefetchTimes = 32;

// The words of a row of the transfer buffer.
enum Column { kLeavingId = 0, kLeaves = 2, kTableIndex, kSlot };

}  // namespace

// These two are mirrored in jzch/ffi/_fetch.py.
struct Miss {
  uint64_t id;
  uint32_t table_index;
  int32_t segment;

  auto Key() const { return std::tie(table_index, id); }
};

struct Tally {
  int64_t hits, misses, distinct;
};

// Lists the distinct ids that have no row, sorted by table and id. `rows` is the result of Locate
// with `for_fetch`.
JZCH_EXPORT Tally jzch_list_misses(const int32_t* rows, const uint32_t* low, const uint32_t* high,
                                   const uint32_t* table_ids, int64_t size, Miss* misses) {
  Miss* end = misses;
  int64_t hits = 0;
  for (int64_t i = 0; i < size; ++i) {
    hits += rows[i] >= 0;
    if (rows[i] < -1) *end++ = {uint64_t{high[i]} << 32 | low[i], table_ids[i], -2 - rows[i]};
  }
  std::sort(misses, end, [](const Miss& a, const Miss& b) { return a.Key() < b.Key(); });
  const auto same = [](const Miss& a, const Miss& b) { return a.Key() == b.Key(); };
  return {hits, end - misses, std::unique(misses, end, same) - misses};
}

// Sets times[row] to `now` for each of these rows that is in [0, total).
JZCH_EXPORT void jzch_touch_rows(uint32_t* times, int64_t total, const int32_t* rows, int64_t size,
                                 uint32_t now) {
  for (int64_t i = 0; i < size; ++i) {
    const int64_t later_row = rows[std::min(i + kPrefetchTimes, size - 1)];
    __builtin_prefetch(times + std::clamp<int64_t>(later_row, 0, total), 1);
    if (rows[i] >= 0 && rows[i] < total) times[rows[i]] = now;
  }
}

// `coming` has the segment of each id that needs a row. This writes to `wanted` how many rows each
// segment must evict for them, which is negative if it has rows to spare. It returns the total to
// evict.
JZCH_EXPORT int64_t jzch_count_wanted(const jzch::Head* heads, int64_t segments, int64_t rows,
                                      const int32_t* coming, int64_t size, int64_t* wanted) {
  for (int64_t s = 0; s < segments; ++s) wanted[s] = heads[s].used - rows - heads[s].vacant;
  for (int64_t i = 0; i < size; ++i) ++wanted[coming[i]];
  int64_t sum = 0;
  for (int64_t s = 0; s < segments; ++s) sum += std::max<int64_t>(wanted[s], 0);
  return sum;
}

// Lists the `wanted` oldest rows in a window of each segment, which starts at the row `hand`.
// Returns where the next window starts, or -1 if a segment has too few rows that were last used
// before `now`. `ranks` is scratch memory, with room for one segment's rows.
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
    const int64_t later_row = rows[std::min(i + kPrefetchRows, size - 1)];
    jzch::cpu::Prefetch(slots + later_row * kSlotBytes);
    jzch::cpu::Prefetch(weights + later_row * vector_bytes, vector_bytes);
    jzch::cpu::Prefetch(state + later_row * state_bytes, state_bytes);
    const int64_t row = rows[i];
    memcpy(ids + i, slots + row * kSlotBytes, kIdBytes);
    records = std::copy_n(weights + row * vector_bytes, vector_bytes, records);
    records = std::copy_n(slots + row * kSlotBytes + kIdBytes, kScoreBytes, records);
    records = std::copy_n(state + row * state_bytes, state_bytes, records);
  }
}

// Fills the rows of a transfer buffer, which is all zeros, as jzch/tiers/_transfer.py lays it out.
JZCH_EXPORT void jzch_fill_transfer(const uint64_t* leaving_ids, const uint32_t* leaving_table_ids,
                                    int64_t leaving, const uint64_t* ids, const uint32_t* table_ids,
                                    const uint8_t* records, int64_t coming, int64_t vector_bytes,
                                    int64_t state_bytes, uint32_t* transfer, int64_t words) {
  for (int64_t i = 0; i < leaving; ++i) {
    memcpy(transfer + i * words + kLeavingId, leaving_ids + i, kIdBytes);
    transfer[i * words + kLeaves] = leaving_table_ids[i] + 1;
  }
  for (int64_t i = 0; i < coming; ++i) {
    uint32_t* row = transfer + i * words;
    const uint8_t* record = records + i * (vector_bytes + kScoreBytes + state_bytes);
    row[kTableIndex] = table_ids[i];
    auto* out = reinterpret_cast<uint8_t*>(row + kSlot);
    memcpy(out, ids + i, kIdBytes);
    memcpy(out + kIdBytes, record + vector_bytes, kScoreBytes + state_bytes);
    memcpy(out + kSlotBytes + state_bytes, record, vector_bytes);
    uint32_t& score = row[kSlot + offsetof(jzch::Slot, score) / sizeof(uint32_t)];
    if (score == 0) score = jzch::kFresh;  // A record of zeros gives its id a reserved row.
  }
}
