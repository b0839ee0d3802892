// Makes the arrays of jzch.ids, jzch.bags and jzch.batch, each in one pass. jzch/ffi/_id_arrays.py
// gives the preconditions.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <vector>

#include "common/portable.h"

namespace {

constexpr int64_t kStride = 16;  // Words that are written or summed together.
constexpr int64_t kOwnersAtOnce = 32;
constexpr int64_t kTileWords = 8192;
constexpr uint32_t kPresent = 1U << 31;

enum IdType : int64_t { kWide, kInt32, kUint32 };

// A feature of jzch.batch: its arrays, and then its Offsets of jzch/_inputs/_row_layout.py.
struct Column {
  const char* values;
  int64_t row_bytes;
  IdType type;
  int64_t size;
  const bool* present;     // Null if every id is.
  const int64_t* lengths;  // Null unless it is jagged.
  const float* weights;
  int64_t slots, ids_at, owners_at, weights_at, bag_at;

  int64_t IdsInRow(int64_t row) const { return std::clamp<int64_t>(size - row * slots, 0, slots); }
};

// Rows that stay in the cache while each column writes its part of them.
struct Tile {
  uint32_t* words;
  int64_t width, first, end;

  uint32_t* Row(int64_t row) const { return words + row * width; }
};

// How far the rows so far have got through a jagged column.
struct Cursor {
  int64_t start = 0;  // Of the next row's bag.
  int64_t bag = -1;   // The last that has an entry in those rows.
  int64_t bag_end = 0;
};

template <class T>
uint64_t LoadId(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return static_cast<uint64_t>(value);
}

// A row's share of a column is too short to pay for a call of memcpy.
void CopyWords(const void* source, int64_t count, uint32_t* to) {
  const char* from = static_cast<const char*>(source);
  if (count < 4) {
    for (int64_t i = 0; i < 3; ++i) {
      if (i < count) std::memcpy(to + i, from + 4 * i, 4);
    }
    return;
  }
  int64_t i = 0;
  for (; i + 8 < count; i += 8) {
    std::memcpy(to + i, from + 4 * i, 32);
    asm("" : "+r"(i));  // Or the compiler turns the loop into that call.
  }
  if (i + 4 < count) std::memcpy(to + i, from + 4 * i, 16);
  std::memcpy(to + count - 4, from + 4 * (count - 4), 16);
}

template <class T>
void CopyIds(const Column column, const Tile tile) {
  const int64_t full = column.slots > 0 ? std::min(column.size / column.slots, tile.end) : 0;
  const auto copy = [&](int64_t row, int64_t count) {
    const char* from = column.values + row * column.row_bytes;
    uint32_t* to = tile.Row(row) + column.ids_at;
    if (sizeof(T) == 8 && count > 1) return CopyWords(from, 2 * count, to);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t id = LoadId<T>(from + i * sizeof(T));
      std::memcpy(to + 2 * i, &id, sizeof(id));
    }
  };
  if (column.slots == 1) {
#pragma GCC unroll 8
    for (int64_t row = tile.first; row < full; ++row) copy(row, 1);
  } else {
    for (int64_t row = tile.first; row < full; ++row) copy(row, column.slots);
  }
  for (int64_t row = std::max(full, tile.first); row < tile.end; ++row) {
    std::fill_n(tile.Row(row) + column.ids_at, 2 * column.slots, 0U);
    if (const int64_t count = column.IdsInRow(row)) copy(row, count);
  }
}

// For four columns with one id a row, whose slots are adjacent. It takes half the stores.
template <class T>
void CopyFourIds(const Column* columns, const Tile tile) {
  using Pair = uint64_t __attribute__((vector_size(16)));
  const Column own[] = {columns[0], columns[1], columns[2], columns[3]};
  for (int64_t row = tile.first; row < tile.end; ++row) {
    const auto id = [&](int i) { return LoadId<T>(own[i].values + row * own[i].row_bytes); };
    const Pair first{id(0), id(1)}, second{id(2), id(3)};
    std::memcpy(tile.Row(row) + own->ids_at, &first, sizeof(Pair));
    std::memcpy(tile.Row(row) + own->ids_at + 4, &second, sizeof(Pair));
  }
}

// Copies the ids of the first one or four of the columns, and returns of how many.
template <class T>
int64_t CopyNextIds(const Column* columns, int64_t count, const Tile tile) {
  const auto has_one_id = [&](const Column& column) {
    return column.slots == 1 && !column.lengths && column.type == columns->type;
  };
  if (count >= 4 && std::all_of(columns, columns + 4, has_one_id)) {
    CopyFourIds<T>(columns, tile);
    return 4;
  }
  CopyIds<T>(*columns, tile);
  return 1;
}

// By IdType.
constexpr decltype(&CopyNextIds<uint64_t>) kCopyNextIds[] = {
    CopyNextIds<uint64_t>, CopyNextIds<int32_t>, CopyNextIds<uint32_t>};

// The hardware cannot follow so many short runs by itself.
void PrefetchRun(const void* data, int64_t first, int64_t end) {
  for (int64_t at = first; at < end; at += 64) {
    __builtin_prefetch(static_cast<const char*>(data) + at, 0, 2);
    asm volatile("");  // Or GCC finds that the loop has no effect, and deletes it.
  }
}

void PrefetchColumn(const Column& column, const Tile tile) {
  const int64_t end = std::min(tile.end, column.slots > 0 ? column.size / column.slots : 0);
  if (column.row_bytes <= 8 * column.slots) {  // The columns of a matrix share their cache lines.
    PrefetchRun(column.values, tile.first * column.row_bytes, end * column.row_bytes);
  }
  if (column.lengths) PrefetchRun(column.lengths, 8 * tile.first, 8 * tile.end);
}

// Makes each missing id 0, and clears the bit that says it is present.
void ClearMissing(const Column column, const Tile tile, int64_t presence_at) {
  for (int64_t row = tile.first; row < tile.end; ++row) {
    uint32_t* words = tile.Row(row);
    for (int64_t i = 0, count = column.IdsInRow(row); i < count; ++i) {
      const uint32_t missing = !column.present[row * column.slots + i];
      const int64_t slot = column.ids_at / 2 + i;
      words[2 * slot] &= missing - 1;
      words[2 * slot + 1] &= missing - 1;
      if (column.lengths) {
        words[column.owners_at + i] ^= missing * kPresent;
      } else {
        words[presence_at + slot / 32] ^= missing << slot % 32;
      }
    }
  }
}

// `owners` is scratch, for the tile's slots and kOwnersAtOnce more.
Cursor WriteBags(const Column column, const Tile tile, int64_t bags, Cursor at, uint32_t* owners) {
  const int64_t first = tile.first * column.slots, end = tile.end * column.slots;
  const int64_t padding = std::clamp(column.size, first, end);
  for (int64_t entry = first; entry < padding; at.bag_end += column.lengths[++at.bag]) {
    // Most bags take one round, empty ones too, so the branch is predicted. The next bag overwrites
    // what was too much.
    const int64_t stop = std::min(at.bag_end, padding);
    do {
      std::fill_n(owners + (entry - first), kOwnersAtOnce,
                  static_cast<uint32_t>(at.bag) | kPresent);
    } while ((entry += kOwnersAtOnce) < stop);
    entry = stop;
    if (entry == padding) break;
  }
  std::fill(owners + (padding - first), owners + (end - first), static_cast<uint32_t>(bags));

  for (int64_t row = tile.first; row < tile.end; ++row, owners += column.slots) {
    uint32_t* words = tile.Row(row);
    CopyWords(owners, column.slots, words + column.owners_at);
    if (column.weights) {
      const int64_t count = column.IdsInRow(row);
      uint32_t* to = words + column.weights_at;
      if (count > 0) CopyWords(column.weights + row * column.slots, count, to);
      std::fill(to + count, to + column.slots, 0U);
    }
    const int64_t length = column.lengths[row];
    const bool* present = column.present ? column.present + at.start : nullptr;
    words[column.bag_at] = at.start;
    words[column.bag_at + 1] = length;
    words[column.bag_at + 2] = present ? std::count(present, present + length, true) : length;
    at.start += length;
  }
  return at;
}

// Fletcher's sums, in lanes, so that the order of the words counts.
uint64_t Checksum(const uint32_t* words, int64_t size, uint64_t seed) {
  const auto add = [&](uint32_t word) { seed = (seed ^ seed >> 32 ^ word) * 0x9E3779B97F4A7C15; };
  using Lanes = uint32_t __attribute__((vector_size(16)));
  Lanes sums[4] = {}, totals[4] = {};
  for (; size >= kStride; size -= kStride, words += kStride) {
    for (int64_t i = 0; i < 4; ++i) {
      Lanes next;
      std::memcpy(&next, words + 4 * i, sizeof(next));
      totals[i] += sums[i] += next;
    }
  }
  for (int i = 0; i < 4; ++i) {
    for (int lane = 0; lane < 4; ++lane) add(sums[i][lane]), add(totals[i][lane]);
  }
  std::for_each(words, words + size, add);
  return seed;
}

}  // namespace

JZCH_EXPORT void jzch_split_ids(const uint64_t* __restrict ids, int64_t size,
                                uint32_t* __restrict low, uint32_t* __restrict high) {
  for (int64_t i = 0; i < size; ++i) {
    low[i] = static_cast<uint32_t>(ids[i]);
    high[i] = static_cast<uint32_t>(ids[i] >> 32);
  }
}

// Writes the wrapping sum of each bag's words.
JZCH_EXPORT void jzch_bag_sums(const uint32_t* words, const int32_t* lengths, int64_t bags,
                               uint32_t* sums) {
  for (int64_t bag = 0; bag < bags; words += lengths[bag++]) {
    sums[bag] = std::accumulate(words, words + lengths[bag], 0U);
  }
}

// Writes each entry's bag less the ramp of _bag_arrays.py, which rises by `rise` after each `run`
// entries. Those after the last bag count as the next one's.
JZCH_EXPORT void jzch_drift(const int32_t* lengths, int64_t bags, int64_t size, int64_t run,
                            int64_t rise, int32_t* drift) {
  int64_t bag = 0;
  int64_t ramp = 0;
  int64_t bag_end = bags > 0 ? lengths[0] : size;
  int64_t run_end = run;
  for (int64_t entry = 0; entry < size;) {
    while (entry == bag_end) bag_end = ++bag < bags ? bag_end + lengths[bag] : size;
    if (entry == run_end) {
      ramp += rise;
      run_end += run;
    }
    const int64_t end = std::min({bag_end, run_end, size});
    const auto value = static_cast<int32_t>(bag - ramp);
    // Whole strides are a few wide stores. What they write past the end is written again later.
    for (; entry < end && entry + kStride <= size; entry += kStride) {
      std::fill_n(drift + entry, kStride, value);
    }
    for (; entry < end; ++entry) drift[entry] = value;
    entry = end;
  }
}

// Writes the rows that jzch/_inputs/_row_layout.py describes.
JZCH_EXPORT void jzch_pack_batch(const Column* columns, int64_t count, int64_t rows, int64_t width,
                                 int64_t presence_at, int64_t presence_end, int64_t links_at,
                                 uint32_t* words) {
  const int64_t tile_rows = std::max<int64_t>(kTileWords / width, 16);
  int64_t most_slots = 0;
  bool jagged = false;
  for (int64_t i = 0; i < count; ++i) {
    if (columns[i].lengths) jagged = true, most_slots = std::max(most_slots, columns[i].slots);
  }
  std::vector<uint32_t> owners(std::min(tile_rows, rows) * most_slots + kOwnersAtOnce);
  std::vector<Cursor> cursors(count);
  uint64_t checksum = 0;
  for (int64_t first = 0; first < rows; first += tile_rows) {
    const Tile tile{words, width, first, std::min(first + tile_rows, rows)};
    for (int64_t row = first; row < tile.end; ++row) tile.Row(row)[width - 1] = 0;
    for (int64_t at = presence_at; at < presence_end; ++at) {
      for (int64_t row = first; row < tile.end; ++row) tile.Row(row)[at] = ~0U;
    }
    const Tile next{words, width, tile.end, std::min(tile.end + tile_rows, rows)};
    const int64_t share = 4 * width * (next.end - next.first) / count;
    for (int64_t i = 0, copied = 0; i < count; ++i) {
      const Column& column = columns[i];
      PrefetchColumn(column, next);
      PrefetchRun(next.Row(next.first), i * share, (i + 1) * share);
      if (i == copied) copied += kCopyNextIds[column.type](&column, count - i, tile);
      if (column.lengths) cursors[i] = WriteBags(column, tile, rows, cursors[i], owners.data());
      if (column.present != nullptr) ClearMissing(column, tile, presence_at);
    }
    if (!jagged) continue;
    for (int64_t row = first; row < tile.end; ++row) {
      uint32_t* links = tile.Row(row) + links_at;
      links[0] = row, links[1] = rows - 1 - row, links[2] = 0;
    }
    checksum = Checksum(tile.Row(first), (tile.end - first) * width, checksum);
  }
  if (!jagged) return;
  for (int64_t row = 0; row < rows; ++row) words[row * width + links_at + 2] = checksum >> 32;
}
