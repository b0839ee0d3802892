// Drives the CPU kernels on several threads against a std::map, for the sanitizers to watch.
// ThreadSanitizer cannot see into XLA's thread pool, so this program brings its own threads.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "common/rules.h"
#include "common/vectors.h"
#include "cpu/kernels.h"

namespace jzch {
namespace {

constexpr int32_t kSegments = 8;
constexpr int32_t kRows = 700;
constexpr int32_t kBuckets = 89;
constexpr int32_t kLines = 88;
constexpr size_t kAllRows = size_t{kSegments} * kRows;
constexpr int32_t kIds = 9000;  // Enough for four threads.
constexpr int32_t kBags = 3000;

void Check(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

class Threads {
 public:
  explicit Threads(int64_t count) : count_(count) {}
  ~Threads() {
    for (std::thread& thread : threads_) thread.join();
  }

  cpu::Workers workers() {
    return {count_, [this](std::function<void()> task) { threads_.emplace_back(std::move(task)); }};
  }

 private:
  int64_t count_;
  std::vector<std::thread> threads_;
};

// Every array has its exact size, so that AddressSanitizer sees any step outside it.
struct Storage {
  Storage(int32_t action, int32_t width, bool narrow)
      : width(width),
        narrow(narrow),
        policy(kLru + action % 3),
        admission(action / 2),
        weights(kAllRows * width * (narrow ? 2 : 4)) {
    WithRule(action, [&](auto rule) { state_width = rule.kVectors * width + rule.kScalars; });
    state.resize(kAllRows * state_width);
    for (int32_t segment = 0; segment < kSegments; ++segment) {
      heads[segment].format = kFormat;
      heads[segment].position = segment;
      links[segment].rule = action;
    }
  }

  Table table() {
    return {weights.data(),
            slots.data(),
            index.data(),
            free.data(),
            heads.data(),
            &member,
            1,
            kSegments,
            kRows,
            kBuckets,
            width,
            narrow,
            sketch.data(),
            kLines};
  }

  int32_t width, state_width = 0;
  bool narrow;
  uint32_t policy, admission;
  Member member{kSegments, 0, kSegments, kSegments, 1, 2, kInitNormal, 0, 0.1F, 0, {}};
  std::vector<char> weights;
  std::vector<Slot> slots = std::vector<Slot>(kAllRows);
  std::vector<Bucket> index = std::vector<Bucket>(size_t{kSegments} * kBuckets);
  std::vector<uint32_t> free = std::vector<uint32_t>(kAllRows);
  std::vector<Head> heads = std::vector<Head>(kSegments);
  std::vector<SketchLine> sketch = std::vector<SketchLine>(size_t{kSegments} * kLines);
  std::vector<Link> links = std::vector<Link>(kSegments);
  std::vector<uint32_t> state;
};

// Random entries, with a hot id, and with members and owners that are out of range.
struct Entries {
  Entries(std::mt19937& random, uint32_t distinct, int32_t width) : values(size_t{kBags} * width) {
    for (int32_t i = 0; i < kIds; ++i) {
      low.push_back(random() % 8 == 0 ? 0 : random() % distinct);
      high.push_back(low.back() % 3);
      members.push_back(random() % 16 == 0 ? static_cast<int32_t>(random()) : 0);
      owners.push_back(static_cast<int32_t>(random() % (kBags + 20)) - 10);
      scales.push_back(static_cast<float>(random() % 3));
    }
    std::sort(owners.begin(), owners.end());
    for (float& value : values) value = static_cast<float>(random() % 9) - 4;
  }

  bool counts(int32_t i) const { return members[i] == 0 && owners[i] >= 0 && owners[i] < kBags; }
  Batch batch() const {
    return {low.data(), high.data(), members.data(), owners.data(), scales.data(), kIds, kBags, 3};
  }

  std::vector<uint32_t> low, high;
  std::vector<int32_t> members, owners;
  std::vector<float> scales, values;
};

void Write(Storage& storage, int64_t threads, int32_t action, uint32_t step,
           const Entries& entries) {
  Control control{};
  control.phases = kAllPhases;
  control.step = step;
  control.rate = control.eps = control.correction1 = control.correction2 = 1;
  control.b1 = control.b2 = control.max_norm = 0.5F;
  WriteCall call{};
  call.table = storage.table();
  call.batch = entries.batch();
  call.action = action;
  call.policies = {storage.policy, 2, storage.admission,
                   storage.admission == kAdmitAfter ? 2 : ~0U / 4 * 3};
  call.control = &control;
  call.values = action == kRemove ? nullptr : entries.values.data();
  call.value_width = action == kRemove ? 0 : storage.width;
  if (IsUpdate(action)) {
    call.state = storage.state.data();
    call.state_width = storage.state_width;
    call.links = storage.links.data();
  }
  cpu::Write(Threads(threads).workers(), call);
}

std::vector<float> Lookup(Storage& storage, const Entries& entries) {
  std::vector<float> out(size_t{kBags} * storage.width);
  std::vector<int32_t> rows(kIds);
  uint32_t token[2];
  cpu::Lookup(Threads(4).workers(),
              {storage.table(), entries.batch(), false, true, out.data(), rows.data(), token});
  return out;
}

// Small whole numbers add exactly, so the table must equal the map to the bit.
void SgdMatchesAMap(std::mt19937& random) {
  Storage storage(kSgd, 1, false);
  storage.member.init = kInitZeros;
  std::map<uint64_t, float> oracle;
  for (uint32_t step = 1; step <= 8; ++step) {
    const Entries entries(random, 4000, 1);
    std::vector<float> expected(kBags);
    const Batch batch = entries.batch();
    for (int32_t i = 0; i < kIds; ++i) {
      if (entries.counts(i)) expected[batch.owners[i]] += batch.scales[i] * oracle[batch.id(i)];
    }
    Check(Lookup(storage, entries) == expected, "a lookup equals the map's");
    Write(storage, 4, kSgd, step, entries);
    for (int32_t i = 0; i < kIds; ++i) {
      if (entries.counts(i)) {
        oracle[batch.id(i)] -= batch.scales[i] * entries.values[batch.owners[i]];
      }
    }
  }
}

void MergeMatchesAMap(std::mt19937& random) {
  const Storage storage(kSgd, 1, false);
  const Entries entries(random, 4000, 1);
  const Batch batch = entries.batch();
  std::vector<uint32_t> low(kIds), high(kIds), hashes(size_t{2} * kIds);
  std::vector<int32_t> members(kIds), segments(kIds), inverse(kIds);
  std::vector<float> sums(kIds);
  const Router router{&storage.member, 1, kSegments, 0};
  cpu::Merge(Threads(4).workers(),
             {router, batch, entries.values.data(), 1, low.data(), high.data(), members.data(),
              segments.data(), hashes.data(), sums.data(), inverse.data()});
  std::map<uint64_t, float> expected, merged;
  for (int32_t i = 0; i < kIds; ++i) {
    if (entries.counts(i)) {
      expected[batch.id(i)] += batch.scales[i] * entries.values[batch.owners[i]];
    }
    if (members[i] != kNone) merged[Join(low[i], high[i])] = sums[i];
  }
  Check(merged == expected, "merged sums equal the map's");
}

// Each rule has its own pair of policies.
void ThreadsChangeNothing(std::mt19937& random, int32_t rule, int32_t width, bool narrow) {
  Storage one(rule, width, narrow), four(rule, width, narrow);
  uint32_t step = 0;
  for (const int32_t action : {rule, int32_t{kAssign}, rule, int32_t{kRemove}, rule, rule}) {
    Entries entries(random, 12000, width);
    Write(one, 1, action, ++step, entries);
    Write(four, 4, action, step, entries);
    Check(one.weights == four.weights && one.state == four.state, "threads change no bit");
    std::shuffle(entries.owners.begin(), entries.owners.end(), random);
    Lookup(four, entries);  // Owners out of order give no useful result, but must be safe.
  }
  Check(four.heads[0].evicted > 0 && four.heads[0].removed > 0, "the table turned over");
}

// A corrupt index gives no useful result, but no access may leave the arrays.
void AGarbageIndexIsSafe(std::mt19937& random) {
  Storage storage(kAdam, 5, false);
  for (uint32_t step = 1; step <= 3; ++step) {
    for (Bucket& bucket : storage.index) {
      for (uint32_t& word : bucket.tags) word = random();
      for (uint32_t& word : bucket.rows) word = random() >> random() % 32;
      bucket.passed = random() % 2;
    }
    Entries entries(random, 12000, 5);
    std::shuffle(entries.owners.begin(), entries.owners.end(), random);
    Lookup(storage, entries);
    Write(storage, 4, kAdam, step, entries);
  }
}

}  // namespace
}  // namespace jzch

int main() {
  std::mt19937 random(1);
  jzch::SgdMatchesAMap(random);
  jzch::MergeMatchesAMap(random);
  for (int32_t rule = jzch::kSgd; rule <= jzch::kRowwiseAdam; ++rule) {
    jzch::ThreadsChangeNothing(random, rule, 1 + 4 * rule, rule % 2 == 0);
  }
  jzch::AGarbageIndexIsSafe(random);
  std::puts("the CPU kernels passed the stress test");
}
