// Lookup fused with pooling. A task owns a run of bags and sums each in batch order.
#include <algorithm>
#include <stdexcept>

#include "common/faults.h"
#include "common/ledger.h"
#include "cpu/finder.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace jzch::cpu {
namespace {

constexpr int64_t kIdsPerTask = 2048;

void RequireSound(const Table& table) {
  if (!IsSound(table, table.heads[0])) throw std::invalid_argument(Explain(kCorrupt));
}

template <class Near, class Answer>
void FindEntries(const Table& table, const Batch& batch, int64_t begin, int64_t end, Near near,
                 Answer answer) {
  const Router router = RouterOf(table);
  const auto ask = [&](int64_t entry, Query& query) {
    query.id = batch.id(entry);
    query.segment = router.Route(batch, entry, query.hash);
  };
  FindAll(table, begin, end, ask, near, answer);
}

template <class T>
void PoolBags(const LookupCall& call, int64_t first_bag, int64_t end_bag) {
  const Table table = call.table;
  const Batch batch = call.batch;
  const int32_t width = table.width;
  const auto vector_at = [&](int64_t row) { return static_cast<T*>(table.weights) + row * width; };
  thread_local Reused<T> memory;
  T* initial = memory.Take(width);

  int64_t written = first_bag;  // Bags below this one have been started.
  const auto clear_up_to = [&](int64_t bag) {
    if (bag > written) {
      memset(call.out + written * width, 0, (bag - written) * width * sizeof(float));
    }
  };
  FindEntries(
      table, batch, batch.start(first_bag), batch.start(end_bag),
      [&](int32_t row) { Prefetch(vector_at(row), width * sizeof(T)); },
      [&](int64_t entry, const Query& query) {
        const int64_t bag = batch.owner(entry);
        if (query.segment == kNone || bag < first_bag || bag >= end_bag) return;
        const T* vector = initial;
        const int32_t source = SourceOf(call, query.row);
        if (source >= 0) {
          vector = vector_at(source);
        } else if (source == kInitial) {
          InitialVector(table.members[batch.members[entry]], query.hash).Fill(0, width, initial);
        } else if (source == kUnknown) {
          if (call.alone) throw std::invalid_argument(Explain(kNotFetched));
          std::fill_n(initial, width, Round<T>(NAN));
        } else {
          return;
        }
        if (bag < written) {
          AddScaled(call.out + bag * width, vector, batch.scale(entry), width);
        } else {
          clear_up_to(bag);
          SetScaled(call.out + bag * width, vector, batch.scale(entry), width);
          written = bag + 1;
        }
      });
  clear_up_to(end_bag);
}

}  // namespace

void Lookup(const Workers& workers, const LookupCall& call) {
  RequireSound(call.table);
  const int64_t bags = call.batch.bags;
  const int64_t work = Max(call.batch.size, call.batch.bags);
  const int64_t tasks = Min(CeilDiv(work, kIdsPerTask), bags);
  ParallelFor(workers, tasks, work, [&](int64_t task) {
    const int64_t first = bags * task / tasks;
    const int64_t end = bags * (task + 1) / tasks;
    if (call.table.narrow) {
      PoolBags<Bf16>(call, first, end);
    } else {
      PoolBags<float>(call, first, end);
    }
  });
  call.token[0] = call.token[1] = 0;
}

void Locate(const Workers& workers, const LocateCall& call) {
  RequireSound(call.table);
  const int64_t size = call.batch.size;
  ParallelFor(workers, CeilDiv(size, kIdsPerTask), size, [&](int64_t task) {
    FindEntries(
        call.table, call.batch, task * kIdsPerTask, Min(size, (task + 1) * kIdsPerTask),
        [](int32_t /*row*/) {},
        [&](int64_t entry, const Query& query) {
          call.rows[entry] = Located(call, query.segment, query.row);
        });
  });
  call.token[0] = call.token[1] = 0;
}

}  // namespace jzch::cpu
