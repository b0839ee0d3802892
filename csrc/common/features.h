// The arguments of a lookup. One call reads any number of features, from any number of stacks, and
// writes all their vectors into one array.
#pragma once

#include <vector>

#include "common/calls.h"

namespace jzch {

// Which of the Inputs a feature's entries are in.
enum class Form : int32_t {
  kFlat,    // A Batch: `low`, `high`, `table_ids`, and perhaps `bag_ids` and `weights`.
  kArrays,  // The leaves of Ids or Bags: `present` stands for `table_ids`, and `bag_ids` are
            // relative.
  kRows,    // A jzch.batch. jzch/_inputs/_row_layout.py describes its `words`.
};

enum class Combiner : int32_t { kSum, kMean, kSqrtn };

// The arrays of all the features. Those that no feature uses are null. Contents are never trusted.
struct Inputs {
  const uint32_t* low;
  const uint32_t* high;
  const int32_t* table_ids;
  const uint8_t* present;
  const int32_t* bag_ids;
  const float* weights;
  const int32_t* tallies;
  const uint32_t* words;  // [examples, row_words]
  int32_t row_words;
};

// One feature's descriptor. jzch/_base/_contract.py has the same words in the same order.
struct Feature {
  Form form;
  int32_t stack;
  int32_t table_index;  // Unless it is kFlat.
  Combiner combiner;
  int32_t size, bags;
  int32_t first_entry;  // Among the stack's Records.
  int32_t place, step;  // The vector of bag b is that of number place + b * step in the output.
  // Where its data start, in the arrays or in a row; kNone if it has none. It is jagged if it has
  // bag ids, and otherwise its bags are equal runs of entries.
  int32_t ids, bag_ids, weights, tallies, presence, links;
  // kRows: `slots` entries lie in each row. Bags: the ramp rises by `rise` every `slots` entries.
  int32_t slots, rise;

  JZCH_HD bool jagged() const { return bag_ids != kNone; }
  JZCH_HD bool weighted() const { return weights != kNone; }
  JZCH_HD int32_t length() const { return size / bags; }
  JZCH_HD int32_t PlaceOf(int32_t bag) const { return place + bag * step; }
};

// What a feature says of one entry.
struct Item {
  uint64_t id;
  int32_t table_index;  // Negative if the id is missing. It may be past the stack's last.
  int32_t bag;          // It may be out of range, and the entry then counts as missing.
  float weight;
};

constexpr uint32_t kPresentBit = 1U << 31;

// The run of `slots` entries that an entry is in, if the feature has such runs.
JZCH_HD int32_t RunOf(const Feature& feature, int32_t entry) {
  const bool ramps = feature.form == Form::kArrays && feature.jagged();
  return feature.form == Form::kRows || ramps ? entry / feature.slots : 0;
}

JZCH_HD float WeightOf(const Inputs& in, const Feature& feature, int32_t entry, int32_t run) {
  if (!feature.weighted()) return 1;
  if (feature.form != Form::kRows) return in.weights[feature.weights + entry];
  const uint32_t* row = in.words + int64_t{run} * in.row_words;
  return BitCast<float>(row[feature.weights + (entry - run * feature.slots)]);
}

JZCH_HD float WeightOf(const Inputs& in, const Feature& feature, int32_t entry) {
  return WeightOf(in, feature, entry, RunOf(feature, entry));
}

// A bag's number is computed in uint32, since its terms are not trusted. The caller divides: `run`
// is RunOf the entry, and `bag` is entry / length() unless the feature is jagged.
JZCH_HD Item ItemOf(const Inputs& in, const Feature& feature, int32_t entry, int32_t run,
                    int32_t bag) {
  Item item{0, kNone, bag, WeightOf(in, feature, entry, run)};
  if (feature.form == Form::kRows) {
    const int32_t example = run, slot = entry - example * feature.slots;
    const uint32_t* row = in.words + int64_t{example} * in.row_words;
    item.id = Join(row[feature.ids + 2 * slot], row[feature.ids + 2 * slot + 1]);
    if (feature.jagged()) {
      const uint32_t bag_id = row[feature.bag_ids + slot];
      if (bag_id >= kPresentBit) item.table_index = feature.table_index;
      item.bag = static_cast<int32_t>((bag_id & ~kPresentBit) - row[feature.links] + example);
    } else {
      const int32_t bit = feature.ids / 2 + slot;
      if ((row[feature.presence + bit / 32] >> bit % 32 & 1) != 0)
        item.table_index = feature.table_index;
    }
    return item;
  }
  const int32_t at = feature.ids + entry;
  item.id = Join(in.low[at], in.high[at]);
  if (feature.form == Form::kFlat) {
    item.table_index = in.table_ids[at];
  } else if (in.present[at] != 0) {
    item.table_index = feature.table_index;
  }
  if (feature.jagged()) {
    const uint32_t ramp =
        feature.form == Form::kFlat ? 0 : static_cast<uint32_t>(run) * feature.rise;
    item.bag = static_cast<int32_t>(in.bag_ids[feature.bag_ids + entry] + ramp);
  }
  return item;
}

JZCH_HD Item ItemOf(const Inputs& in, const Feature& feature, int32_t entry) {
  return ItemOf(in, feature, entry, RunOf(feature, entry),
                feature.jagged() ? 0 : entry / feature.length());
}

JZCH_HD bool IsPresent(const Feature& feature, const Item& item, int32_t table_count) {
  return static_cast<uint32_t>(item.table_index) < static_cast<uint32_t>(table_count) &&
         static_cast<uint32_t>(item.bag) < static_cast<uint32_t>(feature.bags);
}

// The word that Bags and a jzch.batch keep for each bag of a jagged feature.
JZCH_HD int32_t TallyOf(const Inputs& in, const Feature& feature, int32_t bag) {
  if (feature.form == Form::kArrays) return in.tallies[feature.tallies + bag];
  return static_cast<int32_t>(in.words[int64_t{bag} * in.row_words + feature.tallies]);
}

constexpr int kCountBits = 15;  // A negative tally has a count in these, and a sum of ids above.

// The number of present ids in a bag of a jagged feature that is not kFlat.
JZCH_HD int32_t CountOf(const Inputs& in, const Feature& feature, int32_t bag) {
  const int32_t tally = TallyOf(in, feature, bag);
  return tally < 0 ? tally & ((1 << kCountBits) - 1) : tally;
}

// What the sum of a bag with so many present ids is multiplied by.
JZCH_HD float FactorOf(Combiner combiner, int32_t count) {
  const auto size = static_cast<float>(Max(count, 1));
  return combiner == Combiner::kSum ? 1 : 1 / (combiner == Combiner::kMean ? size : sqrtf(size));
}

// Whether a jagged feature's entries are still those of its bags, which a cut of every leaf parts.
// Each entry and each bag gives a term, and the terms of an intact feature cancel. This is
// BagArrays.intact and _row_layout.is_intact of jzch/_inputs.
struct BagChecksum {
  uint32_t counts, ids;
  uint32_t long_bags;  // Their tallies have no sum of ids.

  JZCH_HD void Add(const BagChecksum& term) {
    counts += term.counts;
    ids += term.ids;
    long_bags += term.long_bags;
  }

  JZCH_HD bool intact() const { return counts == 0 && (ids % (1U << 16) == 0 || long_bags != 0); }
};

JZCH_HD bool HasChecksum(const Feature& feature) {
  return feature.jagged() && feature.form != Form::kFlat;
}

JZCH_HD uint32_t BagHash(int32_t bag) {
  const uint32_t bits = (static_cast<uint32_t>(bag) + 1) * 0x9E3779B1U;
  return (bits ^ bits >> 15) | 1;
}

// Both terms are only for a feature that HasChecksum.
JZCH_HD BagChecksum EntryTerm(const Feature& feature, const Item& item) {
  if (feature.form == Form::kRows || item.table_index < 0) return {};
  return {BagHash(item.bag), BagHash(item.bag) * static_cast<uint32_t>(item.id), 0};
}

JZCH_HD BagChecksum BagTerm(const Inputs& in, const Feature& feature, int32_t bag) {
  if (feature.form == Form::kArrays) {
    const int32_t tally = TallyOf(in, feature, bag);
    const uint32_t minus = 0U - BagHash(bag);
    return {minus * CountOf(in, feature, bag), minus * (tally >> kCountBits), tally >= 0 ? 1U : 0U};
  }
  // A row adds a hash of the join above it, and takes away one of the join below it.
  const uint32_t* links = in.words + int64_t{bag} * in.row_words + feature.links;
  const uint32_t before = links[0], after = links[1], checksum = links[2];
  const auto join = [=](uint32_t place, uint32_t row) {
    return Mix32(Mix32(Mix32(place) + checksum) + row) | 1;
  };
  return {(before > 0 ? join(before, bag) : 0) - (after > 0 ? join(before + 1, bag + 1) : 0), 0, 0};
}

// What a lookup gives for each entry of a stack's features. All but `rows` are null unless a
// gradient is wanted. They are then the Batch of that gradient, whose values are the cotangent of
// the whole output.
struct Records {
  int32_t* rows;  // The row that the entry read, or a negative number.
  uint32_t *low, *high;
  int32_t* table_ids;  // kNone if it is missing, or its feature is not intact.
  int32_t* bag_ids;  // The number of its bag's vector in the output; any in range if it is missing.
  float* scales;     // Its weight times its bag's factor. Null too if all would be 1.
};

template <class Stored>
struct Stack {
  Stored table;
  Records records;
};

// A bag's vector is the sum of its entries' weighted vectors, in float32, times its factor. All the
// vectors of a feature that is not intact are NaN.
template <class Stored>
struct LookupCall {
  std::vector<Stack<Stored>> stacks;
  std::vector<Feature> features;  // Each has a bag. Their vectors cover the output.
  Inputs inputs;
  Vectors<void> out;
  bool unseen_zeros;  // An id without a row reads zeros, not its initial vector.
  bool alone;         // No other device waits for this one, so it may raise. Or it gives NaN.
  uint32_t* token;    // [2]: zeros. A write that takes it is ordered after this read.
};

}  // namespace jzch
