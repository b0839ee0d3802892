// Sorts a batch into segments. It keeps batch order, so a sum does not depend on the threads.
#pragma once

#include "common/calls.h"
#include "cpu/memory.h"
#include "cpu/workers.h"

namespace jzch::cpu {

struct Entry {
  uint64_t id;
  int32_t hint;
  int32_t position;  // In the batch.
  int32_t bag;
  float scale;
};

// A batch's entries, less the missing ones. Each piece of the batch is sorted by itself, so a
// segment has a stretch of `entries` in each.
class Partition {
 public:
  Partition(const Workers& workers, const Router& router, const Batch& batch);

  const Router& router() const { return router_; }
  const Batch& batch() const { return batch_; }
  const Entry* entries() const { return entries_.data(); }

  int32_t size(int64_t segment) const {
    int32_t size = 0;
    for (int64_t piece = 0; piece < pieces_; ++piece) {
      size += starts(piece)[segment + 1] - starts(piece)[segment];
    }
    return size;
  }

  // Calls visit(i) for the place in `entries` of each of a segment's.
  template <class Visit>
  void ForEach(int64_t segment, Visit visit) const {
    for (int64_t piece = 0; piece < pieces_; ++piece) {
      const int32_t end = starts(piece)[segment + 1];
      for (int32_t i = starts(piece)[segment]; i < end; ++i) visit(i);
    }
  }

 private:
  int32_t* starts(int64_t piece) const { return starts_.data() + piece * stride_; }
  void SortPiece(int64_t piece) const;

  Router router_;
  Batch batch_;
  int64_t pieces_, stride_;
  Scratch<Entry> entries_;
  Scratch<int32_t> starts_;
};

}  // namespace jzch::cpu
