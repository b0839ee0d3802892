#include "cpu/groups.h"

#include <algorithm>
#include <utility>

#include "cpu/finder.h"

namespace jzch::cpu {

// A counting sort. Each piece of the batch counts its entries of each segment, then places them.
Partition::Partition(const Workers& workers, const Router& router, const Batch& batch)
    : router_(router), batch_(batch) {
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
      Routes routes(router);
      int32_t* count = counts + piece * stride;
      const int64_t end = local.size * (piece + 1) / pieces;
      for (int64_t i = local.size * piece / pieces; i < end; ++i) {
        const uint64_t id = local.id(i);
        uint64_t hash = 0;
        const int32_t segment = routes.Route(local.members[i], id, hash);
        if (segment == kNone || (local.owners != nullptr && local.owner(i) == kNone)) continue;
        visit(count[segment], Entry{id, static_cast<int32_t>(i), local.owner(i)});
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

Groups::Groups(const Partition& partition, int64_t segment, const float* values, int32_t width) {
  const Entry* entries = partition.entries(segment);
  const int32_t size = partition.size(segment);
  const Batch batch = partition.batch();
  thread_local Reused<Group> group_memory;
  thread_local Reused<Term<float>> term_memory;
  thread_local Reused<int32_t> number_memory;
  size_t cells = 16;
  while (cells < size_t{4} * size) cells *= 2;
  Group* groups = groups_ = group_memory.Take(size + size_t{2}) + 1;
  Term<float>* terms = terms_ = term_memory.Take(size + size_t{kRowsAhead});
  int32_t* group_of = group_of_ = number_memory.Take(size + cells);
  if (size == 0) return;
  int32_t* seen = group_of + size;
  std::fill(seen, seen + cells, kNone);
  member_ = batch.members[entries[0].position];
  const uint64_t key = HashKey(partition.router().members[member_]);

  // Whether an id is new cannot be predicted, so nothing branches on it. An empty cell names the
  // group before the first, which is made to match.
  int32_t count = 0;
  for (int32_t i = 0; i < size; ++i) {
    const uint64_t id = groups[kNone].id = entries[i].id;
    const uint64_t hash = Hash(key, id);
    size_t cell = hash & (cells - 1);
    while (groups[seen[cell]].id != id) cell = (cell + 1) & (cells - 1);
    groups[count] = {id, hash, 0, 0, batch.hint(entries[i].position), false};
    const int32_t is_new = int32_t{seen[cell] == kNone};
    group_of[i] = seen[cell] += -is_new & (count + 1);
    count += is_new;
  }
  size_ = count;

  for (int32_t i = 0; i < size; ++i) ++groups[group_of[i]].size;
  int32_t total = 0;
  for (Group& group : *this) group.first = total += group.size;
  for (int32_t i = size - 1; i >= 0; --i) {
    const Entry& entry = entries[i];
    terms[--groups[group_of[i]].first] = {values + int64_t{entry.bag} * width,
                                          batch.scale(entry.position)};
  }
  std::fill_n(terms + size, kRowsAhead, terms[0]);
}

void SortByHash(Group** begin, Group** end) {
  std::sort(begin, end, [](const Group* a, const Group* b) { return a->hash < b->hash; });
}

}  // namespace jzch::cpu
