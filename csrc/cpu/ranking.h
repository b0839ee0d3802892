// Keeps the best ids that a search has found so far for one query.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "common/calls.h"

namespace jzch::cpu {

// A better candidate compares as less. NaN comes first, then higher scores, and the lower id wins a
// tie.
struct Candidate {
  uint32_t rank;
  uint64_t id;

  static Candidate Of(float score, uint64_t id) {
    return {std::isnan(score) ? 0 : Flip(BitCast<uint32_t>(score + 0.0F)), id};
  }

  float score() const { return BitCast<float>(Flip(rank)); }

  bool operator<(const Candidate& other) const {
    return rank != other.rank ? rank < other.rank : id < other.id;
  }

 private:
  static uint32_t Flip(uint32_t bits) { return bits >> 31 != 0 ? bits : bits ^ INT32_MAX; }
};

// Each query's ids to leave out, sorted.
class Exclusions {
 public:
  struct Ids {
    const uint64_t *first, *end;
  };

  explicit Exclusions(const Batch& batch) : starts_(batch.bags + size_t{2}) {
    const auto for_each = [&](auto visit) {
      for (int32_t entry = 0; entry < batch.size; ++entry) {
        const int32_t bag = batch.table_ids[entry] >= 0 ? batch.bag_id(entry) : kNone;
        if (bag != kNone) visit(size_t{1} * bag, batch.id(entry));
      }
    };
    for_each([&](size_t bag, uint64_t /*id*/) { ++starts_[bag + 2]; });
    for (size_t i = 1; i < starts_.size(); ++i) starts_[i] += starts_[i - 1];
    ids_.resize(starts_.back());
    for_each([&](size_t bag, uint64_t id) { ids_[starts_[bag + 1]++] = id; });
    for (int32_t bag = 0; bag < batch.bags; ++bag) {
      std::sort(ids_.data() + starts_[bag], ids_.data() + starts_[bag + 1]);
    }
  }

  Ids of(int64_t query) const {
    return {ids_.data() + starts_[query], ids_.data() + starts_[query + 1]};
  }

 private:
  std::vector<int32_t> starts_;
  std::vector<uint64_t> ids_;
};

// The best `limit` candidates so far, as a heap with the worst on top, in the caller's memory.
class Ranking {
 public:
  Ranking(Candidate* room, int64_t limit, Exclusions::Ids excluded)
      : heap_(room), limit_(limit), excluded_(excluded) {}

  int64_t size() const { return size_; }

  // Adds an id if it is among the best and is not excluded. Returns the score below which no id can
  // enter any more.
  __attribute__((noinline)) float Offer(float score, uint64_t id) {
    const Candidate candidate = Candidate::Of(score, id);
    const bool is_better = size_ < limit_ || candidate < heap_[0];
    if (is_better && !std::binary_search(excluded_.first, excluded_.end, id)) {
      if (size_ == limit_) std::pop_heap(heap_, heap_ + size_--);
      heap_[size_++] = candidate;
      std::push_heap(heap_, heap_ + size_);
    }
    return size_ < limit_ ? -INFINITY : heap_[0].score();
  }

  // Copies the candidates to `to`, and returns the end of the copy. The destination may overlap the
  // heap, provided that it does not start after it.
  Candidate* MoveTo(Candidate* to) const {
    return to == heap_ ? to + size_ : std::copy(heap_, heap_ + size_, to);
  }

 private:
  Candidate* heap_;
  int64_t limit_;
  Exclusions::Ids excluded_;
  int64_t size_ = 0;
};

}  // namespace jzch::cpu
