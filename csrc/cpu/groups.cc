// An entry's key is its id's row within the segment. Ids without one are numbered after the rows.
#include "cpu/groups.h"

#include <algorithm>
#include <numeric>

#include "cpu/finder.h"

namespace jzch::cpu {
namespace {

// Gives the items whose hints are right their keys. Lists the others, and returns their number.
int32_t KeyByHint(const Table table, int32_t segment, const Entry* entries, Keyed* items,
                  int32_t size, int32_t* open) {
  constexpr int32_t kSlotsAhead = 48;
  int32_t count = 0;
  for (int32_t i = -kSlotsAhead; i < size; ++i) {
    if (i < size - kSlotsAhead) {
      const int32_t hint = entries[items[i + kSlotsAhead].value].hint;
      Prefetch(&table.slots[InSegment(table, segment, hint) ? hint : 0]);
    }
    if (i < 0) continue;
    const Entry& entry = entries[items[i].value];
    items[i].key = static_cast<uint32_t>(entry.hint) - segment * table.rows;
    open[count] = i;
    count += IsRowOf(table, segment, entry.id, entry.hint) ? 0 : 1;
  }
  return count;
}

// The same for the listed items that the index has.
int32_t KeyByIndex(const Table table, int32_t segment, uint64_t hash_key, const Entry* entries,
                   Keyed* items, int32_t* open, int32_t size) {
  int32_t count = 0;
  Finder finder;
  for (int64_t first = 0; first < size; first += Finder::kBlock) {
    const auto block = static_cast<int32_t>(Min<int64_t>(Finder::kBlock, size - first));
    const auto id_at = [&](int64_t k) { return entries[items[open[first + k]].value].id; };
    for (int32_t k = 0; k < block; ++k) finder.hashes[k] = Hash(hash_key, id_at(k));
    std::fill_n(finder.segments, block, segment);
    finder.FindAll(
        table, block, id_at, [](int32_t /*row*/) {},
        [&](int64_t k, int32_t row) {
          items[open[first + k]].key = row - segment * table.rows;
          open[count] = open[first + k];
          count += row == kNone ? 1 : 0;
        });
  }
  return count;
}

// Numbers the listed items' distinct ids from `first`, and returns the next number.
uint32_t KeyById(uint64_t hash_key, const Entry* entries, Keyed* items, const int32_t* open,
                 int32_t size, uint32_t first) {
  if (size == 0) return first;
  const size_t cells = size_t{2} << BitsOf(size);
  const Scratch<uint32_t> seen(cells);
  const Scratch<uint64_t> ids(size + size_t{2});
  std::fill_n(seen.data(), cells, 0);
  // Whether an id is new cannot be predicted, so nothing branches on it. An empty cell names
  // ids[0], which is made to match.
  uint32_t count = 0;
  for (int32_t k = 0; k < size; ++k) {
    Keyed& item = items[open[k]];
    const uint64_t id = ids[0] = ids[count + 1] = entries[item.value].id;
    size_t cell = Hash(hash_key, id) & (cells - 1);
    while (ids[seen[cell]] != id) cell = (cell + 1) & (cells - 1);
    const uint32_t is_new = seen[cell] == 0 ? 1 : 0;
    count += is_new;
    item.key = first - 1 + (seen[cell] += -is_new & count);
  }
  return first + count;
}

}  // namespace

Groups::Groups(const Partition& partition, int32_t segment, const Table* table)
    : entries_(partition.entries()),
      places_(partition.size(segment)),
      keyed_(2 * (places_ + size_t{kAhead})),
      groups_(places_ + size_t{1}) {
  const int32_t size = places_;
  if (size == 0) return;
  Keyed* items = keyed_.data();
  partition.ForEach(segment, [this, next = items](int32_t i) mutable {
    Prefetch(entries_ + i);
    (next++)->value = i;
  });
  member_ = partition.batch().members[entries_[items->value].position];
  key_ = HashKey(partition.router().members[member_]);

  const Scratch<int32_t> open(size);
  int32_t unkeyed = size;
  const uint32_t rows = table != nullptr ? table->rows : 0;
  if (table != nullptr) {
    unkeyed = KeyByHint(*table, segment, entries_, items, size, open.data());
    unkeyed = KeyByIndex(*table, segment, key_, entries_, items, open.data(), unkeyed);
  } else {
    std::iota(open.data(), open.data() + size, 0);
  }
  const uint32_t keys = KeyById(key_, entries_, items, open.data(), unkeyed, rows);
  Keyed* sorted = SortByKey(items, items + size + kAhead, size, keys - 1);
  std::fill_n(sorted + size, kAhead, sorted[0]);
  sorted_ = sorted;

  Group* groups = groups_.data();
  int32_t count = 1;
  groups[0].first = 0;
  for (int32_t place = 1; place < size; ++place) {
    groups[count].first = place;
    count += sorted[place].key != sorted[place - 1].key ? 1 : 0;
  }
  groups[count].first = size;
  for (int32_t i = 0; i < count; ++i) {
    const int32_t first = groups[i].first;
    const uint32_t key = sorted[first].key;
    const int32_t row = key < rows ? static_cast<int32_t>(segment * rows + key) : kNone;
    groups[i] = {first, groups[i + 1].first - first, row, false};
  }
  size_ = count;
}

void Groups::SumChunks(Group group, const float* values, int32_t width, float* sum,
                       float* part) const {
  Vectorised([=, entries = entries_, sorted = sorted_] {
    const auto term = [=](int64_t place) {
      const Entry& entry = entries[sorted[place].value];
      return Term{values + int64_t{entry.bag} * width, entry.scale};
    };
    for (int32_t done = 0; done < group.size;) {
      const int32_t count = Min(kChunk, group.size - done);
      SumTerms(term, group.first + done, count, width, done == 0 ? sum : part);
      if (done > 0) AddTerm(sum, part, 1.0F, width, false);
      done += count;
    }
  });
}

// Cuts the range of the hashes into a few bins for each, sorts by bin, and settles the ties.
const Keyed* Groups::SortByHash(Keyed* items, int32_t size) const {
  const auto hash_of = [this](Keyed item) { return hash(groups_[item.value]); };
  uint32_t lowest = ~0U;
  uint32_t highest = 0;
  for (int32_t i = 0; i < size; ++i) {
    items[i].key = static_cast<uint32_t>(hash_of(items[i]) >> 32);
    lowest = Min(lowest, items[i].key);
    highest = Max(highest, items[i].key);
  }
  const int shift = Max(0, BitsOf(highest - lowest) - BitsOf(size) - 5);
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
