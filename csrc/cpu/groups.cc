#include "cpu/groups.h"

#include <algorithm>
#include <utility>

namespace jzch::cpu {

// A counting sort. Each piece of the batch counts its entries of each segment, then places them.
Partition::Partition(const Workers& workers, const Router& router, const Batch& batch) {
  const int64_t segments = router.segments;
  const int64_t pieces = Max<int64_t>(1, Min(2 * workers.threads, CeilDiv(batch.size, 4096)));
  const int64_t stride = segments + 16;  // Keeps the pieces' counts on separate cache lines.
  thread_local Reused<Entry> entry_memory;
  thread_local Reused<int32_t> count_memory;
  entries_ = entry_memory.Take(batch.size);
  int32_t* counts = count_memory.Take((pieces + 1) * stride);
  starts_ = counts + pieces * stride;
  std::fill(counts, starts_, 0);

  const auto for_each_entry = [&](auto visit) {
    RunTasks(workers, pieces, batch.size, [&](int64_t piece) {
      const Batch local = batch;
      const Router routes = router;
      int32_t* count = counts + piece * stride;
      const int64_t end = local.size * (piece + 1) / pieces;
      for (int64_t i = local.size * piece / pieces; i < end; ++i) {
        uint64_t hash = 0;
        const int32_t segment = routes.Route(local, i, hash);
        const int32_t bag = local.owner(i);
        if (segment == kNone || bag == kNone) continue;
        visit(count[segment], Entry{hash, static_cast<int32_t>(i), {bag, local.scale(i)}});
      }
    });
  };

  for_each_entry([](int32_t& count, const Entry& /*entry*/) { ++count; });
  int32_t total = 0;
  for (int64_t segment = 0; segment < segments; ++segment) {
    starts_[segment] = total;
    for (int64_t piece = 0; piece < pieces; ++piece) {
      total += std::exchange(counts[piece * stride + segment], total);
    }
  }
  starts_[segments] = total;
  for_each_entry([out = entries_](int32_t& next, const Entry& entry) { out[next++] = entry; });
}

Groups::Groups(const Entry* entries, int32_t size) {
  thread_local Reused<Group> group_memory;
  thread_local Reused<Term> term_memory;
  thread_local Reused<int32_t> number_memory;
  size_t cells = 16;
  while (cells < size_t{4} * size) cells *= 2;
  groups_ = group_memory.Take(size);
  terms_ = term_memory.Take(size);
  group_of_ = number_memory.Take(size + cells);
  int32_t* seen = group_of_ + size;
  std::fill(seen, seen + cells, kNone);

  int32_t count = 0;
  for (int32_t i = 0; i < size; ++i) {
    const Entry& entry = entries[i];
    size_t cell = entry.hash & (cells - 1);
    while (seen[cell] != kNone && groups_[seen[cell]].hash != entry.hash) {
      cell = (cell + 1) & (cells - 1);
    }
    if (seen[cell] == kNone) {
      groups_[count] = {entry.hash, entry.position, 0, 0, kNone, false};
      seen[cell] = count++;
    }
    ++groups_[seen[cell]].size;
    group_of_[i] = seen[cell];
  }
  size_ = count;

  int32_t total = 0;
  for (Group& group : *this) group.first = total += group.size;
  for (int32_t i = size - 1; i >= 0; --i) terms_[--groups_[group_of_[i]].first] = entries[i].term;
}

void SortByHash(Group** begin, Group** end) {
  std::sort(begin, end, [](const Group* a, const Group* b) { return a->hash < b->hash; });
}

}  // namespace jzch::cpu
