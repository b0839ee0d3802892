// Lookup fused with pooling.
#include "common/cache.h"
#include "common/index.h"
#include "cuda/columns.cuh"
#include "cuda/kernels.h"

namespace jzch::cuda {
namespace {

constexpr int kInFlight = 4;

__device__ void ClearToken(uint32_t* token) {
  if (ThreadIndex() < 2) token[ThreadIndex()] = 0;
}

// Sums bags [first_bag, end_bag) over the N columns that each lane has, from `column`. The lanes
// each find one id, and then read the rows together, in batch order.
template <class T, int N>
__device__ void PoolBags(const LookupCall& call, const Lanes& lanes, int32_t first_bag,
                         int32_t end_bag, int32_t column) {
  const Table& table = call.table;
  const Batch& batch = call.batch;
  const Router router = RouterOf(table);
  const bool active = column < table.width;  // Idle lanes still find ids.
  const T* weights = static_cast<const T*>(table.weights);

  int32_t open = first_bag;  // The bag that `sum` is for.
  Columns<float, N> sum{};
  const auto close_up_to = [&](int32_t bag) {
    for (; open < bag; ++open) {
      if (active) Store(call.out + int64_t{open} * table.width + column, sum);
      sum = {};
    }
  };

  const int64_t end = batch.start(end_bag);
  for (int64_t tile = batch.start(first_bag); tile < end; tile += lanes.size()) {
    const int64_t own = tile + lanes.lane();
    int32_t own_row = kNone;
    int32_t own_bag = kNone;
    float own_scale = 0;
    if (own < end) {
      uint64_t hash = 0;
      const int32_t segment = router.Route(batch, own, hash);
      own_bag = batch.owner(own);
      own_scale = batch.scale(own);
      if (segment != kNone && own_bag >= first_bag && own_bag < end_bag) {
        own_row = SourceOf(call, Find(table, segment, hash, batch.id(own)));
      }
    }

    const int count = static_cast<int>(Min<int64_t>(lanes.size(), end - tile));
    for (int first = 0; first < count; first += kInFlight) {
      int32_t rows[kInFlight];
      Columns<T, N> vectors[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        rows[k] = first + k < count ? lanes.From(first + k, own_row) : kNone;
        if (rows[k] >= 0 && active) {
          vectors[k] = Load<N>(weights + int64_t{rows[k]} * table.width + column);
        }
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (rows[k] == kNone) continue;
        if (rows[k] == kUnknown) {
#pragma unroll
          for (int i = 0; i < N; ++i) vectors[k].at[i] = Round<T>(NAN);
        } else if (rows[k] == kInitial) {
          const int64_t entry = tile + first + k;
          const Member& member = table.members[batch.members[entry]];
          InitialVector(member, Hash(member, batch.id(entry))).Fill(column, N, vectors[k].at);
        }
        close_up_to(lanes.From(first + k, own_bag));
        AddScaled(sum, vectors[k], lanes.From(first + k, own_scale));
      }
    }
  }
  close_up_to(end_bag);
}

// A group of lanes owns `run` adjacent bags, so that short bags too keep every lane probing.
template <class T, int N>
JZCH_KERNEL LookupKernel(LookupCall call, int group, int32_t run) {
  ClearToken(call.token);
  const Lanes lanes(group);
  const int64_t bags = call.batch.bags;
  for (int64_t task = lanes.first_task(); task * run < bags; task += lanes.task_stride()) {
    const auto first_bag = static_cast<int32_t>(task * run);
    const auto end_bag = static_cast<int32_t>(Min(task * run + run, bags));
    for (int32_t first = 0; first < call.table.width; first += group * N) {
      PoolBags<T, N>(call, lanes, first_bag, end_bag, first + lanes.lane() * N);
    }
  }
}

// A thread owns an id.
JZCH_KERNEL LocateKernel(LocateCall call) {
  ClearToken(call.token);
  const Router router = RouterOf(call.table);
  for (int64_t entry = ThreadIndex(); entry < call.batch.size; entry += ThreadCount()) {
    uint64_t hash = 0;
    const int32_t segment = router.Route(call.batch, entry, hash);
    const int32_t row =
        segment == kNone ? kNone : Find(call.table, segment, hash, call.batch.id(entry));
    call.rows[entry] = Located(call, segment, row);
  }
}

}  // namespace

void Lookup(cudaStream_t stream, const LookupCall& call) {
  const int32_t width = call.table.width;
  WithColumns(call.table, IsAligned(call.out), [&](auto weight, auto columns) {
    const int group = LanesFor(width, columns);
    const int32_t run = Max(1, group / Max(1, call.batch.length));
    const int64_t threads = Max<int64_t>(CeilDiv(call.batch.bags, run) * group, 1);
    Launch("lookup", LookupKernel<decltype(weight), decltype(columns)::value>, stream, threads,
           call, group, run);
  });
}

void Locate(cudaStream_t stream, const LocateCall& call) {
  Launch("locate", LocateKernel, stream, Max(call.batch.size, 1), call);
}

}  // namespace jzch::cuda
