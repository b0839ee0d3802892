// The first stage of a write or a merge: it finds the rows of a batch's entries, and sorts the
// entries into segments. It keeps batch order within a segment, so no sum depends on the number of
// threads. It only reads the table.
#pragma once

#include <vector>

#include "common/calls.h"
#include "cpu/finder.h"
#include "cpu/memory.h"
#include "cpu/workers.h"

namespace jzch::cpu {

struct Entry {
  int32_t row;       // The id's row in the index, or kNone.
  int32_t position;  // The entry's index in the batch.
  int32_t bag;
  float scale;
};

// A batch's present entries, sorted by segment. The batch is cut into pieces, and a task sorts each
// piece by itself. So a segment's entries are one slice of each piece.
class Partition {
 public:
  // `table` is null for a merge. Then no id has a row, and the batch must have no hints.
  Partition(const Router& router, const Batch& batch, const Table* table, bool trusts_hints,
            int64_t threads);

  // Sorts all these partitions in one parallel job. Their entries cannot be read before this.
  static void SortAll(const Workers& workers, const std::vector<const Partition*>& partitions);

  const Router& router() const { return router_; }
  const Batch& batch() const { return batch_; }
  int32_t rows() const { return table_ != nullptr ? table_->rows : 0; }

  int32_t size(int64_t segment) const {
    int32_t size = 0;
    ForEachSlice(segment, [&](const Entry* /*first*/, int32_t count) { size += count; });
    return size;
  }

  // Calls visit(first, count) for each slice of a segment's entries, in batch order.
  template <class Visit>
  void ForEachSlice(int64_t segment, Visit visit) const {
    for (int64_t piece = 0; piece < pieces_; ++piece) {
      const int32_t* start = starts(piece) + segment;
      visit(&entries_[start[0]], start[1] - start[0]);
    }
  }

 private:
  // The segment and row of each entry of a block. A missing entry has the segment kNone.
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
