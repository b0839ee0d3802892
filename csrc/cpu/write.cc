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

// Calls act(i, weights, state) for each of these groups that has a row, and fetches later ones.
template <class T, class Act>
void ForEachRow(const WriteCall& call, uint32_t now, const Groups& groups, int32_t first,
                int32_t end, Act act) {
  const int64_t width = call.table.width;
  const int64_t state_width = call.state_width;
  T* weights = static_cast<T*>(call.table.weights);
  for (int32_t i = first == 0 ? -kRowsAhead : first; i < end; ++i) {
    if (i < groups.size() - kRowsAhead && groups[i + kRowsAhead].row >= 0) {
      const Group& next = groups[i + kRowsAhead];
      Prefetch(weights + next.row * width, width * sizeof(T));
      Prefetch(call.state + next.row * state_width, state_width * sizeof(uint32_t));
      Prefetch(groups.terms(next)->row, call.value_width * sizeof(float));
      Prefetch(&call.table.slots[next.row]);
    }
    if (i < 0 || groups[i].row < 0) continue;
    const int32_t row = groups[i].row;
    act(i, weights + row * width, call.state + row * state_width);
    if (call.action != kRemove) call.table.slots[row] = Touched(call, call.table.slots[row], now);
  }
}

// Sums the gradients of a block of groups that need it, and then updates the block's rows. That
// keeps the sums' unpredictable lengths out of the loop that waits for memory.
template <class T, class Rule>
void UpdateRows(const WriteCall& call, uint32_t now, const Groups& groups) {
  constexpr int32_t kBlock = 64;
  const int32_t width = call.table.width;
  const int32_t block = std::clamp((1 << 12) / width, 1, kBlock);
  thread_local Reused<float> memory;
  float* part = memory.Take((block + size_t{1}) * width);
  Rule rule{};
  rule.c = *call.control;
  for (int32_t first = 0, end = 0; first < groups.size(); first = end) {
    end = first + Min(block, groups.size() - first);
    const float* gradients[kBlock];
    int32_t summed[kBlock];
    int32_t sums = 0;
    for (int32_t i = first; i < end; ++i) {
      const Term<float>& term = *groups.terms(groups[i]);
      gradients[i - first] = term.row;
      summed[sums] = i;
      sums +=
          int32_t{groups[i].row >= 0} & (int32_t{groups[i].size > 1} | int32_t{term.scale != 1});
    }
    for (int32_t k = 0; k < sums; ++k) {
      float* sum = part + (k + int64_t{1}) * width;
      groups.Sum(groups[summed[k]], width, sum, part);
      gradients[summed[k] - first] = sum;
    }
    ForEachRow<T>(call, now, groups, first, end, [&](int32_t i, T* weights, uint32_t* state) {
      const Group& group = groups[i];
      if (group.admitted) {
        InitialVector(call.table.members[groups.member()], group.hash).Fill(0, width, weights);
      }
      if ((call.table.slots[group.row].score & kFresh) != 0) {
        std::fill_n(state, call.state_width, 0);
      }
      const RoundingNoise noise(group.hash, rule.c.step);
      UpdateRow(rule, weights, gradients[i - first], state, width, noise);
    });
  }
}

template <class T>
void StoreRows(const WriteCall& call, uint32_t now, const Groups& groups) {
  const int32_t width = call.table.width;
  ForEachRow<T>(call, now, groups, 0, groups.size(),
                [&](int32_t g, T* weights, uint32_t* /*state*/) {
                  if (call.action == kRemove) {
                    std::fill_n(weights, width, T{});
                    return;
                  }
                  const float* value = groups.terms(groups[g])[groups[g].size - 1].row;
                  for (int32_t i = 0; i < width; ++i) weights[i] = Round<T>(value[i]);
                  if (call.action == kPut) PutRecord(call, groups[g].row, value, 0, 1);
                });
}

template <class WriteRows>
void ForEachSegment(const Workers& workers, const WriteCall& call, WriteRows write_rows) {
  const Partition partition(workers, RouterOf(call.table), call.batch);
  ParallelFor(workers, call.table.segments, call.batch.size, [&](int64_t task) {
    const auto segment = static_cast<int32_t>(task);
    const Groups groups(partition, segment, call.values, call.value_width);
    if (AssignRows(call, segment, groups)) {
      // No store can alias a copy, so it stays in registers.
      const Control control = *call.control;
      WriteCall own = call;
      own.control = &control;
      write_rows(own, Now(call, call.table.heads[segment]), groups);
    }
    if ((call.control->phases & kFinish) != 0) RecordFinish(call, segment);
  });
}

template <class T>
void WriteAs(const Workers& workers, const WriteCall& call) {
  const bool updated = WithRule(call.action, [&](auto rule) {
    ForEachSegment(workers, call,
                   [](const auto&... all) { UpdateRows<T, decltype(rule)>(all...); });
  });
  if (!updated) ForEachSegment(workers, call, [](const auto&... all) { StoreRows<T>(all...); });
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
  if (ReportsDrops(call, dropped, Dropped(table))) PrintDrops(table.width, Dropped(table));
  if ((call.control->phases & kAudit) == 0) return;
  for (int32_t segment = 0; segment < table.segments; ++segment) Raise(Audit(table.heads[segment]));
}

}  // namespace jzch::cpu
