// Features as plain lists of entries, and the Inputs that encode them. This file only encodes, so
// it shares no decoding logic with the kernels.
#pragma once

#include <numeric>

#include "fixtures.h"

namespace jzch {

constexpr int32_t kExamples = 96;
// The examples are two batches joined, and each ends in padding. This is the size of the first.
constexpr int32_t kFirstPart = 40;

struct ColumnKind {
  Form form;
  bool jagged, weighted;
  bool pooled;  // If this is false, each entry is a bag of its own.
  Combiner combiner;
  int32_t slots;  // The entries for each example.
  int32_t stack, table_index;
};

struct Column : ColumnKind {
  struct Entry {
    uint64_t id;
    bool present;
    int32_t bag;
    float weight;
  };

  // An eighth of the ids are one hot id. With `fractions`, the weights make every sum round.
  Column(std::mt19937& random, const ColumnKind& kind, bool fractions) : ColumnKind(kind) {
    bags = pooled ? kExamples : kExamples * slots;
    for (int32_t i = 0; i < kExamples * slots; ++i) {
      const uint32_t low = random() % 8 == 0 ? 7 : random() % 1000 * 2654435761U;
      const bool present = random() % 8 != 0 || slots % 2 == 0;
      const float weight = fractions ? Unit(random()) : static_cast<float>(random() % 4) - 1;
      entries.push_back(
          {Join(low, low % 3), present, pooled ? i / slots : i, weighted ? weight : 1});
    }
    if (!jagged) return;
    CutPart(random, 0, kFirstPart);
    CutPart(random, kFirstPart, kExamples);
  }

  int32_t size() const { return static_cast<int32_t>(entries.size()); }

  std::vector<int32_t> Counts() const {
    std::vector<int32_t> counts(bags);
    for (const Entry& entry : entries) {
      if (entry.present) ++counts[entry.bag];
    }
    return counts;
  }

  int32_t bags;
  std::vector<Entry> entries;

 private:
  // Divides one part's entries into bags of random lengths. One bag takes half of them.
  void CutPart(std::mt19937& random, int32_t first_bag, int32_t end_bag) {
    const int32_t end = end_bag * slots;
    int32_t at = first_bag * slots;
    for (int32_t bag = first_bag; bag < end_bag; ++bag) {
      const auto length = static_cast<int32_t>(
          bag == first_bag + 5 ? (end_bag - first_bag) * slots / 2 : random() % (slots + 1));
      for (const int32_t stop = Min(at + length, end); at < stop; ++at) entries[at].bag = bag;
    }
    for (; at < end; ++at) entries[at] = {0, false, end_bag, 1};
  }
};

// The input arrays of some columns, and a descriptor for each. The caller sets where each
// descriptor's results go.
struct OwnedInputs {
  explicit OwnedInputs(const std::vector<Column>& columns) {
    for (const Column& column : columns) {
      features.push_back({column.form, column.stack, column.table_index, column.combiner,
                          column.size(), column.bags, 0, 0, 0, kNone, kNone, kNone, kNone, kNone,
                          kNone, column.slots, 0});
      if (column.form != Form::kRows) AddArrays(column, features.back());
    }
    LayOutRows(columns);
    for (size_t i = 0; i < columns.size(); ++i) {
      if (columns[i].form == Form::kRows) FillRows(columns[i], features[i]);
    }
    for (auto* array : {&low, &high}) array->shrink_to_fit();
    for (auto* array : {&table_ids, &bag_ids, &tallies}) array->shrink_to_fit();
    present.shrink_to_fit();
    weights.shrink_to_fit();
  }

  Inputs inputs() const {
    return {low.data(),     high.data(),    table_ids.data(), present.data(), bag_ids.data(),
            weights.data(), tallies.data(), words.data(),     row_words};
  }

  uint32_t* row(int32_t example) { return &words[size_t{1} * example * row_words]; }

  std::vector<Feature> features;
  std::vector<uint32_t> low, high, words;
  std::vector<int32_t> table_ids, bag_ids, tallies;
  std::vector<uint8_t> present;
  std::vector<float> weights;
  int32_t row_words = 0, links = 0;

 private:
  template <class T>
  static int32_t EndOf(const std::vector<T>& array) {
    return static_cast<int32_t>(array.size());
  }

  void AddArrays(const Column& column, Feature& feature) {
    const bool ramps = column.jagged && column.form == Form::kArrays;
    feature.ids = EndOf(low);
    if (column.jagged) feature.bag_ids = EndOf(bag_ids);
    if (column.weighted) feature.weights = EndOf(weights);
    feature.slots = ramps ? Max(2 * column.slots, 1) : 0;
    feature.rise = ramps ? 2 : 0;
    std::vector<uint32_t> sums(column.bags);
    for (int32_t i = 0; i < column.size(); ++i) {
      const Column::Entry& entry = column.entries[i];
      low.push_back(static_cast<uint32_t>(entry.id));
      high.push_back(static_cast<uint32_t>(entry.id >> 32));
      table_ids.push_back(entry.present ? column.table_index : i % 2 == 0 ? kNone : 1000);
      present.push_back(entry.present ? 1 : 0);
      if (column.jagged) bag_ids.push_back(entry.bag - (ramps ? i / feature.slots * 2 : 0));
      if (column.weighted) weights.push_back(entry.weight);
      if (entry.present) sums[entry.bag] += low.back();
    }
    if (!ramps) return;
    feature.tallies = EndOf(tallies);
    const std::vector<int32_t> counts = column.Counts();
    for (int32_t bag = 0; bag < column.bags; ++bag) {
      tallies.push_back(static_cast<int32_t>(1U << 31 | sums[bag] << 15 | counts[bag]));
    }
  }

  void LayOutRows(const std::vector<Column>& columns) {
    const auto take = [&](int32_t count) { return std::exchange(row_words, row_words + count); };
    const auto for_each = [&](auto visit) {
      for (size_t i = 0; i < columns.size(); ++i) {
        if (columns[i].form == Form::kRows) visit(columns[i], features[i]);
      }
    };
    for_each([&](const Column& column, Feature& feature) { feature.ids = take(2 * column.slots); });
    const int32_t presence = take(row_words / 64 + 1);
    links = take(3);
    for_each([&](const Column& column, Feature& feature) {
      if (column.weighted) feature.weights = take(column.slots);
      if (column.jagged) {
        feature.bag_ids = take(column.slots);
        feature.tallies = take(1);
        feature.links = links;
      } else {
        feature.presence = presence;
      }
    });
    words.resize(size_t{kExamples} * row_words);
    for (int32_t example = 0; example < kExamples; ++example) {
      const bool is_first = example < kFirstPart;
      row(example)[links] = example - (is_first ? 0 : kFirstPart);
      row(example)[links + 1] = (is_first ? kFirstPart : kExamples) - 1 - example;
      row(example)[links + 2] = is_first ? 0x1234 : 0xabcd;
    }
  }

  void FillRows(const Column& column, const Feature& feature) {
    for (int32_t i = 0; i < column.size(); ++i) {
      const Column::Entry& entry = column.entries[i];
      const int32_t example = i / column.slots, slot = i % column.slots;
      const uint32_t is_present = entry.present ? 1 : 0;
      uint32_t* to = row(example);
      memcpy(to + feature.ids + int64_t{2} * slot, &entry.id, sizeof(entry.id));
      if (column.weighted) to[feature.weights + slot] = BitCast<uint32_t>(entry.weight);
      if (column.jagged) {
        const int32_t first_bag = example < kFirstPart ? 0 : kFirstPart;
        to[feature.bag_ids + slot] = is_present << 31 | (entry.bag - first_bag);
        if (entry.present) ++row(entry.bag)[feature.tallies];
      } else {
        const int32_t bit = feature.ids / 2 + slot;
        to[feature.presence + bit / 32] |= is_present << bit % 32;
      }
    }
  }
};

}  // namespace jzch
