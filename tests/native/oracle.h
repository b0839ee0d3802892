// Checks kernels against a std::map. The values are small integers, which add exactly, so the two
// must agree to the bit.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <vector>

#include "kernels.h"

namespace jzch {

inline void Check(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

class Oracle {
 public:
  explicit Oracle(int32_t width) : width_(width) {}

  const std::map<uint64_t, std::vector<float>>& vectors() const { return vectors_; }

  // Adds each entry's scaled value to its id's vector.
  void Add(const Entries& entries, float factor) {
    for (int32_t i = 0; i < entries.size(); ++i) {
      if (!entries.counts(i)) continue;
      AddScaled(VectorOf(entries.id(i)), &entries.values[entries.bag(i) * width_],
                factor * entries.scales[i]);
    }
  }

  std::vector<float> Pool(const Entries& entries) {
    std::vector<float> sums(entries.values.size());
    for (int32_t i = 0; i < entries.size(); ++i) {
      if (!entries.counts(i)) continue;
      AddScaled(&sums[entries.bag(i) * width_], VectorOf(entries.id(i)), entries.scales[i]);
    }
    return sums;
  }

 private:
  float* VectorOf(uint64_t id) { return vectors_.try_emplace(id, width_).first->second.data(); }

  void AddScaled(float* sum, const float* vector, float scale) const {
    for (int32_t column = 0; column < width_; ++column) sum[column] += scale * vector[column];
  }

  int32_t width_;
  std::map<uint64_t, std::vector<float>> vectors_;
};

// Each step's write takes the rows of its lookup as hints.
inline void SgdMatchesAMap(const Kernels& kernels, std::mt19937& random, const Bags& bags,
                           int32_t width) {
  OwnedTable storage(Sgd::kNumber, width, false);
  storage.layouts[0].init = kInitZeros;
  Oracle oracle(width);
  for (int step = 0;; ++step) {
    const Entries entries(random, bags, kFitting, width);
    const Found found = kernels.Lookup(storage, entries);
    Check(found.sums == oracle.Pool(entries), "a lookup equals the map's");
    if (step == 2) return;
    kernels.Write(storage, Operation::kUpdate, entries, found.rows.data(), true);
    oracle.Add(entries, -1);
  }
}

// Batches with far fewer entries than a segment has rows, whose ids repeat and are at first new.
inline void SmallStepsMatchAMap(const Kernels& kernels, std::mt19937& random) {
  constexpr int32_t kWidth = 3;
  OwnedTable storage(Sgd::kNumber, kWidth, false);
  storage.layouts[0].init = kInitZeros;
  Oracle oracle(kWidth);
  for (int step = 0; step < 12; ++step) {
    const Entries entries(random, {4, 3, std::vector<int32_t>(12), {}}, 30, kWidth);
    const Found found = kernels.Lookup(storage, entries);
    Check(found.sums == oracle.Pool(entries), "a small lookup equals the map's");
    kernels.Write(storage, Operation::kUpdate, entries, found.rows.data(), step % 2 == 0);
    oracle.Add(entries, -1);
  }
}

inline void MergeMatchesAMap(const Kernels& kernels, std::mt19937& random, const Bags& bags,
                             int32_t width) {
  const Entries entries(random, bags, kFitting, width);
  const Merged merged = kernels.Merge(OwnedTable(Sgd::kNumber, width, false), entries);
  const auto id_at = [&](int32_t at) { return Join(merged.low.at(at), merged.high.at(at)); };
  std::map<uint64_t, std::vector<float>> sums;
  for (int32_t i = 0; i < entries.size(); ++i) {
    const int32_t at = merged.inverse[i];
    Check(entries.counts(i) ? id_at(at) == entries.id(i) : at == kNone,
          "an entry finds its result");
    const float* sum = &merged.sums[int64_t{i} * width];
    if (merged.table_ids[i] != kNone) sums[id_at(i)].assign(sum, sum + width);
  }
  Oracle oracle(width);
  oracle.Add(entries, 1);
  Check(sums == oracle.vectors(), "merged sums equal the map's");
}

}  // namespace jzch
