// Packs the columns of a jzch.batch into its one array, in one pass. It fills a tile of rows at a
// time, column by column, so that the rows stay in the cache. jzch/_inputs/_row_layout.py describes
// the rows, and jzch/ffi/_id_arrays.py gives the preconditions.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "common/features.h"
#include "cpu/memory.h"

namespace {

constexpr int64_t kStride = 16;  // The words that Checksum adds in one round.
constexpr int64_t kLineBytes = 64;
constexpr int64_t kBagIdsAtOnce = 32;
constexpr int64_t kTileWords = 8192, kLeastTileRows = 32;

enum IdType : int64_t { kInt64, kInt32, kUint32 };

// A feature of jzch.batch: its arrays, and then its Offsets of jzch/_inputs/_row_layout.py.
struct Column {
  const char* values;
  int64_t row_bytes;
  IdType type;
  int64_t size;
  const bool* present;     // Null if every id is present.
  const int64_t* lengths;  // Null unless the feature is jagged.
  const float* weights;
  int64_t slots, ids_at, bag_ids_at, weights_at, bag_at;

  int64_t IdsInRow(int64_t row) const { return std::clamp<int64_t>(size - row * slots, 0, slots); }
  int64_t FullRows() const { return slots > 0 ? size / slots : 0; }
};

// Rows that stay in the cache while each column writes its part of them.
struct Tile {
  uint32_t* words;
  int64_t width, first, end;

  uint32_t* Row(int64_t row) const { return words + row * width; }
  int64_t Rows() const { return end - first; }
  Tile Part(int64_t from, int64_t to) const { return {words, width, from, to}; }
};

// How far the rows so far have got through a jagged column.
struct Cursor {
  int64_t start = 0;  // The entry at which the next row's bag starts.
  int64_t bag = -1;   // The last bag that has an entry in those rows.
  int64_t bag_end = 0;
};

template <class T>
uint64_t LoadId(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return static_cast<uint64_t>(value);
}

// The hardware prefetcher cannot follow so many short runs. So each read and write prefetches the
// same place in the next tile, which spreads the cache misses over the work.
void PrefetchAt(const void* place, int64_t offset) {
  jzch::cpu::Prefetch(static_cast<const char*>(place) + offset);
}

// The source of a copy: a run of items for each row of a tile. Each run becomes `words` words, at
// the word `at` of its row.
struct Runs {
  const char* first;
  int64_t row_bytes, words, at;
};

// Calls copy(from, to) for each row's run. The arguments are passed by value, so that the compiler
// knows that no store can alias them.
template <class Copy>
void CopyEach(const Runs runs, const Tile tile, const Copy copy) {
  const int64_t rows = tile.Rows(), bytes = 4 * runs.words;
  const char* from = runs.first;
  char* to = reinterpret_cast<char*>(tile.Row(tile.first) + runs.at);
  for (int64_t row = 0; row < rows; ++row, from += runs.row_bytes, to += 4 * tile.width) {
    copy(from, to);
    PrefetchAt(from, rows * runs.row_bytes);
    PrefetchAt(to, rows * 4 * tile.width);
    for (int64_t line = kLineBytes; line < bytes; line += kLineBytes) {
      PrefetchAt(from, rows * runs.row_bytes + line);
      PrefetchAt(to, rows * 4 * tile.width + line);
    }
  }
}

// Copies runs of at least kSize bytes. Most are too short to be worth a call of memcpy, so they
// take two moves of a fixed size, which may overlap.
template <int64_t kSize = 4>
void CopyWords(const Runs& runs, const Tile& tile) {
  const int64_t bytes = 4 * runs.words;
  if constexpr (kSize > 128) {
    CopyEach(runs, tile, [=](const char* from, char* to) { std::memcpy(to, from, bytes); });
  } else if (bytes == kSize) {
    CopyEach(runs, tile, [](const char* from, char* to) { std::memcpy(to, from, kSize); });
  } else if (bytes < 2 * kSize) {
    CopyEach(runs, tile, [rest = bytes - kSize](const char* from, char* to) {
      std::memcpy(to, from, kSize);
      std::memcpy(to + rest, from + rest, kSize);
    });
  } else {
    CopyWords<2 * kSize>(runs, tile);
  }
}

// Copies items of type T, or widens them to ids if T is an integer of 32 bits.
template <class T>
void CopyRuns(const Runs& runs, const Tile& tile) {
  if (runs.words == 0 || tile.Rows() == 0) return;
  if constexpr (std::is_integral_v<T> && sizeof(T) == 4) {
    CopyEach(runs, tile,
             [count = runs.words / 2](const char* __restrict from, char* __restrict to) {
               for (int64_t i = 0; i < count; ++i) {
                 const uint64_t id = LoadId<T>(from + 4 * i);
                 std::memcpy(to + 8 * i, &id, sizeof(id));
               }
             });
  } else {
    CopyWords(runs, tile);
  }
}

// Copies a column's ids, or its weights if T is float, to the word `at` of the rows. Padding is 0.
template <class T>
void CopyItems(const Column& column, const void* items, int64_t row_bytes, const Tile tile,
               int64_t at) {
  constexpr int64_t kWords = std::is_integral_v<T> ? 2 : 1;
  const auto copy = [&](const Tile part, int64_t count) {
    const char* first = static_cast<const char*>(items) + part.first * row_bytes;
    CopyRuns<T>({first, row_bytes, kWords * count, at}, part);
  };
  const int64_t full = std::clamp(column.FullRows(), tile.first, tile.end);
  copy(tile.Part(tile.first, full), column.slots);
  if (full == tile.end) return;
  for (int64_t row = full; row < tile.end; ++row) {
    std::fill_n(tile.Row(row) + at, kWords * column.slots, 0U);
    PrefetchAt(tile.Row(row) + at, tile.Rows() * 4 * tile.width);
  }
  copy(tile.Part(full, full + 1), column.IdsInRow(full));
}

// Copies four columns that each have one id in a row, in adjacent slots. This takes half as many
// stores as copying them one by one.
template <class T>
void CopyFourIds(const Column* columns, const Tile tile) {
  using Pair = uint64_t __attribute__((vector_size(16)));
  const Column own[] = {columns[0], columns[1], columns[2], columns[3]};
  for (const Column& column : own) {
    if (column.row_bytes > 8) continue;  // The columns of a matrix share their cache lines.
    const int64_t end = (tile.end + tile.Rows()) * column.row_bytes;
    for (int64_t at = tile.end * column.row_bytes; at < end; at += kLineBytes) {
      PrefetchAt(column.values, at);
    }
  }
  for (int64_t row = tile.first; row < tile.end; ++row) {
    const auto id = [&](int i) { return LoadId<T>(own[i].values + row * own[i].row_bytes); };
    const Pair first{id(0), id(1)}, second{id(2), id(3)};
    std::memcpy(tile.Row(row) + own->ids_at, &first, sizeof(Pair));
    std::memcpy(tile.Row(row) + own->ids_at + 4, &second, sizeof(Pair));
    PrefetchAt(tile.Row(row) + own->ids_at, tile.Rows() * tile.width * 4);
  }
}

// Copies the ids of the first column, or of the first four. Returns the number of columns copied.
template <class T>
int64_t CopyNextIds(const Column* columns, int64_t count, const Tile tile) {
  const auto has_one_id = [&](const Column& column) {
    return column.slots == 1 && !column.lengths && column.type == columns->type;
  };
  if (count >= 4 && std::all_of(columns, columns + 4, has_one_id)) {
    CopyFourIds<T>(columns, tile);
    return 4;
  }
  CopyItems<T>(*columns, columns->values, columns->row_bytes, tile, columns->ids_at);
  return 1;
}

int64_t CopyNextIdsOfAnyType(const Column* columns, int64_t count, const Tile tile) {
  if (columns->type == kInt32) return CopyNextIds<int32_t>(columns, count, tile);
  if (columns->type == kUint32) return CopyNextIds<uint32_t>(columns, count, tile);
  return CopyNextIds<uint64_t>(columns, count, tile);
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
        words[column.bag_ids_at + i] ^= missing * jzch::kPresentBit;
      } else {
        words[presence_at + slot / 32] ^= missing << slot % 32;
      }
    }
  }
}

// Writes a jagged column's bag ids, weights and per-bag words for one tile, and returns the
// advanced cursor. `bag_ids` is scratch memory, with room for the tile's slots and kBagIdsAtOnce
// more.
Cursor WriteBags(const Column column, const Tile tile, int64_t bags, Cursor at, uint32_t* bag_ids) {
  const int64_t first = tile.first * column.slots, end = tile.end * column.slots;
  const int64_t padding = std::clamp(column.size, first, end);
  for (int64_t entry = first; entry < padding; at.bag_end += column.lengths[++at.bag]) {
    // Each round writes a fixed number of bag ids. Most bags take one round, even empty ones, so
    // the branch is predictable. The next bag overwrites the excess.
    const int64_t stop = std::min(at.bag_end, padding);
    do {
      std::fill_n(bag_ids + (entry - first), kBagIdsAtOnce,
                  static_cast<uint32_t>(at.bag) | jzch::kPresentBit);
    } while ((entry += kBagIdsAtOnce) < stop);
    entry = stop;
    if (entry == padding) break;
  }
  std::fill(bag_ids + (padding - first), bag_ids + (end - first), static_cast<uint32_t>(bags));

  CopyWords({reinterpret_cast<char*>(bag_ids), 4 * column.slots, column.slots, column.bag_ids_at},
            tile);
  if (column.weights) {
    CopyItems<float>(column, column.weights, 4 * column.slots, tile, column.weights_at);
  }
  for (int64_t row = tile.first; row < tile.end; ++row) {
    uint32_t* words = tile.Row(row);
    PrefetchAt(column.lengths + row, tile.Rows() * 16);  // The bag ids may be a tile ahead.
    const int64_t length = column.lengths[row];
    const bool* present = column.present ? column.present + at.start : nullptr;
    words[column.bag_at] = at.start;
    words[column.bag_at + 1] = length;
    words[column.bag_at + 2] = present ? std::count(present, present + length, true) : length;
    at.start += length;
  }
  return at;
}

// A Fletcher checksum in SIMD lanes. Unlike a plain sum, it depends on the order of the words.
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

// Whether no length is negative and they sum to `size`. Both `size` and `bags` must be below 2^31.
JZCH_EXPORT bool jzch_lengths_fit(const uint64_t* lengths, int64_t bags, uint64_t size) {
  uint64_t sum = 0, bits = 0;
  for (int64_t bag = 0; bag < bags; ++bag) sum += lengths[bag], bits |= lengths[bag];
  return bits >> 31 == 0 && sum == size;
}

// Writes the rows that jzch/_inputs/_row_layout.py describes. Each copy is too short to be worth a
// function call, so everything is inlined.
JZCH_EXPORT __attribute__((flatten)) void jzch_pack_batch(const Column* columns, int64_t count,
                                                          int64_t rows, int64_t width,
                                                          int64_t presence_at, int64_t presence_end,
                                                          int64_t links_at, uint32_t* words) {
  const int64_t tile_rows = std::max<int64_t>(kTileWords / width, kLeastTileRows);
  int64_t most_slots = 0;
  bool jagged = false;
  for (int64_t i = 0; i < count; ++i) {
    if (columns[i].lengths) jagged = true, most_slots = std::max(most_slots, columns[i].slots);
  }
  std::vector<uint32_t> bag_ids(std::min(tile_rows, rows) * most_slots + kBagIdsAtOnce);
  std::vector<Cursor> cursors(count);
  uint64_t checksum = 0;
  for (int64_t first = 0; first < rows; first += tile_rows) {
    const Tile tile{words, width, first, std::min(first + tile_rows, rows)};
    for (int64_t row = first; row < tile.end; ++row) tile.Row(row)[width - 1] = 0;
    for (int64_t at = presence_at; at < presence_end; ++at) {
      for (int64_t row = first; row < tile.end; ++row) tile.Row(row)[at] = ~0U;
    }
    for (int64_t i = 0, copied = 0; i < count; ++i) {
      const Column& column = columns[i];
      if (i == copied) copied += CopyNextIdsOfAnyType(&column, count - i, tile);
      if (column.lengths) cursors[i] = WriteBags(column, tile, rows, cursors[i], bag_ids.data());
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
