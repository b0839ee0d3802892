// Groups a segment's entries with a counting sort, for which equal ids need one small integer key.
// An entry's key is normally its row within the segment. Ids without a row get the keys after the
// rows, from a temporary hash set. If the segment has far more rows than entries, the rows are
// numbered by that hash set too, so that the array of counts stays small.
#include "cpu/groups.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace jzch::cpu {
namespace {

constexpr size_t kRowKeysPerEntry = 128;

size_t LargestOf(const Partition& partition, int32_t first, int32_t end) {
  int32_t largest = 0;
  for (; first < end; ++first) largest = Max(largest, partition.size(first));
  return largest;
}

}  // namespace

Groups::Groups(const Partition& partition, int32_t first, int32_t end)
    : Groups(partition, LargestOf(partition, first, end)) {
  end_ = end;
}

Groups::Groups(const Partition& partition, size_t room)
    : partition_(partition),
      row_keys_(partition.rows() / kRowKeysPerEntry <= room ? partition.rows() : 0),
      entries_(room),
      sorted_(room + kPrefetchDistance),
      keys_(room),
      counts_(room + row_keys_),
      groups_(room + kPrefetchDistance) {}

// Gives a key to each entry for which `chosen` is true, of which there are `listed`. Entries with
// equal value_of(entry) share a key. The keys start at `first_key`, and this returns the next
// unused one.
template <class Chosen, class ValueOf>
int32_t Groups::KeyByValue(int32_t size, int32_t listed, int32_t first_key, Chosen chosen,
                           ValueOf value_of) const {
  const Scratch<int32_t> open(size);
  if (listed == size) {
    std::iota(open.data(), open.data() + size, 0);
  } else {
    for (int32_t i = 0, k = 0; k < listed; ++i) {
      open[k] = i;
      k += chosen(entries_[i]) ? 1 : 0;
    }
  }
  // A sparser hash set has fewer collisions but takes longer to clear, so only a small one is made
  // sparse.
  const size_t cells = size_t{listed < 1024 ? 4U : 2U} << BitLength(listed);
  const Scratch<uint32_t> seen(cells);
  std::fill_n(seen.data(), cells, 0);
  // The distinct hashes are compacted in place from hashes[1], behind those that are still to be
  // read, and a cell holds an index into them. Whether a hash is new is unpredictable, so nothing
  // branches on that: an empty cell points to hashes[0], which is set to the current hash.
  const Scratch<uint64_t> hashes(listed + size_t{1});
  for (int32_t k = 0; k < listed; ++k) hashes[k + 1] = value_of(entries_[open[k]]);
  for (int32_t k = 0; k < listed; ++k) hashes[k + 1] = hash(hashes[k + 1]);
  uint32_t count = 0;
  for (int32_t k = 0; k < listed; ++k) {
    const uint64_t own = hashes[0] = hashes[count + 1] = hashes[k + 1];
    size_t cell = own & (cells - 1);
    while (hashes[seen[cell]] != own) cell = (cell + 1) & (cells - 1);
    const uint32_t is_new = seen[cell] == 0 ? 1 : 0;
    count += is_new;
    keys_[open[k]] = first_key - 1 + (seen[cell] += -is_new & count);
  }
  return first_key + static_cast<int32_t>(count);
}

// Gives each entry its key, and returns a number above all the keys.
int32_t Groups::GiveKeys(int32_t segment, int32_t size) {
  const int32_t first_row = segment * partition_.rows();
  int32_t rowless = 0;
  for (int32_t i = 0; i < size; ++i) {
    keys_[i] = entries_[i].row - first_row;
    rowless += entries_[i].row < 0 ? 1 : 0;
  }
  int32_t next = row_keys_;
  if (row_keys_ == 0 && rowless < size) {
    next = KeyByValue(
        size, size - rowless, next, [](const Entry& entry) { return entry.row >= 0; },
        [](const Entry& entry) { return entry.row; });
  }
  if (rowless == 0) return next;
  return KeyByValue(
      size, rowless, next, [](const Entry& entry) { return entry.row < 0; },
      [batch = partition_.batch()](const Entry& entry) { return batch.id(entry.position); });
}

// The counting sort. It touches only the counts of the keys that occur, so its work does not depend
// on the number of rows.
void Groups::SortByKeys(int32_t size) {
  const int32_t* keys = keys_.data();
  const Entry* entries = entries_.data();
  int32_t* counts = counts_.data();
  Group* groups = groups_.data();
  Entry* sorted = sorted_.data();
#pragma GCC unroll 4
  for (int32_t i = 0; i < size; ++i) counts[keys[i]] = 0;
  Group* next = groups;
#pragma GCC unroll 4
  for (int32_t i = 0; i < size; ++i) {
    next->first = i;
    next += counts[keys[i]]++ == 0 ? 1 : 0;
  }
  size_ = static_cast<int32_t>(next - groups);
  int32_t total = 0;
  for (Group* group = groups; group != next; ++group) {
    const int32_t i = group->first;
    *group = {total, std::exchange(counts[keys[i]], total), entries[i].row, false};
    total += group->size;
  }
#pragma GCC unroll 4
  for (int32_t i = 0; i < size; ++i) sorted[counts[keys[i]]++] = entries[i];
  std::fill_n(sorted + size, kPrefetchDistance, entries[0]);
  std::fill_n(next, kPrefetchDistance, groups[0]);
}

// Copies a segment's entries together, and returns their number.
int32_t Groups::Collect(int32_t segment) {
  int32_t size = 0;
  partition_.ForEachSlice(segment, [&](const Entry* first, int32_t count) {
    if (count > 0) std::copy_n(first, count, &entries_[size]);
    size += count;
  });
  if (size == 0) return 0;
  if (segment + 1 < end_) {
    partition_.ForEachSlice(segment + 1, [](const Entry* first, int32_t count) {
      for (int32_t i = 0; i < count; i += 64 / sizeof(Entry)) Prefetch(first + i);
    });
  }
  table_index_ = partition_.batch().table_ids[entries_[0].position];
  key_ = HashKey(partition_.router().layouts[table_index_]);
  return size;
}

void Groups::Gather(int32_t segment) {
  size_ = 0;
  const int32_t size = Collect(segment);
  if (size == 0) return;
  Vectorised([&] {
    GiveKeys(segment, size);
    SortByKeys(size);
  });
}

int32_t Groups::Count(int32_t segment) {
  const int32_t size = Collect(segment);
  int32_t keys = 0;
  Vectorised([&] { keys = GiveKeys(segment, size); });
  return keys;
}

// Cuts the range of the hashes into a few bins for each item, radix-sorts the items by bin, and
// then sorts any that share a bin by their full hashes.
const Keyed* Groups::SortByHash(Keyed* items, int32_t size) const {
  const auto hash_of = [this](Keyed item) { return hash(groups_[item.value]); };
  uint32_t lowest = ~0U;
  uint32_t highest = 0;
  for (int32_t i = 0; i < size; ++i) {
    items[i].key = static_cast<uint32_t>(hash_of(items[i]) >> 32);
    lowest = Min(lowest, items[i].key);
    highest = Max(highest, items[i].key);
  }
  const int shift = Max(0, BitLength(highest - lowest) - BitLength(size) - 5);
  for (int32_t i = 0; i < size; ++i) items[i].key = (items[i].key - lowest) >> shift;
  Keyed* sorted = SortByKey(items, items + size, size, (highest - lowest) >> shift);
  for (int32_t first = 0, end = 1; first < size; first = end++) {
    while (end < size && sorted[end].key == sorted[first].key) ++end;
    if (end - first == 1) continue;
    std::sort(sorted + first, sorted + end,
              [&](Keyed a, Keyed b) { return hash_of(a) < hash_of(b); });
  }
  return sorted;
}

}  // namespace jzch::cpu
