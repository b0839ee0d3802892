// Finds the rows of a batch's entries, and sorts them into segments. It keeps batch order, so a sum
// does not depend on the threads. It only reads the table.
#pragma once

#include <vector>

#include "common/calls.h"
#include "cpu/finder.h"
#include "cpu/memory.h"
#include "cpu/workers.h"

namespace jzch::cpu {

struct Entry {
  int32_t row;       // As the index has it, or kNone.
  int32_t position;  // In the batch.
  int32_t bag;
  float scale;
};

// A batch's entries, less the missing ones. Each piece of the batch is sorted by itself, so a
// segment has a stretch of entries in each.
class Partition {
 public:
  // With no table, no id has a row, and the batch has no hints.
  Partition(const Router& router, const Batch& batch, const Table* table, bool trusts_hints,
            int64_t threads);

  // Sorts them all, in one job. That comes before any other use.
  static void SortAll(const Workers& workers, const std::vector<const Partition*>& partitions);

  const Router& router() const { return router_; }
  const Batch& batch() const { return batch_; }
  int32_t rows() const { return table_ != nullptr ? table_->rows : 0; }

  int32_t size(int64_t segment) const {
    int32_t size = 0;
    ForEachSlice(segment, [&](const Entry* /*first*/, int32_t count) { size += count; });
    return size;
  }

  // Calls visit(first, count) for each of a segment's.
  template <class Visit>
  void ForEachSlice(int64_t segment, Visit visit) const {
    for (int64_t piece = 0; piece < pieces_; ++piece) {
      const int32_t* start = starts(piece) + segment;
      visit(&entries_[start[0]], start[1] - start[0]);
    }
  }

 private:
  // Where a block of entries go. One that is missing has the segment kNone.
  struct Places {
    int32_t *segments, *rows;
  };

  int32_t* starts(int64_t piece) const { return starts_.data() + piece * stride_; }
  void SortPiece(int64_t piece) const;
  void PlaceByHint(int32_t first, int32_t count, Places places) const;
  void CheckHints(int32_t first, int32_t count, Places places, Finder& finder) const;
  void PlaceByHash(int32_t first, int32_t count, Places places, Finder& finder) const;

  Router router_;
  Batch batch_;
  const Table* table_;
  bool trusts_hints_;
  int64_t pieces_, stride_;
  Scratch<Entry> entries_;
  Scratch<int32_t> starts_;
};

}  // namespace jzch::cpu
