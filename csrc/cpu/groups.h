// Sorts a segment's entries into groups of equal ids. Within a group, entries stay in batch order.
#pragma once

#include "cpu/partition.h"
#include "cpu/rows.h"
#include "cpu/sort.h"

namespace jzch::cpu {

// One distinct id.
struct Group {
  int32_t first, size;  // The range of its entries in sorted order. See Groups::at.
  int32_t row;          // The id's row in the index, or kNone. AssignRows may change it.
  bool admitted;        // Whether this write admitted the id. AssignRows sets it.
};

// The distinct ids of one segment at a time, in the order in which the batch first names them.
class Groups {
 public:
  // Allocates enough memory for any segment in [first, end).
  Groups(const Partition& partition, int32_t first, int32_t end);

  // Makes the groups of this segment, in place of the previous segment's.
  void Gather(int32_t segment);

  // Returns the number of groups that Gather would make. The partition must have no table.
  int32_t Count(int32_t segment);

  // Up to kPrefetchDistance groups and entries past the last can be read too, for prefetching.
  int32_t size() const { return size_; }
  Group& operator[](int64_t i) const { return groups_[i]; }
  Group* begin() const { return groups_.data(); }
  Group* end() const { return groups_.data() + size_; }
  const Entry& at(int64_t place) const { return sorted_[place]; }

  int32_t table_index() const { return table_index_; }
  uint64_t id(const Group& group) const { return partition_.batch().id(at(group.first).position); }
  uint64_t hash(uint64_t id) const { return Hash(key_, id); }
  uint64_t hash(const Group& group) const { return hash(id(group)); }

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
  Groups(const Partition& partition, size_t room);

  int32_t Collect(int32_t segment);
  int32_t GiveKeys(int32_t segment, int32_t size);
  template <class Chosen, class ValueOf>
  int32_t KeyByValue(int32_t size, int32_t listed, int32_t first_key, Chosen chosen,
                     ValueOf value_of) const;
  void SortByKeys(int32_t size);

  // Sorts items, whose values are indices of groups, by the groups' hashes. `items` must have room
  // for 2 * size, and the result is in either half.
  const Keyed* SortByHash(Keyed* items, int32_t size) const;

  const Partition& partition_;
  int32_t row_keys_;  // The number of rows in a segment if rows serve as keys, and otherwise 0.
  Scratch<Entry> entries_, sorted_;
  Scratch<int32_t> keys_, counts_;
  Scratch<Group> groups_;
  int32_t end_ = 0, size_ = 0;
  int32_t table_index_ = 0;
  uint64_t key_ = 0;
};

// Prefetches the slot of each group's row.
inline void PrefetchSlots(const Table& table, const Groups& groups) {
  for (const Group& group : groups) Prefetch(&table.slots[Max(group.row, 0)]);
}

}  // namespace jzch::cpu
