// Finds the rows of one feature of a lookup, and loads their vectors, for the kernels of lookup.cu.
#pragma once

#include "common/features.h"
#include "cuda/sources.cuh"
#include "cuda/sums.cuh"

namespace jzch::cuda {

// The most stacks and features that fit in a kernel's parameters. A lookup with more takes several
// passes.
constexpr int kPassStacks = 5;
constexpr int kPassFeatures = 32;

// Used in place of a row number: the entry is missing. It reads zeros, as an entry with kNone does,
// but it does not count in a mean.
constexpr int32_t kMissing = -4;

template <class Stored>
__device__ int32_t SourceOfItem(const Stored& table, bool unseen_zeros, const Item& item,
                                bool present) {
  return present ? FindSource(table, unseen_zeros, item.table_index, item.id) : kMissing;
}

// The range of a bag's present entries. Both fields grow by atomicMax from zero, so zeros mean that
// the bag has none.
struct alignas(8) BagBounds {
  uint32_t back;  // The feature's size minus the index of the first present entry.
  uint32_t end;
};

struct FeatureJob {
  Feature feature;  // Its `stack` is an index into the pass's stacks.
  int32_t length;   // The entries in a bag, on average.
  int16_t lanes;    // The lanes in a group.
  int16_t each;     // For short equal bags, the number that each group owns. Otherwise 0.
  bool staged;      // Its entries' rows have been found already. See staging.cuh.
  // These two are only for features whose `each` is 0.
  BagChecksum*
      // In memory it is followed by each bag's BagBounds, and then for equal bags by each bag's
      // count.
      checksum;
  float* partials;  // See sums.cuh.
};

// The room that the checksum takes before the bounds, in units of BagBounds.
constexpr int kBoundsOffset = 2;

// The features that one launch of each kernel serves.
template <class Stored>
struct Pass {
  Inputs inputs;
  Vectors<void> out;
  uint32_t* token;
  bool unseen_zeros;
  Stack<Stored> stacks[kPassStacks];
  FeatureJob jobs[kPassFeatures];
};

template <class Stored>
class Reader {
 public:
  __device__ Reader(const Pass<Stored>& pass, const Team& team)
      : pass(pass),
        job(pass.jobs[team.job]),
        feature(job.feature),
        table(pass.stacks[feature.stack].table),
        records(pass.stacks[feature.stack].records) {}

  __device__ BagBounds* bounds() const {
    return reinterpret_cast<BagBounds*>(job.checksum) + kBoundsOffset;
  }

  // The number of present entries in each bag. Only long equal bags with a mean or sqrtn have
  // these.
  __device__ uint32_t* counts() const {
    return reinterpret_cast<uint32_t*>(bounds() + feature.bags);
  }

  __device__ bool has_counts() const {
    return !feature.jagged() && feature.combiner != Combiner::kSum;
  }

  __device__ int32_t SourceAt(int32_t entry) const {
    return records.rows[feature.first_entry + entry];
  }

  // Finds an entry's row, and writes its records. Returns its bag, or kNone if it is missing.
  __device__ int32_t Record(int32_t entry, const Item& item) const {
    const bool present = IsPresent(feature, item, table.table_count);
    const int32_t at = feature.first_entry + entry;
    if (records.low != nullptr) {
      records.low[at] = static_cast<uint32_t>(item.id);
      records.high[at] = static_cast<uint32_t>(item.id >> 32);
      records.table_ids[at] = present ? item.table_index : kNone;
      records.bag_ids[at] = feature.PlaceOf(present ? item.bag : 0);
    }
    if (records.scales != nullptr) {
      records.scales[at] = item.weight * (present && feature.jagged() ? Factor(item.bag) : 1.0F);
    }
    if (!job.staged) records.rows[at] = SourceOfItem(table, pass.unseen_zeros, item, present);
    return present ? item.bag : kNone;
  }

  // The combiner's factor for a bag that goes through SpansKernel.
  __device__ float Factor(int32_t bag) const {
    if (feature.combiner == Combiner::kSum) return 1;
    return FactorOf(feature.combiner, feature.jagged() ? CountOf(pass.inputs, feature, bag)
                                                       : static_cast<int32_t>(counts()[bag]));
  }

  // Counts the present entries of a short equal bag, once they are recorded, and returns the
  // combiner's factor. It also multiplies their scales by it. All the group's lanes must call it,
  // once for each bag.
  __device__ float CountedFactor(const Lanes& lanes, int32_t bag) const {
    if (feature.combiner == Combiner::kSum) return 1;
    const uint32_t first = bag * feature.length() + lanes.lane(),
                   end = (bag + 1) * feature.length();
    int32_t count = 0;
#pragma unroll 1
    for (uint32_t entry = first; entry < end; entry += lanes.size()) {
      count += SourceAt(static_cast<int32_t>(entry)) != kMissing ? 1 : 0;
    }
    const float factor = FactorOf(feature.combiner, lanes.Sum(count));
#pragma unroll 1
    for (uint32_t entry = first; records.scales != nullptr && entry < end; entry += lanes.size()) {
      records.scales[feature.first_entry + entry] *= factor;
    }
    return factor;
  }

  // Calls use(vector) in order for the recorded entries [start, end), with several rows in flight.
  // A vector is the weighted columns from `column`, or zeros. `Row` is a class of sources.cuh.
  template <class Row, int kInFlight, class Use>
  __device__ void ForEachVector(int32_t start, int32_t end, int32_t column, Use use) const {
    constexpr int N = Row::kColumns;
#pragma unroll 1
    for (int32_t left = end - start; left > 0; left -= kInFlight) {
      const int32_t first = end - left;
      int32_t sources[kInFlight];
      bool plain = !feature.weighted();
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        sources[k] = k < left ? SourceAt(first + k) : kMissing;
        plain &= sources[k] != kInitial && sources[k] != kUnknown;
      }
      // The adjustments lie in local memory, and are computed before any row is loaded. That keeps
      // the number of registers down.
      Adjustment<N> adjustments[kInFlight];
#pragma unroll 1
      for (int k = 0; !plain && k < Min(left, kInFlight); ++k) {
        Adjust(first + k, column, adjustments[k]);
      }
      Row rows[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (sources[k] >= 0) rows[k] = Row(table, sources[k], column);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (k >= left) break;
        Columns<float, N> vector = rows[k].value(table, column);
#pragma unroll
        for (int i = 0; !plain && i < N; ++i) {
          vector.at[i] = (vector.at[i] + adjustments[k].rowless[i]) * adjustments[k].weight;
        }
        use(vector);
      }
    }
  }

  const Pass<Stored>& pass;
  const FeatureJob& job;
  const Feature& feature;
  const Stored& table;
  const Records& records;

 private:
  // An entry's weighted vector is (row + rowless) * weight. For an entry with a row, `rowless` is
  // zeros. For one without, the row reads zeros, and `rowless` is its initial vector or NaN.
  template <int N>
  struct Adjustment {
    float rowless[N];
    float weight;
  };

  template <int N>
  __device__ void Adjust(int32_t entry, int32_t column, Adjustment<N>& to) const {
    to = {};
    const int32_t source = SourceAt(entry);
    if (source == kNone || source == kMissing) return;
    to.weight = WeightOf(pass.inputs, feature, entry);
    if (source >= 0) return;
    const Item item = ItemOf(pass.inputs, feature, entry);
    MakeRowless<N>(table, source, item.table_index, item.id, column, to.rowless);
  }
};

}  // namespace jzch::cuda
