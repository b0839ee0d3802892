// Drives the CPU kernels on several threads, for the sanitizers to watch.
#include <cstdio>
#include <memory>
#include <numeric>
#include <set>

#include "cpu_kernels.h"
#include "oracle.h"
#include "scenarios.h"

namespace jzch {
namespace {

// The entries' values are the queries, and their bags the ids to leave out.
void SearchMatchesASort(const CpuKernels& kernels, int32_t k) {
  constexpr int32_t kWidth = 7;
  std::mt19937 random(2);
  OwnTable storage(Sgd::kNumber, kWidth, false);
  storage.member.init = kInitZeros;
  const Entries entries(random, EqualBags(30), kFitting, kWidth);
  kernels.Write(storage, Sgd::kNumber, entries);
  Oracle oracle(kWidth);
  oracle.Add(entries, -1);

  const size_t size = size_t{1} * entries.bags.count * k;
  std::vector<float> scores(size);
  std::vector<uint32_t> low(size), high(size);
  const auto present = std::make_unique<bool[]>(size);
  uint32_t token[2];
  const Deal whole{0, 1};
  Batch excluded = entries.batch();
  const std::vector<int32_t> members(entries.size());
  excluded.members = members.data();
  kernels.Search({storage.table(), 0, entries.values.data(), excluded, &whole, k, true,
                  scores.data(), low.data(), high.data(), present.get(), token});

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

}  // namespace
}  // namespace jzch

int main() {
  const jzch::CpuKernels kernels(4);
  jzch::RunScenarios(kernels);
  for (const int32_t k : {20, 4000}) jzch::SearchMatchesASort(kernels, k);
  std::puts("the CPU kernels passed the stress test");
}
