#include "scenarios.h"

#include <cmath>
#include <cstring>

#include "collections.h"
#include "common/bookkeeping.h"
#include "cpu_kernels.h"
#include "oracle.h"

namespace jzch {
namespace {

std::vector<Bags> EveryShape(std::mt19937& random) {
  return {JaggedBags(random), PaddedBags(random, 700), EqualBags(3), EqualBags(3 * kChunk + 1)};
}

template <class T>
bool SameBits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0;
}

// Reads both arrays as T.
template <class T, class Word>
bool AreClose(const std::vector<Word>& a, const std::vector<Word>& b) {
  constexpr float kTolerance = sizeof(T) == sizeof(float) ? 2e-5F : 1.0F / 128;
  for (size_t i = 0; i < a.size(); i += sizeof(T) / sizeof(Word)) {
    T x, y;
    std::memcpy(&x, &a[i], sizeof(T));
    std::memcpy(&y, &b[i], sizeof(T));
    if (!(std::abs(Widen(x) - Widen(y)) <= kTolerance * (1 + std::abs(Widen(y))))) return false;
  }
  return true;
}

// Two copies of a table that must stay equal. The kernels under test write one, with hints. The CPU
// kernels write the other, on one thread and without hints.
class Twins {
 public:
  Twins(const Kernels& kernels, const OwnedTable& storage)
      : kernels_(kernels), tested_(storage), model_(storage) {}

  const Head& head() const { return tested_.heads[0]; }
  int64_t stale_hints() const { return stale_hints_; }

  // Returns the rows that the entries read.
  std::vector<int32_t> Read(const Entries& entries) {
    const Found found = kernels_.Lookup(tested_, entries);
    const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    const Found expected = one_.Lookup(model_, entries);
    Check(std::equal(found.sums.begin(), found.sums.end(), expected.sums.begin(), same),
          "a lookup equals one thread's");
    Check(kernels_.Locate(tested_, entries) == one_.Locate(model_, entries),
          "locate equals one thread's");
    return found.rows;
  }

  // Writes both tables and compares them. Each hint is right, or is garbage, or comes from the
  // `earlier` rows, which may be stale. If `earlier` is empty the hints are trusted, so the garbage
  // is kept out of range.
  void Write(std::mt19937& random, Operation operation, const Entries& entries,
             const std::vector<int32_t>& earlier, Removal removal = kErase) {
    std::vector<int32_t> hints = Read(entries);
    for (size_t i = 0; i < hints.size(); ++i) {
      const uint32_t kind = random() % 3;
      if (kind == 0) {
        const uint32_t bits = random();
        hints[i] = static_cast<int32_t>(bits >> random() % 32);
        if (earlier.empty() && hints[i] >= 0) hints[i] = Max<int32_t>(hints[i], kAllRows);
      } else if (kind == 1 && !earlier.empty()) {
        stale_hints_ += earlier[i] >= 0 && earlier[i] != hints[i] ? 1 : 0;
        hints[i] = earlier[i];
      }
    }
    tested_.control.removal = model_.control.removal = removal;
    kernels_.Write(tested_, operation, entries, hints.data(), earlier.empty());
    one_.Write(model_, operation, entries);
    WithRule(model_.rule, [&](auto rule) {
      if (rule.kRowwise && !kernels_.AddsColumnsAsCpu()) AcceptRounding();
    });
    Check(tested_.weights == model_.weights && tested_.state == model_.state,
          "the rows equal one thread's");
    Check(SameBits(tested_.slots, model_.slots) && SameBits(tested_.heads, model_.heads) &&
              SameBits(tested_.sketch, model_.sketch),
          "the bookkeeping equals one thread's");
  }

 private:
  void AcceptRounding() {
    const auto close = model_.bf16 ? AreClose<Bf16, char> : AreClose<float, char>;
    Check(close(tested_.weights, model_.weights) && AreClose<float>(tested_.state, model_.state),
          "the rows are close to one thread's");
    model_.weights = tested_.weights;
    model_.state = tested_.state;
  }

  const Kernels& kernels_;
  const CpuKernels one_{1};
  OwnedTable tested_, model_;
  int64_t stale_hints_ = 0;
};

// Each batch is looked up one step before it is written, so the write in between makes some of its
// hints stale.
void AFullTableTurnsOver(const Kernels& kernels, std::mt19937& random, const OwnedTable& storage) {
  Twins twins(kernels, storage);
  const std::vector<Bags> shapes = EveryShape(random);
  const int32_t rule = storage.rule;
  using Op = Operation;
  const Op operations[] = {Op::kUpdate, Op::kAssign, Op::kUpdate, Op::kAdmit,
                           Op::kTrain,  Op::kErase,  Op::kUpdate};
  Entries entries(random, shapes.back(), kOverflowing, storage.width);
  std::vector<int32_t> rows;
  for (size_t step = 0; step < std::size(operations); ++step) {
    Entries next(random, shapes[(step + rule) % shapes.size()], kOverflowing, storage.width);
    std::vector<int32_t> next_rows = twins.Read(next);
    twins.Write(random, operations[step], entries, rows);
    entries = std::move(next);
    rows = std::move(next_rows);
  }
  twins.Write(random, Op::kUpdate, entries, {});
  const Head& head = twins.head();
  Check((storage.policies.eviction == kKeep ? head.dropped : head.evicted) > 0, "the table filled");
  Check(head.removed > 0 && twins.stale_hints() > 0, "rows were removed, and hints were stale");
  Check((head.waiting > 0) == (storage.policies.admission != kAdmitAll), "ids waited if told to");
  Check(storage.policies.admission != kAdmitAfter || head.sightings < head.waiting,
        "the sketch decayed");
}

// Half the records only reserve a row, and the later batches have ids that were not fetched.
void ACacheFillsAndSpills(const Kernels& kernels, std::mt19937& random) {
  constexpr int32_t kWidth = 4;
  OwnedTable storage(Adagrad::kNumber, kWidth, false);
  for (Head& head : storage.heads) head.tier = 1;
  storage.control.phases &= ~kAudit;
  Twins twins(kernels, storage);
  const int32_t record = kWidth + kRecordScores + storage.state_width;
  Entries records(random, EqualBags(1), kFitting, record);
  for (float& value : records.values) value = std::abs(value);
  for (size_t score = kWidth + 1; score < records.values.size(); score += record) {
    records.values[score] = BitCast<float>(random() % 2 == 0 ? kFresh : kHeld);
  }
  twins.Write(random, Operation::kPut, records, {});
  const uint64_t fetched = twins.head().inserted;
  const auto batch = [&] { return Entries(random, JaggedBags(random), kFitting, kWidth); };
  twins.Write(random, Operation::kUpdate, batch(), {});
  for (const Removal removal : {kErase, kSpill}) {
    twins.Write(random, Operation::kErase, batch(), {}, removal);
  }
  const Head& head = twins.head();
  Check(head.inserted > fetched && Audit(head) == kNotFetched && head.vacant > 0,
        "reserved rows were taken, ids were not fetched, and rows were spilled");
}

// Returns a full table whose rows have counts of every kind, and ages from 0 to nearly 2^32.
OwnedTable AgedTable(std::mt19937& random) {
  OwnedTable storage(Sgd::kNumber, 3, false, {kAdaptive, 0, kAdmitAll, 0});
  while (storage.heads[0].evicted == 0) {
    CpuKernels(1).Write(storage, Operation::kUpdate,
                        Entries(random, PaddedBags(random, 700), kOverflowing, storage.width));
  }
  constexpr uint32_t kNow = ~0U - 100;
  const uint32_t rare[] = {0, kUnknownCount, kLargeCount, kTouchMask};
  for (Head& head : storage.heads) head.clock = kNow;
  for (Slot& slot : storage.slots) {
    if ((slot.score & kHeld) == 0) continue;
    const uint32_t kind = random() % 24;
    const uint32_t age = random() % kNow;
    slot.score = (slot.score & ~kTouchMask) | (kind < 4 ? rare[kind] : (kind - 3) * kOneTouch);
    slot.stamp = kNow - (age >> random() % 32);
  }
  return storage;
}

}  // namespace

void RunOnGarbage(const Kernels& kernels) {
  std::mt19937 random(3);
  OwnedTable storage(Adam::kNumber, 5, false, {kLfu, 2, kAdmitAll, 0});
  for (Bags bags : {JaggedBags(random), PaddedBags(random, 700), JaggedBags(random)}) {
    std::shuffle(bags.bag_ids.begin(), bags.bag_ids.end(), random);
    const Entries entries(random, bags, kOverflowing, storage.width);
    const Found found = kernels.Lookup(storage, entries);
    for (Bucket& bucket : storage.index) {
      for (uint32_t& word : bucket.tags) word = random();
      for (uint32_t& word : bucket.rows) word = random() >> random() % 32;
      bucket.passed = random() % 2;
    }
    kernels.Write(storage, Operation::kUpdate, entries, found.rows.data());
  }
  RunCollectionsOnGarbage(kernels);
}

void RunScenarios(const Kernels& kernels) {
  std::mt19937 random(1);
  for (const Bags& bags : EveryShape(random)) {
    for (const int32_t width : {1, 8}) {
      SgdMatchesAMap(kernels, random, bags, width);
      MergeMatchesAMap(kernels, random, bags, width);
    }
  }
  constexpr uint32_t kMostly = ~0U / 4 * 3;
  struct Setting {
    int32_t width;
    bool bf16;
    Policies policies;
  };
  const Setting settings[] = {
      {1, true, {kLru, 0, kAdmitAll, 0}},
      {5, false, {kKeep, 0, kAdmitAll, 0}},
      {16, true, {kTtl, 2, kAdmitAfter, 2}},
      {13, false, {kLru, 0, kAdmitAfter, 2}},
      {12, false, {kLfu, 2, kAdmitByChance, kMostly}},
      {17, true, {kTtl, 2, kAdmitByChance, kMostly}},
  };
  size_t turn = 0;
  Rules::ForEach([&](auto rule) {
    const auto& [width, bf16, policies] = settings[turn++ % std::size(settings)];
    AFullTableTurnsOver(kernels, random, OwnedTable(rule.kNumber, width, bf16, policies));
  });
  ACacheFillsAndSpills(kernels, random);
  SmallStepsMatchAMap(kernels, random);
  AFullTableTurnsOver(kernels, random, AgedTable(random));
  RunCollections(kernels);
}

}  // namespace jzch
