// Merges equal ids.
#include "cuda/kernels.h"
#include "cuda/sums.cuh"

namespace jzch::cuda {
namespace {

// A thread owns one place: the entry that was sorted there, and the result of that number.
JZCH_KERNEL MergedIdsKernel(MergeCall call, Plan plan) {
  for (int64_t place = ThreadIndex(); place < plan.size; place += ThreadCount()) {
    call.inverse[plan.entries[place]] = plan.has(place) ? plan.run_at(place) : kNone;
    uint64_t id = 0;
    uint64_t hash = 0;
    int32_t member = kNone;
    int32_t segment = plan.segment_count;
    if (place < plan.totals->runs) {
      const int32_t entry = plan.runs[place].entry;
      id = call.batch.id(entry);
      member = call.batch.members[entry];
      segment = call.router.Route(call.batch, entry, hash);
    }
    call.low[place] = static_cast<uint32_t>(id);
    call.high[place] = static_cast<uint32_t>(id >> 32);
    call.members[place] = member;
    call.segments[place] = segment;
    call.hashes[2 * place] = static_cast<uint32_t>(hash);
    call.hashes[2 * place + 1] = static_cast<uint32_t>(hash >> 32);
  }
}

// A group of lanes owns one row of the result.
template <int N>
JZCH_KERNEL MergedSumsKernel(Summands from, float* sums, int group) {
  const Plan& plan = from.plan;
  const Lanes lanes(group);
  for (int64_t run = lanes.first_task(); run < plan.size; run += lanes.task_stride()) {
    for (int32_t column = lanes.lane() * N; column < from.width; column += group * N) {
      Columns<float, N> sum{};
      if (run < plan.totals->runs) {
        sum = SumRun<N>(from, plan.runs[run].start, plan.runs[run + 1].start, column);
      }
      Store(sums + run * from.width + column, sum);
    }
  }
}

}  // namespace

void Merge(cudaStream_t stream, const MergeCall& call, Bytes scratch) {
  const Plan plan = MakePlan(stream, nullptr, call.router, call.batch, call.width, scratch);
  Launch("merged ids", MergedIdsKernel, stream, plan.size, call, plan);
  if (call.width == 0) return;
  const Summands from{plan, call.values, call.width};
  SumHotChunks(stream, from);
  WithColumnsOf<float>(call.width, IsAligned(call.values) && IsAligned(call.sums),
                       [&](auto columns) {
                         const int group = LanesFor(call.width, columns);
                         Launch("merged sums", MergedSumsKernel<decltype(columns)::value>, stream,
                                int64_t{plan.size} * group, from, call.sums, group);
                       });
}

}  // namespace jzch::cuda
