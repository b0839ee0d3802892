// Lookup fused with pooling. A task owns a run of bags and sums each in batch order.
#include <algorithm>
#include <stdexcept>
#include <utility>

#include "common/faults.h"
#include "common/ledger.h"
#include "cpu/finder.h"
#include "cpu/kernels.h"
#include "cpu/routes.h"
#include "cpu/rows.h"

namespace jzch::cpu {
namespace {

constexpr int64_t kIdsPerTask = 2048;

void RequireSound(const Table& table) {
  if (!IsSound(table, table.heads[0])) throw std::invalid_argument(Explain(kCorrupt));
}

// Calls use(entry, segment, hash, row) for each entry in order. See Finder::FindAll.
template <class Fetch, class Use>
void FindEntries(const Table& table, const Batch& batch, int64_t begin, int64_t end, Fetch fetch,
                 Use use) {
  Finder finder;
  for (int64_t first = begin; first < end; first += Finder::kBlock) {
    const auto count = static_cast<int32_t>(Min<int64_t>(Finder::kBlock, end - first));
    RouteAll(RouterOf(table), batch, first, count, finder.hashes, finder.segments);
    finder.FindAll(
        table, count, [&](int64_t i) { return batch.id(first + i); }, fetch,
        [&](int64_t i, int32_t row) { use(first + i, finder.segments[i], finder.hashes[i], row); });
  }
}

// The sums of a run of bags. A bag's first chunk is summed in place, and each later one is added to
// it.
template <class Width>
class BagSums {
 public:
  // `spare` is working room for one row.
  BagSums(const LookupCall& call, Width width, int32_t first_bag, int32_t end_bag, float* spare)
      : batch_(call.batch),
        out_(call.out),
        spare_(spare),
        width_(width),
        bag_(first_bag - 1),
        end_bag_(end_bag) {}

  // Comes to a present entry. Returns false if it is in none of these bags.
  bool Reach(int64_t entry) {
    const bool stays =
        entry < chunk_end_ && (batch_.owners == nullptr || batch_.owners[entry] == bag_);
    if (__builtin_expect(stays, 1)) return true;
    const int32_t bag = batch_.owner(entry);
    if (bag > bag_ && bag < end_bag_) {
      CloseUpTo(bag);
      sum_ = row(bag);
      chunk_end_ = entry + kChunk;
    } else if (bag == bag_ && sum_ != nullptr) {
      CloseChunk();
      sum_ = spare_;
      chunk_end_ += ((entry - chunk_end_) / kChunk + 1) * kChunk;
    } else {
      return false;
    }
    if (batch_.owners == nullptr) chunk_end_ = Min(chunk_end_, batch_.start(bag + 1));
    return true;
  }

  template <class T>
  void Add(const T* vector, float scale) {
    AddTerm(sum_, vector, scale, width_, std::exchange(empty_, false));
  }

  void Finish() { CloseUpTo(end_bag_); }

 private:
  float* row(int64_t bag) const { return out_ + bag * width_; }

  void CloseUpTo(int32_t bag) {
    CloseChunk();
    if (bag > bag_ + 1) std::fill(row(bag_ + 1), row(bag), 0.0F);
    bag_ = bag;
  }

  void CloseChunk() {
    if (empty_ && sum_ != nullptr) std::fill(sum_, sum_ + width_, 0.0F);
    if (sum_ == spare_) AddTerm(row(bag_), spare_, 1.0F, width_, false);
    empty_ = true;
  }

  const Batch& batch_;
  float *out_, *spare_;
  Width width_;
  int32_t bag_, end_bag_;
  float* sum_ = nullptr;
  bool empty_ = true;
  int64_t chunk_end_ = 0;
};

// The vector of an id that has no row, or null if it has none.
template <class T>
const T* MakeVector(const LookupCall& call, int32_t source, int64_t entry, uint64_t hash, T* out) {
  if (source == kNone) return nullptr;
  if (source == kInitial) {
    FillInitial(call.table.members[call.batch.members[entry]], hash, call.table.width, out);
  } else {
    if (call.alone) throw std::invalid_argument(Explain(kNotFetched));
    std::fill_n(out, call.table.width, Round<T>(NAN));
  }
  return out;
}

template <class T, class Width>
void PoolBags(const LookupCall& call, Width width, int32_t first_bag, int32_t end_bag) {
  const Batch& batch = call.batch;
  const T* weights = static_cast<const T*>(call.table.weights);
  const Scratch<float> spare(width);
  const Scratch<T> made(width);
  BagSums sums(call, width, first_bag, end_bag, spare.data());
  const auto fetch = [&](int64_t row) { Prefetch(weights + row * width, width * sizeof(T)); };
  const auto use = [&](int64_t entry, const int32_t& segment, const uint64_t& hash, int32_t row) {
    if ((row == kNone && segment == kNone) || !sums.Reach(entry)) {
      call.rows[entry] = kNone;
      return;
    }
    const int32_t source = call.rows[entry] = SourceOf(call, row);
    if (__builtin_expect(source >= 0, 1)) {
      sums.Add(weights + int64_t{source} * width, batch.scale(entry));
    } else if (const T* vector = MakeVector(call, source, entry, hash, made.data())) {
      sums.Add(vector, batch.scale(entry));
    }
  };
  // Entries of no bag go to the first task and the last, so that all get a hint.
  FindEntries(call.table, batch, first_bag == 0 ? 0 : batch.start(first_bag),
              end_bag == batch.bags ? batch.size : batch.start(end_bag), fetch, use);
  sums.Finish();
}

}  // namespace

void Lookup(const Workers& workers, const LookupCall& call) {
  RequireSound(call.table);
  const int64_t bags = call.batch.bags;
  // XLA may have just mapped it.
  AdviseHugePages(call.out, bags * call.table.width * sizeof(float));
  const int64_t work = Max(call.batch.size, call.batch.bags);
  if (bags == 0) std::fill_n(call.rows, call.batch.size, kNone);
  const int64_t tasks = Min(CeilDiv(work, kIdsPerTask), bags);
  const auto pool = [&](auto weight, auto width) {
    ParallelFor(workers, tasks, work, [&](int64_t task) {
      const LookupCall own = call;  // No store can alias a copy, so it stays in registers.
      PoolBags<decltype(weight)>(own, width, static_cast<int32_t>(bags * task / tasks),
                                 static_cast<int32_t>(bags * (task + 1) / tasks));
    });
  };
  if (call.table.narrow) {
    pool(Bf16{}, call.table.width);
  } else {
    WithWidth(call.table.width, [&](auto width) { pool(0.0F, width); });
  }
  call.token[0] = call.token[1] = 0;
}

void Locate(const Workers& workers, const LocateCall& call) {
  RequireSound(call.table);
  const int64_t size = call.batch.size;
  ParallelFor(workers, CeilDiv(size, kIdsPerTask), size, [&](int64_t task) {
    const LocateCall own = call;
    const int64_t begin = task * kIdsPerTask;
    FindEntries(
        own.table, own.batch, begin, Min(size, begin + kIdsPerTask), [](int32_t /*row*/) {},
        [&](int64_t entry, int32_t segment, uint64_t /*hash*/, int32_t row) {
          own.rows[entry] = Located(own, segment, row);
        });
  });
  call.token[0] = call.token[1] = 0;
}

}  // namespace jzch::cpu
