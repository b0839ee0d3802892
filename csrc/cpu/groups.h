// Sorts a batch into segments, and a segment's entries into groups of equal ids. Both keep batch
// order, so a group's sum does not depend on the threads.
#pragma once

#include "common/calls.h"
#include "cpu/memory.h"
#include "cpu/rows.h"
#include "cpu/workers.h"

namespace jzch::cpu {

// A bag's value, scaled: one term of an id's gradient.
struct Term {
  int32_t bag;
  float scale;
};

struct Entry {
  uint64_t hash;
  int32_t position;  // In the batch.
  Term term;
};

// A batch's entries by segment, less the missing ones. Valid until its thread makes the next.
class Partition {
 public:
  Partition(const Workers& workers, const Router& router, const Batch& batch);

  const Entry* entries(int64_t segment) const { return entries_ + starts_[segment]; }
  int32_t size(int64_t segment) const { return starts_[segment + 1] - starts_[segment]; }

 private:
  Entry* entries_;
  int32_t* starts_;
};

// One distinct id.
struct Group {
  uint64_t hash;
  int32_t position;     // Of its first entry in the batch.
  int32_t first, size;  // Its terms.
  int32_t row;          // This and the next are for the caller to fill in.
  bool admitted;
};

// A segment's distinct ids, by first appearance. Valid until its thread makes the next.
class Groups {
 public:
  Groups(const Entry* entries, int32_t size);

  int32_t size() const { return size_; }
  Group& operator[](int64_t i) const { return groups_[i]; }
  Group* begin() const { return groups_; }
  Group* end() const { return groups_ + size_; }

  int32_t group_of(int32_t entry) const { return group_of_[entry]; }
  const Term* terms(const Group& group) const { return terms_ + group.first; }

  // Writes the sum of the group's terms to `sum`. `part` is working room of the same width.
  void Sum(const Group& group, const float* values, int32_t width, float* sum, float* part) const {
    constexpr int32_t kAhead = 8;
    const Term* term = terms(group);
    const auto value = [&](int32_t i) { return values + int64_t{term[i].bag} * width; };
    for (int32_t start = 0; start < group.size; start += Min(kChunk, group.size - start)) {
      float* out = start == 0 ? sum : part;
      const int32_t end = start + Min(kChunk, group.size - start);
      SetScaled(out, value(start), term[start].scale, width);
      for (int32_t i = start + 1; i < end; ++i) {
        if (i < group.size - kAhead) Prefetch(value(i + kAhead), width * sizeof(float));
        AddScaled(out, value(i), term[i].scale, width);
      }
      if (start > 0) AddScaled(sum, part, 1.0F, width);
    }
  }

 private:
  Group* groups_;
  Term* terms_;
  int32_t* group_of_;
  int32_t size_ = 0;
};

// Sorts groups by hash, which is the order that all backends and meshes agree on.
void SortByHash(Group** begin, Group** end);

}  // namespace jzch::cpu
