// The settings for each stack that come in a call's attributes, and the checks that a feature's
// descriptor stays within the arrays. jzch/ffi/_kernels.py writes these words.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "common/features.h"
#include "common/small_vector.h"

namespace jzch {

// The settings of a stack that is read.
struct StackSettings {
  // These three describe a frozen table. For a live table, the arrays' types and shapes do.
  int32_t storage, bf16, width;
  int32_t on_host;  // Whether a live table's weights are in host memory.
};

struct WriteSettings {
  int32_t rule;
  int32_t state_width;
  int32_t unaliased_weights,
      // An unaliased array is written in place, but is not among the results. XLA cannot always
      // alias an array in host memory; see jzch/ffi/_calls.py.
      unaliased_state;
  int32_t timed, trusts_hints;
  Policies policies;
};

// The sizes of a lookup's Inputs, and of its output.
struct Extents {
  int32_t ids, table_ids, present, bag_ids, weights, tallies;
  int32_t examples, row_words;
  int64_t elements;
};

inline bool Within(int64_t first, int64_t count, int64_t size) {
  return first >= 0 && count >= 0 && first + count <= size;
}

inline bool FitsRows(const Feature& f, const Extents& has) {
  const auto in_row = [&](int64_t at, int64_t count) { return Within(at, count, has.row_words); };
  if (f.slots <= 0 || f.size != int64_t{has.examples} * f.slots) return false;
  if (!in_row(f.ids, int64_t{2} * f.slots)) return false;
  if (f.weighted() && !in_row(f.weights, f.slots)) return false;
  if (!f.jagged()) return in_row(f.presence, CeilDiv(f.ids / 2 + f.slots, 32));
  return f.bags == has.examples && in_row(f.bag_ids, f.slots) && in_row(f.tallies, 1) &&
         in_row(f.links, 3);
}

inline bool FitsArrays(const Feature& f, const Extents& has) {
  const bool flat = f.form == Form::kFlat;
  if (!Within(f.ids, f.size, Min(has.ids, flat ? has.table_ids : has.present))) return false;
  if (f.weighted() && !Within(f.weights, f.size, has.weights)) return false;
  if (f.jagged() && !Within(f.bag_ids, f.size, has.bag_ids)) return false;
  if (flat) return f.combiner == Combiner::kSum;
  return f.form == Form::kArrays &&
         (!f.jagged() || (f.slots > 0 && Within(f.tallies, f.bags, has.tallies)));
}

// Whether everything that a kernel reads and writes for a feature is in range. `unit` is that of
// the output. The feature's stack has this `width`, and its Records have room for `entries`.
inline bool Fits(const Feature& f, const Extents& has, int32_t unit, int32_t width,
                 int32_t entries) {
  const int64_t last = f.place + int64_t{f.bags - 1} * f.step;
  return f.bags > 0 && (f.jagged() || f.size % f.bags == 0) && f.place >= 0 && f.step >= 0 &&
         last <= kMaxCount && Within(last * unit, width, has.elements) &&
         Within(f.first_entry, f.size, entries) &&
         (f.form == Form::kRows ? FitsRows(f, has) : FitsArrays(f, has));
}

// Whether there are features, and each record of each stack belongs to exactly one of them.
inline bool CoverRecords(const std::vector<Feature>& features, SmallVector<int32_t> entries) {
  SmallVector<const Feature*> last_first;
  for (const Feature& feature : features) last_first.push_back(&feature);
  std::sort(last_first.begin(), last_first.end(), [](const Feature* a, const Feature* b) {
    return std::tie(a->first_entry, a->size) > std::tie(b->first_entry, b->size);
  });
  for (const Feature* feature : last_first) {
    entries[feature->stack] -= feature->size;
    if (entries[feature->stack] != feature->first_entry) return false;
  }
  const auto is_zero = [](int32_t left) { return left == 0; };
  return !features.empty() && std::all_of(entries.begin(), entries.end(), is_zero);
}

}  // namespace jzch
