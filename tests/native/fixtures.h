// Tables and batches for the programs that drive kernels without XLA. Every array has its exact
// size, so that AddressSanitizer sees any step outside it.
#pragma once

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "common/features.h"
#include "common/rules.h"
#include "common/vectors.h"

namespace jzch {

constexpr int32_t kSegments = 8;
constexpr int32_t kRows = 700;
constexpr int32_t kBuckets = 89;
constexpr int32_t kLines = 88;
constexpr size_t kAllRows = size_t{kSegments} * kRows;
constexpr int32_t kIds = 9000;  // Enough for four threads.

// Numbers of distinct ids that fit in a table, and that overflow it.
constexpr uint32_t kFitting = 4000;
constexpr uint32_t kOverflowing = 12000;

struct OwnedTable {
  OwnedTable(int32_t rule, int32_t width, bool bf16, Policies policies = {})
      : rule(rule),
        width(width),
        bf16(bf16),
        policies(policies),
        weights(kAllRows * width * (bf16 ? 2 : 4)) {
    WithRule(rule, [&](auto kind) { state_width = kind.kVectors * width + kind.kScalars; });
    state.resize(kAllRows * state_width);
    std::fill(std::begin(control.settings), std::end(control.settings), BitCast<uint32_t>(0.5F));
    if (rule == Adagradw::kNumber) {  // Its warm-up would never end.
      const AdagradwSettings settings{1, 0.25F, Growth::kSqrt, 1, 1};
      memcpy(control.settings, &settings, sizeof(settings));
    }
    for (int32_t segment = 0; segment < kSegments; ++segment) {
      heads[segment].format = kFormat;
      heads[segment].position = segment;
      links[segment].rule = rule;
    }
  }

  Table table() {
    return {weights.data(),
            slots.data(),
            index.data(),
            free.data(),
            heads.data(),
            layouts.data(),
            static_cast<int32_t>(layouts.size()),
            kSegments,
            kRows,
            kBuckets,
            width,
            bf16,
            sketch.data(),
            kLines};
  }

  // Returns a write for the next step, or for the current step if it is kTrain or kPrepare. The
  // caller sets its batch.
  WriteCall NextWrite(Operation operation) {
    WriteCall call{};
    call.table = table();
    call.operation = operation;
    call.rule = rule;
    call.policies = policies;
    call.control = &control;
    if (IsUpdate(call) || call.is(Operation::kPut)) {
      call.state = state.data();
      call.state_width = state_width;
    }
    if (IsUpdate(call)) call.links = links.data();
    if (!OnlyTrains(call)) ++control.step;
    return call;
  }

  int32_t rule, width, state_width = 0;
  bool bf16;
  Policies policies;
  Control control{kAllPhases, 0, 0, 0, kErase, ~0U, 1, {}};
  std::vector<TableLayout> layouts{
      {kSegments, 0, kSegments, kSegments, 1, 2, kInitNormal, 0, 0.1F, 0, kMagic, 0}};
  std::vector<char> weights;
  std::vector<Slot> slots = std::vector<Slot>(kAllRows);
  std::vector<Bucket> index = std::vector<Bucket>(size_t{kSegments} * kBuckets);
  std::vector<uint32_t> free = std::vector<uint32_t>(kAllRows);
  std::vector<Head> heads = std::vector<Head>(kSegments);
  std::vector<SketchLine> sketch = std::vector<SketchLine>(size_t{kSegments} * kLines);
  std::vector<Link> links = std::vector<Link>(kSegments);
  std::vector<uint32_t> state;
};

// How a batch is divided.
struct Bags {
  int32_t count;
  int32_t length;  // The length of every bag, if `bag_ids` is empty.
  std::vector<int32_t> table_ids, bag_ids;
};

inline Bags EqualBags(int32_t length) {
  return {kIds / length, length, std::vector<int32_t>(kIds - kIds % length), {}};
}

// Short bags. The first and last few entries have bag ids that are out of range.
inline Bags JaggedBags(std::mt19937& random) {
  Bags bags{kIds / 3, 0, std::vector<int32_t>(kIds), std::vector<int32_t>(kIds)};
  for (int32_t& bag_id : bags.bag_ids) {
    bag_id = static_cast<int32_t>(random() % (bags.count + 20)) - 10;
  }
  std::sort(bags.bag_ids.begin(), bags.bag_ids.end());
  return bags;
}

// Two features, each with two long bags among its short ones. As in a collection, a feature's
// padding has the bag id of the next feature's first bag.
inline Bags PaddedBags(std::mt19937& random, size_t padding) {
  Bags bags{};
  const auto append = [&](size_t entries, int32_t table_index) {
    bags.table_ids.insert(bags.table_ids.end(), entries, table_index);
    bags.bag_ids.insert(bags.bag_ids.end(), entries, bags.count);
  };
  for (int feature = 0; feature < 2; ++feature) {
    for (int bag = 0; bag < 200; ++bag, ++bags.count) {
      append(bag == 0    ? 2000 + random() % 1000
             : bag == 70 ? 1000 + random() % 500
                         : random() % 8,
             0);
    }
    append(padding, kNone);
  }
  return bags;
}

// Random entries, with one very frequent id, and with some table indices that are out of range.
struct Entries {
  Entries(std::mt19937& random, Bags shape, uint32_t distinct, int32_t width)
      : bags(std::move(shape)), values(static_cast<size_t>(bags.count) * width) {
    for (int32_t& table_index : bags.table_ids) {
      low.push_back(random() % 8 == 0 ? 0 : random() % distinct);
      high.push_back(low.back() % 3);
      scales.push_back(static_cast<float>(random() % 3));
      if (table_index == 0 && random() % 16 == 0) table_index = static_cast<int32_t>(random());
    }
    for (float& value : values) value = static_cast<float>(random() % 5) - 2;
  }

  int32_t size() const { return static_cast<int32_t>(low.size()); }
  uint64_t id(int32_t i) const { return Join(low[i], high[i]); }
  int64_t bag(int32_t i) const { return bags.bag_ids.empty() ? i / bags.length : bags.bag_ids[i]; }
  bool counts(int32_t i) const {
    return bags.table_ids[i] == 0 && bag(i) >= 0 && bag(i) < bags.count;
  }

  Batch batch() const {
    const int32_t* bag_ids = bags.bag_ids.empty() ? nullptr : bags.bag_ids.data();
    return {low.data(), high.data(), bags.table_ids.data(), bag_ids, scales.data(), size(),
            bags.count, bags.length};
  }

  Bags bags;
  std::vector<uint32_t> low, high;
  std::vector<float> scales, values;
};

}  // namespace jzch
