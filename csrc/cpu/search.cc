// Finds the held ids whose vectors have the highest inner products with each query. The queries are
// cut into groups of up to kGroup, and the rows into ranges. Each task of a group takes the next
// range that is free, scores it against the group's queries (scores.h), and keeps its own best ids
// for each (ranking.h). Then the tasks' lists are merged.
#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <vector>

#include "common/bookkeeping.h"
#include "common/faults.h"
#include "cpu/kernels.h"
#include "cpu/ranking.h"
#include "cpu/records.h"
#include "cpu/rows.h"
#include "cpu/scores.h"

namespace jzch::cpu {
namespace {

constexpr int32_t kGroup = 256;
constexpr int32_t kRangeRows = 1536;

struct RowRange {
  int32_t first, end;
};

void AddRanges(std::vector<RowRange>& ranges, int64_t first, int64_t end) {
  for (; first < end; first += kRangeRows) {
    ranges.push_back(
        {static_cast<int32_t>(first), static_cast<int32_t>(Min(first + kRangeRows, end))});
  }
}

// Returns the ranges of rows that may hold the table's ids.
std::vector<RowRange> RangesOf(const Table& table, int32_t table_index) {
  std::vector<RowRange> ranges;
  for (int32_t segment = 0; segment < table.segments; ++segment) {
    if (&TableOf(table, segment) != &table.layouts[table_index]) continue;
    const int64_t first = int64_t{segment} * table.rows;
    AddRanges(ranges, first, first + Min<uint32_t>(table.heads[segment].used, table.rows));
  }
  return ranges;
}

std::vector<RowRange> RangesOf(const FrozenTable& table, int32_t table_index) {
  std::vector<RowRange> ranges;
  const FrozenLayout& layout = table.layout(table_index);
  for (int64_t shard = 0; shard < table.shards; ++shard) {
    const auto start_of = [&](uint32_t bucket) {
      const FrozenBucket& at =
          table.index[shard * table.buckets + Min<uint32_t>(bucket, table.buckets - 1)];
      return shard * table.rows + Min<uint32_t>(at.start, table.rows);
    };
    AddRanges(ranges, start_of(layout.first), start_of(layout.first + layout.buckets));
  }
  return ranges;
}

template <class T>
void WidenRow(const T* __restrict row, int32_t width, float* __restrict vector) {
  for (int32_t i = 0; i < width; ++i) vector[i] = Widen(row[i]);
}

void PrefetchRow(const Table& table, int64_t row) {
  const int64_t bytes = RowBytes(table);
  Prefetch(static_cast<const char*>(table.weights) + row * bytes, bytes);
}

void PrefetchRow(const FrozenTable& table, int64_t row) {
  Prefetch(table.record(row), RecordWords(table.storage, table.width) * sizeof(uint32_t));
}

// Reads a row's id and vector. Returns false if the row has no vector.
bool ReadRow(const Table& table, int64_t row, uint64_t& id, float* vector) {
  const Slot& slot = table.slots[row];
  if (IsReserved(slot)) return false;
  id = Join(slot.low, slot.high);
  if (table.bf16) {
    WidenRow(static_cast<const Bf16*>(table.weights) + row * table.width, table.width, vector);
  } else {
    WidenRow(static_cast<const float*>(table.weights) + row * table.width, table.width, vector);
  }
  return true;
}

bool ReadRow(const FrozenTable& table, int64_t row, uint64_t& id, float* vector) {
  id = table.id(row);
  WithStorage(table.storage, [&](auto storage) {
    ForEachTile<16>(table.width, [&](auto tile, int64_t column) {
      float* to = vector + column;
      DecodeColumns<storage, tile>(table.record(row), column, [=](int i, float x) { to[i] = x; });
    });
  });
  return true;
}

Fault WhyNotSearched(const Table& table) {
  if (!IsSound(table, table.heads[0])) return kCorrupt;
  return IsCache(table.heads[0]) ? kIncomplete : FaultOf(table);
}

Fault WhyNotSearched(const FrozenTable& table) { return table.has_magic() ? kNoFault : kCorrupt; }

// A group of queries. The tasks that score it share `next`, the index of the next range to take.
struct QueryGroup {
  int32_t first, count;
  std::atomic<size_t>& next;
};

template <int kLanes, class Stored>
void Scan(const SearchCall<Stored>& call, const std::vector<RowRange>& ranges, QueryGroup group,
          Ranking* rankings) {
  const Stored table = call.table;
  Scorer<kLanes> scorer(call.queries + int64_t{group.first} * table.width, group.count,
                        table.width);
  const Scratch<uint64_t> ids(scorer.capacity());
  const auto offer = [&](int32_t query, int32_t place, float score) {
    return rankings[query].Offer(score, ids[place]);
  };
  int32_t filled = 0;
  for (size_t i = group.next++; i < ranges.size(); i = group.next++) {
    for (int32_t row = ranges[i].first; row < ranges[i].end; ++row) {
      if (row < ranges[i].end - kPrefetchDistance) PrefetchRow(table, row + kPrefetchDistance);
      filled += ReadRow(table, row, ids[filled], scorer.vector(filled)) ? 1 : 0;
      if (filled < scorer.capacity()) continue;
      scorer.Score(filled, offer);
      filled = 0;
    }
  }
  scorer.Score(filled, offer);
}

template <class Stored>
void Report(const SearchCall<Stored>& call, int64_t query, const Candidate* best, int64_t count) {
  for (int64_t i = 0, at = query * call.k; i < call.k; ++i, ++at) {
    call.scores[at] = i < count ? best[i].score() : -INFINITY;
    call.low[at] = i < count ? static_cast<uint32_t>(best[i].id) : 0;
    call.high[at] = i < count ? static_cast<uint32_t>(best[i].id >> 32) : 0;
    call.present[at] = i < count;
  }
}

std::vector<RowRange> OwnRanges(const std::vector<RowRange>& ranges,
                                const RowPartition& partition) {
  std::vector<RowRange> own;
  for (size_t i = partition.part; i < ranges.size(); i += Max(partition.parts, 1U)) {
    own.push_back(ranges[i]);
  }
  return own;
}

template <class Stored>
void SearchIn(const Workers& workers, const SearchCall<Stored>& call) {
  call.token[0] = call.token[1] = 0;
  const int64_t queries = call.excluded.bags;
  if (const Fault fault = WhyNotSearched(call.table); fault != kNoFault) {
    if (call.alone) throw std::invalid_argument(Explain(fault));
    const std::vector<Candidate> refusal(call.k, Candidate::Of(NAN, 0));
    for (int64_t query = 0; query < queries; ++query) Report(call, query, refusal.data(), call.k);
    return;
  }
  if (queries == 0 || call.k == 0) return;

  const std::vector<RowRange> ranges =
      OwnRanges(RangesOf(call.table, call.table_index), *call.partition);
  int64_t rows = 0;
  for (const RowRange& each : ranges) rows += each.end - each.first;
  const int64_t groups = CeilDiv(queries, kGroup);
  const int64_t kept = Max<int64_t>(Min<int64_t>(call.k, rows), 1);
  // `parts` tasks share each group of queries. Each fills lists of its own, which pays off only if
  // it scans many more rows than a list holds.
  const int64_t parts =
      std::clamp<int64_t>(rows / (8 * kept), 1, groups < 8 * workers.threads ? workers.threads : 1);

  const Exclusions exclusions(call.excluded);
  const Scratch<Candidate> candidates(queries * parts * kept);
  const Scratch<Ranking> rankings(parts * queries);
  for (int64_t i = 0; i < parts * queries; ++i) {
    const int64_t query = i % queries;
    rankings[i] = {&candidates[(query * parts + i / queries) * kept], kept, exclusions.of(query)};
  }
  std::vector<std::atomic<size_t>> cursors(groups);
  RunTasks(workers, groups * parts, rows * CeilDiv(queries, 16), [&](int64_t task) {
    const auto first = static_cast<int32_t>(task / parts * kGroup);
    const auto count = static_cast<int32_t>(Min<int64_t>(kGroup, queries - first));
    WithLanes([&](auto lanes) {
      Scan<lanes>(call, ranges, {first, count, cursors[task / parts]},
                  &rankings[task % parts * queries + first]);
    });
  });
  RunTasks(workers, queries, queries * kept, [&](int64_t query) {
    Candidate* best = &candidates[query * parts * kept];
    Candidate* end = best + rankings[query].size();
    for (int64_t part = 1; part < parts; ++part) end = rankings[part * queries + query].MoveTo(end);
    std::partial_sort(best, Min(best + kept, end), end);
    Report(call, query, best, Min<int64_t>(end - best, kept));
  });
}

}  // namespace

void Search(const Workers& workers, const SearchCall<Table>& call) { SearchIn(workers, call); }

void Search(const Workers& workers, const SearchCall<FrozenTable>& call) {
  SearchIn(workers, call);
}

}  // namespace jzch::cpu
