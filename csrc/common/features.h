// The arguments of a lookup. One call reads any number of features, from any number of stacks, and
// writes all their vectors into one array.
#pragma once

#include <vector>

#include "common/calls.h"

namespace jzch {

// The encoding of a feature's entries, which decides the Inputs that it reads.
enum class Form : int32_t {
  kFlat,  // A Batch: `low`, `high`, `table_ids`, and perhaps `bag_ids` and `weights`.
  // The leaves of Ids or Bags. `present` replaces `table_ids`, and `bag_ids` are relative to a
  // ramp. See Feature::slots.
  kArrays,
  // A jzch.batch, whose `words` have a row for each example. See jzch/_inputs/_row_layout.py.
  kRows,
};

enum class Combiner : int32_t { kSum, kMean, kSqrtn };

// The input arrays, which all the features share. An array that no feature uses is null. The
// contents are never trusted.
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
  int32_t table_index;  // The table in the stack. A kFlat feature has one for each entry instead.
  Combiner combiner;
  // The feature has `size` entries in `bags` bags.
  int32_t size, bags;
  int32_t first_entry;  // Where its entries start in the stack's Records.
  int32_t place, step;  // Bag b's vector has the number place + b * step in the output.
  // The offsets of the feature's data, in the input arrays or, for kRows, in each row. An offset is
  // kNone if the feature has no such data. A feature with bag ids is jagged. In any other, the bags
  // are equal runs of entries.
  int32_t ids, bag_ids, weights, tallies, presence, links;
  // For kRows, each row has `slots` entries. For jagged kArrays, an entry's bag is its relative bag
  // id plus a ramp, which rises by `rise` after every `slots` entries.
  int32_t slots, rise;

  JZCH_HD bool jagged() const { return bag_ids != kNone; }
  JZCH_HD bool weighted() const { return weights != kNone; }
  JZCH_HD int32_t length() const { return size / bags; }
  JZCH_HD int32_t PlaceOf(int32_t bag) const { return place + bag * step; }
};

// One entry of a feature, decoded.
struct Item {
  uint64_t id;
  // Negative if the id is missing. It may also be past the stack's last table.
  int32_t table_index;
  int32_t bag;  // It may be out of range, and the entry then counts as missing.
  float weight;
};

// In a jzch.batch, this bit of an entry's bag id is set if the id is present.
constexpr uint32_t kPresentBit = 1U << 31;

// Returns entry / slots, which is the entry's row for kRows and its step of the ramp for jagged
// kArrays. Other features do not need it, and get 0.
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

// Decodes an entry. The caller does the two divisions, so that it can do them quickly: `run` is
// RunOf the entry, and `bag` is entry / length() unless the feature is jagged. A jagged entry's bag
// is computed in uint32, because untrusted terms may overflow.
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
      if ((row[feature.presence + bit / 32] >> bit % 32 & 1) != 0) {
        item.table_index = feature.table_index;
      }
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

// Returns a bag's *tally*, the word in which Bags and a jzch.batch keep its number of present ids.
JZCH_HD int32_t TallyOf(const Inputs& in, const Feature& feature, int32_t bag) {
  if (feature.form == Form::kArrays) return in.tallies[feature.tallies + bag];
  return static_cast<int32_t>(in.words[int64_t{bag} * in.row_words + feature.tallies]);
}

// A negative tally has the count in this many low bits, and a sum of the bag's ids above them. Any
// other tally is only a count.
constexpr int kCountBits = 15;

// The number of present ids in a bag of a jagged feature that is not kFlat.
JZCH_HD int32_t CountOf(const Inputs& in, const Feature& feature, int32_t bag) {
  const int32_t tally = TallyOf(in, feature, bag);
  return tally < 0 ? tally & ((1 << kCountBits) - 1) : tally;
}

// Returns the factor that the combiner applies to the sum of a bag with `count` present ids.
JZCH_HD float FactorOf(Combiner combiner, int32_t count) {
  const auto size = static_cast<float>(Max(count, 1));
  return combiner == Combiner::kSum ? 1 : 1 / (combiner == Combiner::kMean ? size : sqrtf(size));
}

// Checks that a jagged feature is *intact*, which means that its entries still match its bags.
// Slicing every leaf of a batch breaks that, since entries and bags have different lengths. Each
// entry and each bag adds a term, and the terms of an intact feature cancel. BagArrays.intact and
// _row_layout.is_intact of jzch/_inputs make the same check.
struct BagChecksum {
  uint32_t counts, ids;
  // The bags whose tallies have no sum of ids. If there are any, `ids` is not checked.
  uint32_t long_bags;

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

// The terms of an entry and of a bag. Both need a feature for which HasChecksum is true.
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
  // Each row adds a hash of its boundary with the row above, and subtracts a hash of its boundary
  // with the row below. Rows that were made together, and are still in order, cancel.
  const uint32_t* links = in.words + int64_t{bag} * in.row_words + feature.links;
  const uint32_t before = links[0], after = links[1], checksum = links[2];
  const auto join = [=](uint32_t place, uint32_t row) {
    return Mix32(Mix32(Mix32(place) + checksum) + row) | 1;
  };
  return {(before > 0 ? join(before, bag) : 0) - (after > 0 ? join(before + 1, bag + 1) : 0), 0, 0};
}

// A lookup's results for each entry of a stack's features. All but `rows` are null unless a
// gradient is wanted. The update then takes them as its Batch, with the cotangent of the lookup's
// output as its values.
struct Records {
  int32_t* rows;  // The row that the entry read, or a negative number.
  uint32_t *low, *high;
  int32_t* table_ids;  // kNone if the entry is missing, or its feature is not intact.
  // The number of its bag's vector in the output. A missing entry has some number in range.
  int32_t* bag_ids;
  float* scales;  // Its weight times its bag's factor. This is also null if all would be 1.
};

// One stack of a lookup. `Stored` is Table or FrozenTable.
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
  // Each feature has at least one bag, and together their vectors cover the output.
  std::vector<Feature> features;
  Inputs inputs;
  Vectors<void> out;
  bool unseen_zeros;  // An id without a row reads zeros, not its initial vector.
  // Whether no other device waits for this one. If so, a backend may raise an error on a fault.
  // Otherwise it must give NaN, or the other devices would wait for ever.
  bool alone;
  uint32_t* token;  // [2]: set to zeros. XLA runs a write that takes this token after this read.
};

}  // namespace jzch
