#include "cpu/partition.h"

#include <algorithm>
#include <utility>

#include "cpu/divisor.h"

namespace jzch::cpu {
namespace {

constexpr int32_t kUnplaced = -2;  // The segment of a present entry, until its real one is known.

// Chooses the number of pieces. A piece should be small enough for its entries to fit the cache. It
// should also have several entries for each segment, since it keeps a count for every segment.
int64_t CountPieces(int64_t threads, int64_t size, int64_t segments) {
  const int64_t pieces = CeilDiv(size, Max<int64_t>(8192, 8 * segments));
  if (pieces < threads) return Min(threads, CeilDiv(size, Max<int64_t>(2048, segments)));
  return pieces - pieces % threads;
}

}  // namespace

Partition::Partition(const Router& router, const Batch& batch, const Table* table,
                     bool trusts_hints, int64_t threads)
    : router_(router),
      batch_(batch),
      table_(table),
      trusts_hints_(trusts_hints),
      pieces_(CountPieces(threads, batch.size, router.segments)),
      stride_(router.segments + 17),  // Keeps the pieces' counts on separate cache lines.
      entries_(batch.size),
      starts_(pieces_ * stride_) {}

// Gives missing entries the segment kNone. An entry whose hint is in range gets that row and its
// segment, unchecked. All others are left kUnplaced.
void Partition::PlaceByHint(int32_t first, int32_t count, Places places) const {
  const Batch batch = batch_;
  const Router router = router_;
  int32_t *segments = places.segments, *rows = places.rows;
  for (int64_t i = 0; i < count; ++i) {
    segments[i] = router.Has(batch.table_ids[first + i]) ? kUnplaced : kNone;
  }
  for (int64_t i = 0; batch.bag_ids != nullptr && i < count; ++i) {
    segments[i] = batch.bag_id(first + i) == kNone ? kNone : segments[i];
  }
  if (batch.hints == nullptr) {
    std::fill_n(rows, count, kNone);
    return;
  }
  const Divisor each(table_->rows);
  const uint32_t all_rows = table_->segments * table_->rows;
  JZCH_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    const int32_t hint = batch.hints[first + i];
    const bool is_row = (static_cast<uint32_t>(hint) < all_rows) & (segments[i] != kNone);
    const int32_t segment = each.Into(hint), before = segments[i];
    rows[i] = is_row ? hint : kNone;
    segments[i] = is_row ? segment : before;
  }
}

// Sets the entries whose hints are wrong back to kUnplaced. This is IsRowOf, for a block.
void Partition::CheckHints(int32_t first, int32_t count, Places places, Finder& finder) const {
  const Batch batch = batch_;
  const Slot* slots = table_->slots;
  int32_t *segments = places.segments, *rows = places.rows;
  for (int64_t i = 0; i < count; ++i) Prefetch(&slots[Max(rows[i], 0)]);
  for (int64_t i = 0; i < count; ++i) finder.ids[i] = batch.id(first + i);
  finder.Route(router_, batch.table_ids + first, count);
  for (int64_t i = 0; i < count; ++i) {
    if (rows[i] == kNone) continue;
    const bool is_right = segments[i] == finder.segments[i] && Holds(slots[rows[i]], finder.ids[i]);
    if (__builtin_expect(!is_right, 0)) segments[i] = kUnplaced;
  }
}

// Hashes the entries that are still kUnplaced, and finds their segments and rows.
void Partition::PlaceByHash(int32_t first, int32_t count, Places places, Finder& finder) const {
  const Batch batch = batch_;
  int32_t size = 0;
  for (int64_t i = 0; i < count; ++i) size += places.segments[i] == kUnplaced ? 1 : 0;
  if (size == 0) return;
  const auto place = [&](auto entry_of) {
    int32_t table_ids[Finder::kBlock];
    table_ids[0] = kNone;  // GCC cannot see that the loop sets it.
    for (int64_t k = 0; k < size; ++k) {
      finder.ids[k] = batch.id(first + entry_of(k));
      table_ids[k] = batch.table_ids[first + entry_of(k)];
    }
    finder.Route(router_, table_ids, size);
    for (int64_t k = 0; k < size; ++k) places.segments[entry_of(k)] = finder.segments[k];
    if (table_ == nullptr) return;
    finder.FindAll(*table_, size);
    for (int64_t k = 0; k < size; ++k) places.rows[entry_of(k)] = finder.rows[k];
  };
  if (size == count) return place([](int64_t k) { return k; });
  int32_t open[Finder::kBlock];
  for (int32_t i = 0, k = 0; k < size; ++i) {
    open[k] = i;
    k += places.segments[i] == kUnplaced ? 1 : 0;
  }
  place([&](int64_t k) -> int64_t { return open[k]; });
}

// Finds the segments and rows of a piece's entries, and sorts them by segment with a counting sort.
void Partition::SortPiece(int64_t piece) const {
  const Batch batch = batch_;
  const auto begin = static_cast<int32_t>(batch.size * piece / pieces_);
  const auto size = static_cast<int32_t>(batch.size * (piece + 1) / pieces_) - begin;
  const Scratch<int32_t> words(size_t{2} * size);
  int32_t *segments = words.data(), *rows = segments + size;
  // `next` has each segment's count, and then its write cursor. A cursor ends at the start of the
  // following segment, so offsetting the array by one leaves the starts in place.
  int32_t* next = starts(piece) + 1;
  std::fill_n(next + kNone, router_.segments + 1, 0);

  Entry* out = entries_.data();
  Finder finder;
  for (int64_t done = 0; done < size; done += Finder::kBlock) {
    const auto first = static_cast<int32_t>(begin + done);
    const auto count = static_cast<int32_t>(Min<int64_t>(Finder::kBlock, size - done));
    const Places places{segments + done, rows + done};
    PlaceByHint(first, count, places);
    if (batch.hints != nullptr && !trusts_hints_) CheckHints(first, count, places, finder);
    PlaceByHash(first, count, places, finder);
    // Prefetch the output while counting, or each scattered store below would wait for its line.
    constexpr int64_t kInLine = 64 / sizeof(Entry);
    int64_t i = 0;
    for (; i + kInLine <= count; i += kInLine) {
      Prefetch(out + first + i);
      for (int64_t k = 0; k < kInLine; ++k) ++next[places.segments[i + k]];
    }
    for (; i < count; ++i) ++next[places.segments[i]];
  }
  int32_t total = next[-1] = begin;
  for (int32_t segment = 0, end = router_.segments; segment < end; ++segment) {
    total += std::exchange(next[segment], total);
  }
  const Divisor length(Max(batch.length, 1));
  for (int32_t i = 0; i < size; ++i) {
    if (segments[i] == kNone) continue;
    const int32_t entry = begin + i;
    const int32_t bag = batch.bag_ids != nullptr ? batch.bag_ids[entry] : length.Into(entry);
    out[next[segments[i]]++] = {rows[i], entry, bag, batch.scale(entry)};
  }
}

void Partition::SortAll(const Workers& workers, const std::vector<const Partition*>& partitions) {
  std::vector<std::pair<const Partition*, int64_t>> tasks;
  int64_t work = 0;
  for (const Partition* each : partitions) {
    for (int64_t piece = 0; piece < each->pieces_; ++piece) tasks.emplace_back(each, piece);
    work += each->batch_.size;
  }
  ParallelFor(workers, static_cast<int64_t>(tasks.size()), work,
              [&](int64_t task) { tasks[task].first->SortPiece(tasks[task].second); });
}

}  // namespace jzch::cpu
