// Divides a lookup's features among its tasks.
#pragma once

#include <vector>

#include "common/features.h"
#include "common/small_vector.h"

namespace jzch::cpu {

constexpr int64_t kIdsPerRead = 2048;

// A range of a feature's bags, and of their entries. Even if the bag ids are corrupt, each bag and
// each entry is in exactly one piece.
struct Piece {
  const Feature* feature;
  int32_t first_bag, end_bag;
  int32_t begin, end;
  BagChecksum checksum;  // The terms of its bags and entries, once it has been read.
};

// The pieces of all the features, in order of stack and then of entry. A task is a run of them with
// about kIdsPerRead entries in all.
class Pieces {
 public:
  Pieces(const std::vector<Feature>& features, const Inputs& inputs);

  int64_t work() const { return work_; }
  int64_t tasks() const { return static_cast<int64_t>(firsts_.size()) - 1; }

  // Returns a task's first piece. The task's pieces end at first(task + 1).
  Piece* first(int64_t task) { return pieces_.begin() + firsts_[task]; }

  // The features whose checksums do not cancel, once all the pieces have been read.
  std::vector<const Feature*> NotIntact() const;

 private:
  SmallVector<Piece> pieces_;
  SmallVector<size_t> firsts_;
  int64_t work_ = 0;
};

}  // namespace jzch::cpu
