// Lookup fused with pooling.
#include <algorithm>
#include <stdexcept>

#include "common/faults.h"
#include "common/ledger.h"
#include "cpu/bag_sums.h"
#include "cpu/finder.h"
#include "cpu/kernels.h"
#include "cpu/routes.h"
#include "cpu/rows.h"

namespace jzch::cpu {
namespace {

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
  const bool faulted = FaultOf(call.table) != kNoFault;
  const auto fetch = [&](int64_t row) { Prefetch(weights + row * width, width * sizeof(T)); };
  const auto use = [&](int64_t entry, const int32_t& segment, const uint64_t& hash, int32_t row) {
    if ((row == kNone && segment == kNone) || !sums.Reach(entry)) {
      call.rows[entry] = kNone;
      return;
    }
    const int32_t source = call.rows[entry] = faulted ? kUnknown : SourceOf(call, row);
    if (__builtin_expect(source >= 0, 1)) {
      sums.Add(weights + int64_t{source} * width, batch.scale(entry));
    } else if (const T* vector = MakeVector(call, source, entry, hash, made.data())) {
      sums.Add(vector, batch.scale(entry));
    }
  };
  const auto [begin, end] = EntriesOf(batch, first_bag, end_bag);
  FindEntries(call.table, batch, begin, end, fetch, use);
  sums.Finish();
}

}  // namespace

void Lookup(const Workers& workers, const LookupCall& call) {
  RequireSound(call.table);
  if (const Fault fault = FaultOf(call.table); call.alone && fault != kNoFault) {
    throw std::invalid_argument(Explain(fault));
  }
  const auto pool = [&](auto weight, auto width) {
    ForEachRunOfBags(workers, call, [&](int32_t first_bag, int32_t end_bag) {
      const LookupCall own = call;  // No store can alias a copy, so it stays in registers.
      PoolBags<decltype(weight)>(own, width, first_bag, end_bag);
    });
  };
  if (call.table.narrow) {
    pool(Bf16{}, call.table.width);
  } else {
    WithWidth(call.table.width, [&](auto width) { pool(0.0F, width); });
  }
}

void Locate(const Workers& workers, const LocateCall& call) {
  RequireSound(call.table);
  const int64_t size = call.batch.size;
  ParallelFor(workers, CeilDiv(size, kIdsPerRead), size, [&](int64_t task) {
    const LocateCall own = call;
    const int64_t begin = task * kIdsPerRead;
    FindEntries(
        own.table, own.batch, begin, Min(size, begin + kIdsPerRead), [](int32_t /*row*/) {},
        [&](int64_t entry, int32_t segment, uint64_t /*hash*/, int32_t row) {
          own.rows[entry] = Located(own, segment, row);
        });
  });
  call.token[0] = call.token[1] = 0;
}

}  // namespace jzch::cpu
