// Pooling. A task owns a run of bags and sums each in batch order.
#pragma once

#include <algorithm>
#include <utility>

#include "common/calls.h"
#include "cpu/rows.h"
#include "cpu/workers.h"

namespace jzch::cpu {

constexpr int64_t kIdsPerRead = 2048;

// The sums of a run of bags. A bag's first chunk is summed in place, and each later one is added to
// it.
template <class Width>
class BagSums {
 public:
  // `spare` is working room for one row.
  template <class Call>
  BagSums(const Call& call, Width width, int32_t first_bag, int32_t end_bag, float* spare)
      : batch_(call.batch),
        out_(call.out),
        spare_(spare),
        width_(width),
        bag_(first_bag - 1),
        end_bag_(end_bag) {}

  // Whether an entry adds to the same sum as the last that was reached.
  bool Stays(int64_t entry) const {
    return entry < chunk_end_ && (batch_.owners == nullptr || batch_.owners[entry] == bag_);
  }

  // Comes to a present entry. Returns false if it is in none of these bags.
  bool Reach(int64_t entry) {
    if (__builtin_expect(Stays(entry), 1)) return true;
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

  // Calls add(sum, starts), which must add terms to the sum, or start it with them.
  template <class Adder>
  void AddWith(Adder add) {
    add(sum_, std::exchange(empty_, false));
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

// Where a run's entries begin and end. Those of no bag go to the first run and the last, so that
// all get a hint.
inline std::pair<int64_t, int64_t> EntriesOf(const Batch& batch, int32_t first_bag,
                                             int32_t end_bag) {
  return {first_bag == 0 ? 0 : batch.start(first_bag),
          end_bag == batch.bags ? batch.size : batch.start(end_bag)};
}

// Does a lookup by calling pool(first_bag, end_bag) for runs that cover its bags.
template <class Call, class Pool>
void ForEachRunOfBags(const Workers& workers, const Call& call, Pool pool) {
  const int64_t bags = call.batch.bags;
  // XLA may have just mapped it.
  AdviseHugePages(call.out, bags * call.table.width * sizeof(float));
  const int64_t work = Max(call.batch.size, call.batch.bags);
  if (bags == 0) std::fill_n(call.rows, call.batch.size, kNone);
  const int64_t tasks = Min(CeilDiv(work, kIdsPerRead), bags);
  ParallelFor(workers, tasks, work, [&](int64_t task) {
    pool(static_cast<int32_t>(bags * task / tasks),
         static_cast<int32_t>(bags * (task + 1) / tasks));
  });
  call.token[0] = call.token[1] = 0;
}

}  // namespace jzch::cpu
