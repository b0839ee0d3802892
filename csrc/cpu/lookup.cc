// Lookup fused with pooling. A task owns a run of bags and sums each in batch order.
#include <algorithm>
#include <stdexcept>
#include <utility>

#include "common/faults.h"
#include "common/ledger.h"
#include "cpu/finder.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace jzch::cpu {
namespace {

constexpr int64_t kIdsPerTask = 2048;
constexpr int32_t kBlock = Finder::kBlock;

void RequireSound(const Table& table) {
  if (!IsSound(table, table.heads[0])) throw std::invalid_argument(Explain(kCorrupt));
}

// Calls use(finder, entries, count) for each block of entries, less the missing ones.
template <class Use>
void FindEntries(const Table& table, const Batch& batch, int64_t begin, int64_t end, int32_t block,
                 Use use) {
  Routes routes(RouterOf(table));
  Finder finder(table);
  int32_t entries[kBlock];
  for (int64_t entry = begin; entry < end;) {
    int32_t count = 0;
    for (; entry < end && count < block; ++entry) {
      const uint64_t id = batch.id(entry);
      uint64_t hash = 0;
      const int32_t segment = routes.Route(batch.members[entry], id, hash);
      if (segment == kNone) continue;
      entries[count] = static_cast<int32_t>(entry);
      finder.Ask(count++, id, hash, segment);
    }
    finder.Answer(count);
    use(finder, entries, count);
  }
}

// Sums a task's bags, a block of terms at a time.
template <class T>
class Pool {
 public:
  Pool(const LookupCall& call, int64_t first_bag, int64_t end_bag)
      : call_(call), first_bag_(first_bag), end_bag_(end_bag), started_(first_bag) {}

  void Run() {
    const int32_t width = call_.table.width;
    const int32_t block = std::clamp((1 << 16) / width, 1, kBlock);
    thread_local Reused<T> memory;
    thread_local Reused<float> chunk_memory;
    T* spare = memory.Take(size_t{1} * block * width);
    chunk_ = chunk_memory.Take(width);
    const Batch& batch = call_.batch;
    const int64_t begin = first_bag_ == 0 ? 0 : batch.start(first_bag_);
    const int64_t end = end_bag_ == batch.bags ? batch.size : batch.start(end_bag_);
    std::fill(call_.rows + begin, call_.rows + end, kNone);
    FindEntries(call_.table, batch, begin, end, block,
                [&](const Finder& found, const int32_t* entries, int32_t count) {
                  Add(Collect(found, entries, count, spare));
                });
    CloseChunk();
    ClearUpTo(end_bag_);
  }

 private:
  using Piece = std::pair<int32_t, int32_t>;  // A bag, and a chunk of it.

  // Lists the block's terms, and returns their number. `spare` has a row for each.
  int32_t Collect(const Finder& found, const int32_t* entries, int32_t count, T* spare) {
    const int64_t width = call_.table.width;
    int32_t size = 0;
    for (int32_t i = 0; i < count; ++i) {
      const int32_t entry = entries[i];
      const int32_t bag = call_.batch.owner(entry);
      if (bag < first_bag_ || bag >= end_bag_) continue;
      if (std::exchange(last_bag_, bag) != bag) origin_ = entry;
      const int32_t source = call_.rows[entry] = SourceOf(call_, found[i].row);
      if (source == kNone) continue;
      T* row =
          source >= 0 ? static_cast<T*>(call_.table.weights) + source * width : spare + i * width;
      if (source == kInitial) {
        const Member& member = call_.table.members[call_.batch.members[entry]];
        InitialVector(member, found[i].hash).Fill(0, call_.table.width, row);
      } else if (source == kUnknown) {
        if (call_.alone) throw std::invalid_argument(Explain(kNotFetched));
        std::fill_n(row, width, Round<T>(NAN));
      } else if (size < kRowsAhead) {
        Prefetch(row, width * sizeof(T));
      }
      terms_[size] = {row, call_.batch.scale(entry)};
      pieces_[size++] = {bag, (entry - origin_) / kChunk};
    }
    std::fill_n(terms_ + size, kRowsAhead, Term<T>{spare, 0});
    pieces_[size] = {kNone, 0};
    return size;
  }

  void Add(int32_t size) {
    const int32_t width = call_.table.width;
    for (int32_t first = 0, end = 1; first < size; first = end++) {
      const Piece piece = pieces_[first];
      while (pieces_[end] == piece) ++end;
      const bool resumes = piece == open_;
      if (!resumes) CloseChunk();
      open_ = piece;
      const int64_t bag = piece.first;
      ClearUpTo(piece.second == 0 ? bag : bag + 1);
      float* sum = piece.second == 0 ? call_.out + bag * width : chunk_;
      SumTerms(terms_ + first, end - first, width, resumes, sum);
      started_ = Max(started_, bag + 1);
    }
  }

  // A bag's first chunk is summed in place, and each later one is added to it.
  void CloseChunk() const {
    if (open_.second == 0) return;
    const int64_t width = call_.table.width;
    for (int64_t i = 0; i < width; ++i) call_.out[open_.first * width + i] += chunk_[i];
  }

  void ClearUpTo(int64_t bag) const {
    const int64_t width = call_.table.width;
    if (bag > started_) std::fill(call_.out + started_ * width, call_.out + bag * width, 0.0F);
  }

  const LookupCall& call_;
  const int64_t first_bag_, end_bag_;
  int64_t started_;  // Bags below this one have been written to.
  Term<T> terms_[kBlock + kRowsAhead];
  Piece pieces_[kBlock + 1];
  Piece open_{kNone, 0};
  float* chunk_ = nullptr;
  int32_t last_bag_ = kNone;
  int32_t origin_ = 0;  // That bag's first present entry.
};

}  // namespace

void Lookup(const Workers& workers, const LookupCall& call) {
  RequireSound(call.table);
  const int64_t bags = call.batch.bags;
  AdviseHugePages(call.out,
                  bags * call.table.width * sizeof(float));  // XLA may have just mapped it.
  const int64_t work = Max(call.batch.size, call.batch.bags);
  if (bags == 0) std::fill_n(call.rows, call.batch.size, kNone);
  const int64_t tasks = Min(CeilDiv(work, kIdsPerTask), bags);
  ParallelFor(workers, tasks, work, [&](int64_t task) {
    const LookupCall own = call;  // No store can alias a copy, so it stays in registers.
    const int64_t first = bags * task / tasks;
    const int64_t end = bags * (task + 1) / tasks;
    if (own.table.narrow) {
      Pool<Bf16>(own, first, end).Run();
    } else {
      Pool<float>(own, first, end).Run();
    }
  });
  call.token[0] = call.token[1] = 0;
}

void Locate(const Workers& workers, const LocateCall& call) {
  RequireSound(call.table);
  const int64_t size = call.batch.size;
  ParallelFor(workers, CeilDiv(size, kIdsPerTask), size, [&](int64_t task) {
    const LocateCall own = call;
    const int64_t begin = task * kIdsPerTask;
    const int64_t end = Min(size, begin + kIdsPerTask);
    std::fill(own.rows + begin, own.rows + end, kNone);
    FindEntries(own.table, own.batch, begin, end, kBlock,
                [&](const Finder& found, const int32_t* entries, int32_t count) {
                  for (int32_t i = 0; i < count; ++i) {
                    own.rows[entries[i]] = Located(own, found[i].segment, found[i].row);
                  }
                });
  });
  call.token[0] = call.token[1] = 0;
}

}  // namespace jzch::cpu
