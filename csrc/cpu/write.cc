// Admission fused with the update, in place. A task owns a segment, so nothing is locked.
#include <algorithm>
#include <stdexcept>

#include "common/faults.h"
#include "common/ledger.h"
#include "common/rules.h"
#include "cpu/admit.h"
#include "cpu/kernels.h"

namespace jzch::cpu {
namespace {

template <class T, class Rule>
void UpdateRow(Rule rule, T* __restrict w, const float* __restrict g, uint32_t* __restrict state,
               int32_t width, RoundingNoise noise) {
  if constexpr (Rule::kRowwise) {
    const float square = SumOver(width, [&](int32_t i) { return rule.Square(Widen(w[i]), g[i]); });
    rule.Prepare(square / static_cast<float>(width), state + int64_t{Rule::kVectors} * width);
  }
  if constexpr (Rule::kMayCap) {
    if (rule.Caps()) {
      rule.Cap(SumOver(width, [&](int32_t i) { return rule.NextSquare(Widen(w[i]), g[i]); }));
    }
  }
  ForEachTile<16>(width, [&](auto tile, int32_t column) {
    for (int32_t i = column; i < column + tile; ++i) {
      const auto word = [&](int v) -> uint32_t& { return state[v * width + i]; };
      w[i] = UpdateColumn(rule, w[i], g[i], word, noise[i]);
    }
  });
}

// Calls act(group, weights, state) for each group that has a row, and fetches later ones.
template <class T, class Act>
void ForEachRow(const WriteCall& call, uint32_t now, const Groups& groups, Act act) {
  const int64_t width = call.table.width;
  const int64_t state_width = call.state_width;
  T* weights = static_cast<T*>(call.table.weights);
  const int32_t size = groups.size();
  for (int32_t i = -kAhead; i < size; ++i) {
    if (i < size - kAhead && groups[i + kAhead].row >= 0) {
      const int32_t next = groups[i + kAhead].row;
      Prefetch(weights + next * width, width * sizeof(T));
      Prefetch(call.state + next * state_width, state_width * sizeof(uint32_t));
      Prefetch(&call.table.slots[next]);
    }
    if (i < 0 || groups[i].row < 0) continue;
    const int32_t row = groups[i].row;
    act(groups[i], weights + row * width, call.state + row * state_width);
    if (call.action != kRemove) call.table.slots[row] = Touched(call, call.table.slots[row], now);
  }
}

template <class T>
void StartRow(const WriteCall& call, const Groups& groups, const Group& group, T* weights,
              uint32_t* state) {
  if (group.admitted) {
    FillInitial(call.table.members[groups.member()], groups.hash(group), call.table.width, weights);
  }
  if ((call.table.slots[group.row].score & kFresh) != 0) std::fill_n(state, call.state_width, 0);
}

// Few rows are new, so none is fetched ahead.
template <class T>
void StartRows(const WriteCall& call, uint32_t now, const Groups& groups) {
  for (const Group& group : groups) {
    if (group.row < 0) continue;
    StartRow(call, groups, group,
             static_cast<T*>(call.table.weights) + int64_t{group.row} * call.table.width,
             call.state + int64_t{group.row} * call.state_width);
    call.table.slots[group.row] = Touched(call, call.table.slots[group.row], now);
  }
}

template <class T, class Rule>
void UpdateRows(const WriteCall& call, uint32_t now, const Groups& groups) {
  const int32_t width = call.table.width;
  const Scratch<float> sums(size_t{2} * width);
  const auto rule = RuleOf<Rule>(*call.control);
  ForEachRow<T>(call, now, groups, [&](const Group& group, T* weights, uint32_t* state) {
    const float* gradient = groups.Sum(group, call.values, width, &sums[0], &sums[width]);
    StartRow(call, groups, group, weights, state);
    const RoundingNoise noise(groups.hash(group), rule.step);
    UpdateRow(rule, weights, gradient, state, width, noise);
  });
}

template <class T>
void StoreRows(const WriteCall& call, uint32_t now, const Groups& groups) {
  const int32_t width = call.table.width;
  const auto value_at = [&](int64_t place) {
    return call.values + int64_t{groups.at(place).bag} * call.value_width;
  };
  ForEachRow<T>(call, now, groups, [&](const Group& group, T* weights, uint32_t* /*state*/) {
    if (call.action == kRemove) {
      std::fill_n(weights, width, T{});
      return;
    }
    const int64_t last = group.first + group.size - 1;
    Prefetch(value_at(last + kAhead), call.value_width * sizeof(float));
    const float* value = value_at(last);
    for (int32_t i = 0; i < width; ++i) weights[i] = Round<T>(value[i]);
    if (call.action == kPut) PutRecord(call, group.row, value, 0, 1);
  });
}

// Fetches what a small segment will need. Its own loops would be over before they had got going.
void FetchSegment(const WriteCall& call, const Partition& partition, int32_t segment) {
  constexpr int32_t kSmall = 128;
  const Table& table = call.table;
  if (call.batch.hints == nullptr || partition.size(segment) > kSmall) return;
  const int64_t row_bytes = RowBytes(table);
  Prefetch(&table.heads[segment], sizeof(Head));
  partition.ForEach(segment, [&](int32_t i) {
    const Entry& entry = partition.entries()[i];
    Prefetch(call.values + int64_t{entry.bag} * call.value_width);
    if (!InSegment(table, segment, entry.hint)) return;
    Prefetch(&table.slots[entry.hint]);
    Prefetch(static_cast<char*>(table.weights) + entry.hint * row_bytes);
    Prefetch(call.state + int64_t{entry.hint} * call.state_width);
  });
}

template <class WriteRows>
void ForEachSegment(const Workers& workers, const WriteCall& call, WriteRows write_rows) {
  const Partition partition(workers, RouterOf(call.table), call.batch);
  const int64_t segments = call.table.segments;
  const int64_t tasks = Min(segments, Max<int64_t>(call.batch.size / 1024, 1));
  ParallelFor(workers, tasks, call.batch.size, [&](int64_t task) {
    // No store can alias a copy, so it stays in registers.
    const Control control = *call.control;
    WriteCall own = call;
    own.control = &control;
    const auto end = static_cast<int32_t>(segments * (task + 1) / tasks);
    for (auto segment = static_cast<int32_t>(segments * task / tasks); segment < end; ++segment) {
      if (segment + 1 < end) FetchSegment(call, partition, segment + 1);
      const Groups groups(partition, segment, &call.table);
      if (AssignRows(call, segment, groups)) {
        write_rows(own, Now(call, call.table.heads[segment]), groups);
      }
      if ((control.phases & kFinish) != 0) RecordFinish(call, segment);
    }
  });
}

template <class T>
void WriteAs(const Workers& workers, const WriteCall& call) {
  const auto update = [&](auto rule) {
    ForEachSegment(workers, call,
                   [](const auto&... all) { UpdateRows<T, decltype(rule)>(all...); });
  };
  if (!OnlyStartsRows(call) && WithRule(call.action, update)) return;
  ForEachSegment(workers, call, [](const WriteCall& own, const auto&... rest) {
    OnlyStartsRows(own) ? StartRows<T>(own, rest...) : StoreRows<T>(own, rest...);
  });
}

void Raise(Fault fault) {
  if (fault != kNoFault) throw std::invalid_argument(Explain(fault));
}

uint64_t Dropped(const Table& table) {
  uint64_t total = 0;
  for (int32_t segment = 0; segment < table.segments; ++segment) {
    total += table.heads[segment].dropped;
  }
  return total;
}

}  // namespace

void Write(const Workers& workers, const WriteCall& call) {
  const Table& table = call.table;
  for (int32_t segment = 0; segment < table.segments; ++segment) {
    Raise(CheckSegment(call, segment));
  }
  // Even a step that is skipped must notice ids that were not fetched, or NaN would skip them all.
  if ((call.control->phases & ~kAudit) == 0 && !IsCache(table.heads[0])) return;

  // A restored or copied table did not come from Zero.
  const size_t rows = size_t{1} * table.segments * table.rows;
  AdviseHugePages(table.weights, rows * RowBytes(table));
  AdviseHugePages(table.slots, rows * sizeof(Slot));
  AdviseHugePages(table.index, sizeof(Bucket) * table.segments * table.buckets);
  AdviseHugePages(call.state, rows * call.state_width * sizeof(uint32_t));

  const uint64_t dropped = Dropped(table);
  if (table.narrow) {
    WriteAs<Bf16>(workers, call);
  } else {
    WriteAs<float>(workers, call);
  }
  if (ReportsDrops(call, dropped, Dropped(table))) PrintDrops(table.width, Dropped(table));
  if ((call.control->phases & kAudit) == 0) return;
  for (int32_t segment = 0; segment < table.segments; ++segment) Raise(Audit(table.heads[segment]));
}

}  // namespace jzch::cpu
