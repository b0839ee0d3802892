#include "cpu/partition.h"

#include <algorithm>
#include <utility>

#include "cpu/routes.h"

namespace jzch::cpu {

namespace {

// A piece's entries fit the cache, and are several to a segment, since each piece has all the
// counts.
int64_t CountPieces(const Workers& workers, int64_t size, int64_t segments) {
  const int64_t pieces = Max<int64_t>(1, size / Max<int64_t>(8192, 8 * segments));
  return pieces > workers.threads ? pieces - pieces % workers.threads : pieces;
}

}  // namespace

// A counting sort.
void Partition::SortPiece(int64_t piece) const {
  const Batch batch = batch_;
  const int32_t count = router_.segments;
  const auto begin = static_cast<int32_t>(batch.size * piece / pieces_);
  const auto end = static_cast<int32_t>(batch.size * (piece + 1) / pieces_);
  const Scratch<int32_t> segments(end - begin);
  // Once the entries are placed, each segment's next place is the start of the one after it.
  int32_t* next = starts(piece) + 1;
  std::fill_n(next + kNone, count + 1, 0);

  Entry* out = entries_.data();
  constexpr int32_t kBlock = 128;
  for (int64_t first = begin; first < end; first += kBlock) {
    const auto size = static_cast<int32_t>(Min<int64_t>(kBlock, end - first));
    uint64_t hashes[kBlock];
    int32_t* own = &segments[first - begin];
    RouteAll(router_, batch, first, size, hashes, own);
    for (int32_t i = 0; batch.owners != nullptr && i < size; ++i) {
      own[i] = batch.owner(first + i) == kNone ? kNone : own[i];
    }
    for (int32_t i = 0; i < size; ++i) {
      Prefetch(out + first + i);  // The scattered stores would each wait for their line.
      ++next[own[i]];
    }
  }
  int32_t total = next[-1] = begin;
  for (int32_t segment = 0; segment < count; ++segment) {
    total += std::exchange(next[segment], total);
  }
  for (int32_t i = begin; i < end; ++i) {
    const int32_t segment = segments[i - begin];
    if (segment == kNone) continue;
    out[next[segment]++] = {batch.id(i), batch.hint(i), i, batch.owner(i), batch.scale(i)};
  }
}

Partition::Partition(const Workers& workers, const Router& router, const Batch& batch)
    : router_(router),
      batch_(batch),
      pieces_(CountPieces(workers, batch.size, router.segments)),
      stride_(router.segments + 17),  // Keeps the pieces' counts on separate cache lines.
      entries_(batch.size),
      starts_(pieces_ * stride_) {
  ParallelFor(workers, pieces_, batch.size, [&](int64_t piece) { SortPiece(piece); });
}

}  // namespace jzch::cpu
