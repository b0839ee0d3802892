// Sorts a segment's entries into groups of equal ids, each in batch order.
#pragma once

#include "cpu/partition.h"
#include "cpu/rows.h"
#include "cpu/sort.h"

namespace jzch::cpu {

// One distinct id.
struct Group {
  int32_t first, size;  // Its places in sorted order.
  int32_t row;          // As the index has it, or kNone, until the caller changes it.
  bool admitted;        // For the caller to set.
};

// A segment's distinct ids: those that have a row, in order of address, and then the others.
class Groups {
 public:
  // With no table, no id has a row.
  Groups(const Partition& partition, int32_t segment, const Table* table);

  int32_t size() const { return size_; }
  Group& operator[](int64_t i) const { return groups_[i]; }
  Group* begin() const { return groups_.data(); }
  Group* end() const { return groups_.data() + size_; }

  // The entry at a place. Up to kAhead places past the last have an entry too, to fetch.
  const Entry& at(int64_t place) const { return entries_[sorted_[place].value]; }

  int32_t member() const { return member_; }
  uint64_t id(const Group& group) const { return at(group.first).id; }
  uint64_t hash(const Group& group) const { return Hash(key_, id(group)); }

  // The group's sum of scaled `values`, which has a row for each bag. It is left in `sum` unless it
  // is one of those rows. `part` is working room of the same width.
  const float* Sum(const Group& group, const float* values, int32_t width, float* sum,
                   float* part) const {
    if (group.size > 1 || at(group.first).scale != 1) {
      SumChunks(group, values, width, sum, part);
      return sum;
    }
    Prefetch(values + int64_t{at(group.first + int64_t{kAhead}).bag} * width,
             width * sizeof(float));
    return values + int64_t{at(group.first).bag} * width;
  }

  // Calls visit(group, rank) in order of hash for the groups that are `chosen`. That is the order
  // that all backends and meshes agree on.
  template <class Chosen, class Visit>
  void InHashOrder(Chosen chosen, Visit visit) const {
    const Scratch<Keyed> memory(size_t{2} * size_);
    int32_t count = 0;
    for (int32_t i = 0; i < size_; ++i) {
      memory[count].value = i;
      count += chosen(groups_[i]) ? 1 : 0;
    }
    const Keyed* order = SortByHash(memory.data(), count);
    for (int32_t rank = 0; rank < count; ++rank) visit(groups_[order[rank].value], rank);
  }

 private:
  void SumChunks(Group group, const float* values, int32_t width, float* sum, float* part) const;

  // The items' values are groups. They have room for as many again, and the result is in either.
  const Keyed* SortByHash(Keyed* items, int32_t size) const;

  const Entry* entries_;
  int32_t places_;
  Scratch<Keyed> keyed_;
  Scratch<Group> groups_;
  const Keyed* sorted_ = nullptr;
  int32_t size_ = 0;
  int32_t member_ = 0;
  uint64_t key_ = 0;
};

}  // namespace jzch::cpu
