// Sorts a batch into segments, and a segment's entries into groups of equal ids. Both keep batch
// order, so a group's sum does not depend on the threads.
#pragma once

#include "common/calls.h"
#include "cpu/memory.h"
#include "cpu/rows.h"
#include "cpu/workers.h"

namespace jzch::cpu {

struct Entry {
  uint64_t id;
  int32_t position;  // In the batch.
  int32_t bag;
};

// A batch's entries by segment, less the missing ones. Valid until its thread makes the next.
class Partition {
 public:
  Partition(const Workers& workers, const Router& router, const Batch& batch);

  const Router& router() const { return router_; }
  const Batch& batch() const { return batch_; }
  const Entry* entries(int64_t segment) const { return entries_ + starts_[segment]; }
  int32_t size(int64_t segment) const { return starts_[segment + 1] - starts_[segment]; }

 private:
  Router router_;
  Batch batch_;
  Entry* entries_;
  int32_t* starts_;
};

// One distinct id.
struct Group {
  uint64_t id, hash;
  int32_t first, size;  // Its terms.
  int32_t row;          // A hint, until the caller fills in this and the next.
  bool admitted;
};

// A segment's distinct ids, by first appearance. Valid until its thread makes the next.
class Groups {
 public:
  // `values` has a row of `width` for each bag.
  Groups(const Partition& partition, int64_t segment, const float* values, int32_t width);

  int32_t size() const { return size_; }
  Group& operator[](int64_t i) const { return groups_[i]; }
  Group* begin() const { return groups_; }
  Group* end() const { return groups_ + size_; }

  int32_t member() const { return member_; }
  int32_t group_of(int32_t entry) const { return group_of_[entry]; }
  const Term<float>* terms(const Group& group) const { return terms_ + group.first; }

  // Writes the sum of the group's terms to `sum`. `part` is working room of the same width.
  void Sum(const Group& group, int32_t width, float* sum, float* part) const {
    for (int32_t done = 0; done < group.size;) {
      const int32_t count = Min(kChunk, group.size - done);
      SumTerms(terms(group) + done, count, width, false, done == 0 ? sum : part);
      for (int32_t i = 0; done > 0 && i < width; ++i) sum[i] += part[i];
      done += count;
    }
  }

 private:
  Group* groups_;
  Term<float>* terms_;
  int32_t* group_of_;
  int32_t size_ = 0;
  int32_t member_ = 0;
};

// Sorts groups by hash, which is the order that all backends and meshes agree on.
void SortByHash(Group** begin, Group** end);

}  // namespace jzch::cpu
