// Drives the CPU kernels on several threads, for the sanitizers to watch, and checks that every
// build gives the same bits. Inputs come from std::mt19937's raw words, one draw to an expression,
// since the standard fixes neither its distributions nor the order of a call's arguments.
#include <cinttypes>
#include <cstdio>
#include <memory>
#include <numeric>
#include <set>

#include "digest.h"
#include "oracle.h"
#include "scenarios.h"

namespace jzch {
namespace {

// The digest that x86-64 gives. A change to what the kernels compute, or to the scenarios, changes
// it.
constexpr uint64_t kDigest = 0x82d98c4e800c6c20U;

struct Best {
  std::vector<float> scores;
  std::vector<uint32_t> low, high;
  std::unique_ptr<bool[]> present;
};

// The entries' values are the queries, and their bags the ids to leave out.
Best Search(const CpuKernels& kernels, OwnedTable& storage, const Entries& entries, int32_t k) {
  const size_t size = size_t{1} * entries.bags.count * k;
  Best best{std::vector<float>(size), std::vector<uint32_t>(size), std::vector<uint32_t>(size),
            std::make_unique<bool[]>(size)};
  uint32_t token[2];
  const RowPartition all_rows{0, 1};
  Batch excluded = entries.batch();
  const std::vector<int32_t> table_ids(entries.size());
  excluded.table_ids = table_ids.data();
  kernels.Search({storage.table(), 0, entries.values.data(), excluded, &all_rows, k, true,
                  best.scores.data(), best.low.data(), best.high.data(), best.present.get(),
                  token});
  return best;
}

void SearchMatchesASort(const CpuKernels& kernels, int32_t k) {
  constexpr int32_t kWidth = 7;
  std::mt19937 random(2);
  OwnedTable storage(Sgd::kNumber, kWidth, false);
  storage.layouts[0].init = kInitZeros;
  const Entries entries(random, EqualBags(30), kFitting, kWidth);
  kernels.Write(storage, Operation::kUpdate, entries);
  Oracle oracle(kWidth);
  oracle.Add(entries, -1);

  const auto [scores, low, high, present] = Search(kernels, storage, entries, k);
  for (int32_t query = 0; query < entries.bags.count; query += 23) {
    std::set<uint64_t> banned;
    for (int32_t i = 0; i < 30; ++i) banned.insert(entries.id(query * 30 + i));
    std::set<std::pair<float, uint64_t>> ranked;
    for (const auto& [id, vector] : oracle.vectors()) {
      const float* values = &entries.values[size_t{1} * query * kWidth];
      const float score = std::inner_product(vector.begin(), vector.end(), values, 0.0F);
      if (banned.count(id) == 0) ranked.insert({-score, id});
    }
    auto next = ranked.begin();
    for (size_t at = size_t{1} * query * k; at < size_t{1} * (query + 1) * k; ++at) {
      Check(present[at] == (next != ranked.end()), "a search finds as many ids as there are");
      if (!present[at]) continue;
      Check(*next++ == std::pair(-scores[at], Join(low[at], high[at])), "a search equals a sort");
    }
  }
}

// Returns entries whose values and scales round in every sum and product, so the digest reveals a
// change of order or a fused operation.
Entries Fractions(std::mt19937& random, const Bags& bags, int32_t width) {
  Entries entries(random, bags, kFitting, width);
  for (float& value : entries.values) value = Unit(random()) - 0.5F;
  for (float& scale : entries.scales) scale = Unit(random());
  return entries;
}

void TrainOnFractions(const CpuKernels& kernels) {
  constexpr int32_t kWidths[] = {64, 13, 16};
  std::mt19937 random(4);
  Rules::ForEach([&](auto rule) {
    const int32_t number = rule.kNumber, width = kWidths[number % 3];
    OwnedTable storage(number, width, number % 4 == 1);
    storage.layouts[0].init = number % 2 == 0 ? kInitNormal : kInitUniform;
    storage.layouts[0].init_offset = -0.03F;
    for (const Bags& bags : {JaggedBags(random), EqualBags(3 * kChunk + 1)}) {
      const Entries entries = Fractions(random, bags, width);
      kernels.Write(storage, Operation::kUpdate, entries,
                    kernels.Lookup(storage, entries).rows.data());
      if (number < 3) kernels.Merge(storage, entries);
    }
    Search(kernels, storage, Fractions(random, EqualBags(1000), width), 10);
  });
}

}  // namespace
}  // namespace jzch

int main() {
  const jzch::DigestedKernels kernels(4);
  jzch::RunScenarios(kernels);
  for (const int32_t k : {20, 4000}) jzch::SearchMatchesASort(kernels, k);
  jzch::TrainOnFractions(kernels);
  jzch::RunOnGarbage(jzch::CpuKernels(4));
  std::printf("digest of the results: %016" PRIx64 "\n", kernels.digest());
  if (kernels.digest() != jzch::kDigest) {
    std::printf("failed: x86-64 gave %016" PRIx64 "; see kDigest\n", jzch::kDigest);
    return 1;
  }
  std::puts("the CPU kernels passed the stress test");
}
