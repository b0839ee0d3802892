// Finds many ids with their cache misses overlapped.
#pragma once

#include "common/index.h"
#include "cpu/memory.h"

namespace jzch::cpu {

struct Query {
  uint64_t id, hash;
  int32_t segment;  // kNone for a missing id.
  int32_t row;
};

// For each i in [begin, end), calls ask(i, query) to fill in all but the row, then near(row) with
// the likely row, then answer(i, query). The three run kAhead ids apart: a bucket is fetched
// between the first two, and a slot between the last two.
template <class Ask, class Near, class Answer>
void FindAll(const Table& table, int64_t begin, int64_t end, Ask ask, Near near, Answer answer) {
  constexpr int64_t kAhead = 16;
  Query ring[4 * kAhead];
  const auto at = [&](int64_t i) -> Query& { return ring[i & (4 * kAhead - 1)]; };
  for (int64_t i = begin; i < end + 2 * kAhead; ++i) {
    if (i < end) {
      Query& query = at(i);
      ask(i, query);
      query.row = kNone;
      if (query.segment != kNone) Prefetch(&Probe(table, query.segment, query.hash).bucket());
    }
    if (const int64_t j = i - kAhead; j >= begin && j < end && at(j).segment != kNone) {
      Query& query = at(j);
      Probe probe(table, query.segment, query.hash);
      if (const uint32_t found = Match(probe.bucket(), probe.tag()); found != 0) {
        query.row = RowAt(table, query.segment, probe.bucket(), LowestBit(found));
        Prefetch(&table.slots[query.row]);
        near(query.row);
      } else if (probe.bucket().passed != 0) {
        probe.Advance();
        Prefetch(&probe.bucket());
      }
    }
    if (const int64_t j = i - 2 * kAhead; j >= begin) {
      Query& query = at(j);
      const bool confirmed = query.row != kNone && Holds(table.slots[query.row], query.id);
      if (!confirmed && query.segment != kNone) {
        query.row = Find(table, query.segment, query.hash, query.id);
      }
      answer(j, query);
    }
  }
}

}  // namespace jzch::cpu
