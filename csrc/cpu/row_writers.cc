// The last stage of a write, for one segment on one thread. UpdateRows applies an optimizer's rule,
// StartRows only initialises new rows and fresh state, and StoreRows assigns, puts or erases.
#include "cpu/row_writers.h"

#include <algorithm>

#include "common/bookkeeping.h"
#include "common/rules.h"

namespace jzch::cpu {
namespace {

template <class T>
T* WeightsOf(const WriteCall& call, int64_t row) {
  return static_cast<T*>(call.table.weights) + row * call.table.width;
}

uint32_t* StateOf(const WriteCall& call, int64_t row) {
  return call.state + row * call.state_width;
}

void PrefetchFirstRows(const WriteCall& call, const Groups& groups) {
  for (int32_t i = 0; i < Min(groups.size(), kPrefetchDistance); ++i) {
    PrefetchRow(call, Max(groups[i].row, 0));
  }
}

// Gives a newly admitted row its initial vector, and zeroes the optimizer state of a fresh row.
template <class T>
__attribute__((noinline)) void StartRow(const WriteCall& call, const Groups& groups,
                                        const Group& group) {
  if (group.admitted) {
    const uint64_t hash = groups.hash(group);
    T* row = WeightsOf<T>(call, group.row);
    Vectorised(
        [&] { FillInitial(call.table, groups.table_index(), hash, 0, call.table.width, row); });
  }
  if ((call.table.slots[group.row].score & kFresh) != 0) {
    std::fill_n(StateOf(call, group.row), call.state_width, 0);
  }
}

template <class T, class Rule>
void UpdateColumns(Rule rule, T* __restrict w, const float* __restrict g,
                   uint32_t* __restrict state, int32_t width, RoundingNoise noise) {
  if constexpr (Rule::kMayCap) {
    if (rule.Caps()) {
      rule.Cap(SumOver(width, [&](int64_t i) { return rule.NextSquare(Widen(w[i]), g[i]); }));
    }
  }
  ForEachTile<64 / sizeof(T)>(width, [&](auto tile, int64_t column) {
    for (int64_t i = column; i < column + tile; ++i) {
      const auto word = [&](int64_t v) -> uint32_t& { return state[v * width + i]; };
      w[i] = UpdateColumn(rule, w[i], g[i], word, noise[i]);
    }
  });
}

// Applies a rule to a few groups at a time. Each stage is a loop over those groups, so that the
// latencies of their square roots and divisions overlap.
template <class T, class Rule>
class Trainer {
 public:
  // The trainer copies the call, so that no store can alias it. Setting the fields that the
  // template arguments determine lets the compiler fold them as constants.
  Trainer(const WriteCall& call, uint32_t now, const Groups& groups, const GroupSums& gradients)
      : shared_(call),
        groups_(groups),
        gradients_(gradients),
        call_(call),
        now_(now),
        rule_(RuleOf<Rule>(*call.control)) {
    call_.operation = OnlyTrains(call) ? Operation::kTrain : Operation::kUpdate;
    call_.state_width = Rule::kVectors * width() + Rule::kScalars;
    call_.table.bf16 = sizeof(T) == sizeof(Bf16);
  }

  // The first cache lines of later rows are prefetched in a tight loop, where stalls on the TLB
  // overlap. Some processors drop prefetches that come so fast, so two of the stages then prefetch
  // every line again, one row at a time.
  void Run() const {
    float squares[GroupSums::kMostGroups];
    Rule rules[GroupSums::kMostGroups];
    const auto prefetch_weights = [&](int64_t row) { PrefetchWeights(call_, row); };
    const auto prefetch_the_rest = [&](int64_t row) { PrefetchSlotAndState(call_, row); };
    const auto prefetch_nothing = [](int64_t /*row*/) {};
    for (int32_t first = 0, count = 0; first < groups_.size(); first += count) {
      count = gradients_.Add(groups_, first);
      const Group* some = &groups_[first];
      const auto for_each_row = [&](auto prefetch, auto act) {
        for (int64_t i = 0; i < count; ++i) {
          prefetch(Max(some[i + kPrefetchDistance / 2].row, 0));
          if (__builtin_expect(some[i].row >= 0, 1)) act(i, some[i].row);
        }
      };
      for (int64_t i = 0; i < count; ++i) {
        PrefetchRowStart(call_, Max(some[i + kPrefetchDistance].row, 0));
      }
      for_each_row(prefetch_weights, [&](int64_t i, int32_t row) {
        Touch(some[i]);
        if constexpr (Rule::kRowwise) squares[i] = SquareOf(row, gradients_[i]);
      });
      if constexpr (Rule::kRowwise) {
        for_each_row(prefetch_nothing,
                     [&](int64_t i, int32_t row) { rules[i] = Prepared(row, squares[i]); });
      }
      for_each_row(prefetch_the_rest, [&](int64_t i, int32_t row) {
        const Slot& slot = call_.table.slots[row];
        const RoundingNoise noise(groups_.hash(Join(slot.low, slot.high)), rule_.step);
        UpdateColumns(Rule::kRowwise ? rules[i] : rule_, WeightsOf<T>(call_, row), gradients_[i],
                      StateOf(call_, row), width(), noise);
      });
    }
  }

 private:
  int32_t width() const { return call_.table.width; }

  void Touch(const Group& group) const {
    Slot& slot = call_.table.slots[group.row];
    if (__builtin_expect(group.admitted || (slot.score & kFresh) != 0, 0)) {
      StartRow<T>(shared_, groups_, group);
    }
    const Slot touched = Touched(call_, slot, now_);
    slot.stamp = touched.stamp;
    slot.score = touched.score;
  }

  float SquareOf(int32_t row, const float* g) const {
    const T* w = WeightsOf<T>(call_, row);
    return SumOver(width(), [&](int64_t i) { return rule_.Square(Widen(w[i]), g[i]); });
  }

  Rule Prepared(int32_t row, float square) const {
    Rule rule = rule_;
    rule.Prepare(square / static_cast<float>(width()),
                 StateOf(call_, row) + int64_t{Rule::kVectors} * width());
    return rule;
  }

  const WriteCall& shared_;
  const Groups& groups_;
  const GroupSums& gradients_;
  WriteCall call_;
  uint32_t now_;
  Rule rule_;
};

template <class T, class Rule>
void UpdateRows(const WriteCall& call, uint32_t now, const Groups& groups,
                const GroupSums& gradients) {
  PrefetchFirstRows(call, groups);
  Vectorised([&] { Trainer<T, Rule>(call, now, groups, gradients).Run(); });
}

// Few rows are new, so only slots are prefetched.
template <class T>
void StartRows(const WriteCall& call, uint32_t now, const Groups& groups,
               const GroupSums& /*gradients*/) {
  PrefetchSlots(call.table, groups);
  for (const Group& group : groups) {
    if (group.row < 0) continue;
    StartRow<T>(call, groups, group);
    call.table.slots[group.row] = Touched(call, call.table.slots[group.row], now);
  }
}

template <class T>
void StoreRows(const WriteCall& call, uint32_t now, const Groups& groups,
               const GroupSums& /*gradients*/) {
  PrefetchFirstRows(call, groups);
  Vectorised([&] {
    const int32_t width = call.table.width;
    for (int32_t i = 0; i < groups.size(); ++i) {
      PrefetchRow(call, Max(groups[i + kPrefetchDistance].row, 0));
      const Group& group = groups[i];
      if (group.row < 0) continue;
      T* weights = WeightsOf<T>(call, group.row);
      if (call.is(Operation::kErase)) {
        std::fill_n(weights, width, T{});
        continue;
      }
      const auto value_at = [&](int64_t place) {
        return call.values.at<const float>(groups.at(place).bag);
      };
      const int64_t last = group.first + group.size - 1;
      Prefetch(value_at(last + kPrefetchDistance), ValueWidth(call) * sizeof(float));
      const float* value = value_at(last);
      for (int32_t c = 0; c < width; ++c) weights[c] = Round<T>(value[c]);
      if (call.is(Operation::kPut)) PutRecord(call, group.row, value, 0, 1);
      call.table.slots[group.row] = Touched(call, call.table.slots[group.row], now);
    }
  });
}

}  // namespace

RowWriter WriterOf(const WriteCall& call) {
  RowWriter writer = nullptr;
  WithElement(call.table.bf16, [&](auto element) {
    using T = decltype(element);
    writer = IsUpdate(call) ? StartRows<T> : StoreRows<T>;
    if (!AppliesRule(call)) return;
    WithRule(call.rule, [&](auto rule) { writer = UpdateRows<T, decltype(rule)>; });
  });
  return writer;
}

}  // namespace jzch::cpu
