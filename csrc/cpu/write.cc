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

constexpr int32_t kAhead = 8;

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
  for (int32_t i = 0; i < width; ++i) {
    const auto word = [&](int v) -> uint32_t& { return state[v * width + i]; };
    w[i] = UpdateColumn(rule, w[i], g[i], word, noise[i]);
  }
}

// Calls act(group, weights, state) for each group that has a row, with the row fetched ahead.
template <class T, class Act>
void ForEachRow(const WriteCall& call, int32_t segment, const Groups& groups, Act act) {
  const Table& table = call.table;
  const int64_t width = table.width;
  const int64_t state_width = call.state_width;
  const uint32_t now = Now(call, table.heads[segment]);
  T* weights = static_cast<T*>(table.weights);
  for (int32_t i = -kAhead; i < groups.size(); ++i) {
    if (i + kAhead < groups.size() && groups[i + kAhead].row >= 0) {
      const Group& next = groups[i + kAhead];
      Prefetch(weights + next.row * width, width * sizeof(T));
      Prefetch(call.state + next.row * state_width, state_width * sizeof(uint32_t));
      if (call.values != nullptr) {
        Prefetch(call.values + int64_t{groups.terms(next)->bag} * call.value_width,
                 width * sizeof(float));
      }
    }
    if (i < 0 || groups[i].row < 0) continue;
    const int32_t row = groups[i].row;
    act(groups[i], weights + row * width, call.state + row * state_width);
    if (call.action != kRemove) table.slots[row] = Touched(call, table.slots[row], now);
  }
}

template <class T, class Rule>
void UpdateRows(const WriteCall& call, int32_t segment, const Groups& groups) {
  const Table& table = call.table;
  const int32_t width = table.width;
  thread_local Reused<float> memory;
  float* sum = memory.Take(size_t{2} * width);
  Rule rule{};
  rule.c = *call.control;
  ForEachRow<T>(call, segment, groups, [&](const Group& group, T* weights, uint32_t* state) {
    if (group.admitted) {
      const Member& member = table.members[call.batch.members[group.position]];
      InitialVector(member, group.hash).Fill(0, width, weights);
    }
    if ((table.slots[group.row].score & kFresh) != 0) std::fill_n(state, call.state_width, 0);
    const Term& first = *groups.terms(group);
    const float* gradient = call.values + int64_t{first.bag} * width;
    if (group.size > 1 || first.scale != 1) {
      groups.Sum(group, call.values, width, sum, sum + width);
      gradient = sum;
    }
    UpdateRow(rule, weights, gradient, state, width, RoundingNoise(group.hash, rule.c.step));
  });
}

template <class T>
void StoreRows(const WriteCall& call, int32_t segment, const Groups& groups) {
  const int32_t width = call.table.width;
  ForEachRow<T>(call, segment, groups, [&](const Group& group, T* weights, uint32_t* /*state*/) {
    if (call.action == kRemove) {
      std::fill_n(weights, width, T{});
      return;
    }
    const float* value =
        call.values + int64_t{groups.terms(group)[group.size - 1].bag} * call.value_width;
    for (int32_t i = 0; i < width; ++i) weights[i] = Round<T>(value[i]);
    if (call.action == kPut) PutRecord(call, group.row, value, 0, 1);
  });
}

template <class WriteRows>
void ForEachSegment(const Workers& workers, const WriteCall& call, WriteRows write_rows) {
  const Partition partition(workers, RouterOf(call.table), call.batch);
  ParallelFor(workers, call.table.segments, call.batch.size, [&](int64_t task) {
    const auto segment = static_cast<int32_t>(task);
    const Groups groups(partition.entries(segment), partition.size(segment));
    if (AssignRows(call, segment, groups)) write_rows(segment, groups);
    if ((call.control->phases & kFinish) != 0) RecordFinish(call, segment);
  });
}

template <class T>
void WriteAs(const Workers& workers, const WriteCall& call) {
  const bool updated = WithRule(call.action, [&](auto rule) {
    ForEachSegment(workers, call, [&](int32_t segment, const Groups& groups) {
      UpdateRows<T, decltype(rule)>(call, segment, groups);
    });
  });
  if (updated) return;
  ForEachSegment(workers, call, [&](int32_t segment, const Groups& groups) {
    StoreRows<T>(call, segment, groups);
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
  AdviseHugePages(table.weights, rows * table.width * (table.narrow ? 2 : 4));
  AdviseHugePages(table.slots, rows * sizeof(Slot));
  AdviseHugePages(table.index, sizeof(Bucket) * table.segments * table.buckets);
  AdviseHugePages(call.state, rows * call.state_width * sizeof(uint32_t));

  const uint64_t dropped = Dropped(table);
  if (table.narrow) {
    WriteAs<Bf16>(workers, call);
  } else {
    WriteAs<float>(workers, call);
  }
  ReportDrops(call, dropped, Dropped(table));
  if ((call.control->phases & kAudit) == 0) return;
  for (int32_t segment = 0; segment < table.segments; ++segment) Raise(Audit(table.heads[segment]));
}

}  // namespace jzch::cpu
