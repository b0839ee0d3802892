// A write on a GPU: an optimizer's update or an edit, in place. Write, at the end of this file,
// enqueues these steps, each for several stacks at once:
//   1. PlanWrites (plan.cuh) finds each entry's row, and sorts the entries into a run for each id.
//   2. AssignRows (admit.cu) evicts, gives rows to the new ids, and updates the heads.
//   3. UpdateTiles (tiles.cu) updates most held rows, if the width allows tiles.
//   4. SumLongRuns (summands.cu) sums the chunks of long runs in the stacks without tiles.
//   5. WriteRuns writes the rows of the listed runs, which are all that are left.
//
// This file has the kernels of the last step, in which a group of lanes owns a listed run. For an
// update, the group sums the id's gradient in registers, applies the rule, and writes the row once.
#include "cuda/admit.cuh"
#include "cuda/kernels.h"
#include "cuda/row.cuh"
#include "cuda/summands.cuh"
#include "cuda/tiles.cuh"

namespace jzch::cuda {
namespace {

// Shortens a hot run's list of partial sums, with each group of the block adding up some of them.
// Returns how many partial sums are left.
template <int N>
__device__ int32_t ReducePartials(const Plan& plan, const Lanes& lanes, Span span) {
  const Summands terms{plan};
  const int32_t ways = Min(lanes.groups(), kHotChunks), chunks = span.chunks(plan.chunk_bits());
  for (int32_t column = lanes.lane() * N; column < plan.width && lanes.group() < ways;
       column += lanes.size() * N) {
    Store(PartialOf(terms, span, lanes.group()) + column,
          SumPartials<N, 8>(terms, span, lanes.group(), ways, chunks, column));
  }
  __syncthreads();
  return ways;
}

// Calls act(run, partials) for each of this group's runs that has a row, where `partials` is for
// SumSpan. A block first takes hot runs, one at a time. Then it takes a range of adjacent runs, so
// that the blocks that run together work on a few tables of a stack, whose gradients stay in the
// cache.
template <int N, class Act>
__device__ void ForEachRow(const Plan& plan, const Lanes& lanes, const Team& team, Act act) {
  if (!plan.Runs(kApply)) return;
  const uint32_t count = plan.totals->runs, groups = lanes.groups();
  const uint32_t each = (count / team.blocks + groups) & ~(groups - 1);
  const uint32_t end = Min(team.block * each + each, count), hot_runs = plan.totals->hot_runs;
  uint32_t next = team.block * each + lanes.group(), hot = team.blocks - 1 - team.block;
  const bool unpins = plan.LeavesPins();
  while (hot < hot_runs || next < end) {
    const bool is_hot = hot < hot_runs;
    const Run run = plan.runs[is_hot ? plan.size() - 1 - hot : next];
    int32_t partials = run.span.chunks(plan.chunk_bits());
    if (is_hot) {
      partials = ReducePartials<N>(plan, lanes, run.span);
      hot += team.blocks;
    } else {
      next += groups;
    }
    if (run.row < 0 || (is_hot && lanes.group() != 0)) continue;
    if (unpins && lanes.lane() == 0) plan.Unpin(run.row);
    act(run, partials);
  }
}

template <class T, int N, class Rule>
__device__ void UpdateRow(const Plan& plan, const Lanes& lanes, const Run& run, int32_t partials) {
  using Row = RowUpdate<T, N, Rule>;
  // The number of gradients that are loaded at once. More would spill registers.
  constexpr int kInFlight = Rule::kVectors + Rule::kScalars > 1 ? 3 : 4;
  const Row row(plan.call, run.row);
  const auto read = [&](int32_t column, typename Row::Piece& piece, auto loads) {
    piece = {};
    if (run.admitted) {
      FillInitial(plan.call.table, run.table_index, run.hash, column, N, piece.w.at);
    } else {
      row.ReadWeights(column, piece);
    }
    if (!run.fresh) row.ReadState(column, piece);
    return SumSpan<N, decltype(loads)::value>(Summands{plan}, run.span, partials, column);
  };

  // A row-wise rule needs a sum over the row before it can write. A lane keeps its first columns in
  // registers for that. If the row is too wide for one pass, it reads the other columns twice.
  const int32_t own = lanes.lane() * N, step = lanes.size() * N;
  typename Row::Scalars scalars{};
  if (!run.fresh) row.ReadScalars(scalars);
  typename Row::Piece first{}, piece;
  Columns<float, N> first_gradient{};
  if (Rule::kRowwise && own < plan.width) {
    first_gradient = read(own, first, std::integral_constant<int, kInFlight>{});
  }
  const Rule rule = row.Prepared(lanes, scalars, [&](auto term) {
    float sum = 0;
    if (own < plan.width) Row::AddTerms(sum, first, first_gradient, term);
    for (int32_t column = own + step; column < plan.width; column += step) {
      const auto gradient = read(column, piece, std::integral_constant<int, 2>{});
      Row::AddTerms(sum, piece, gradient, term);
    }
    return sum;
  });
  if (Rule::kRowwise && own < plan.width) row.Write(rule, own, first, first_gradient, run.hash);
  for (int32_t column = Rule::kRowwise ? own + step : own; column < plan.width; column += step) {
    const auto gradient = read(column, piece, std::integral_constant<int, kInFlight>{});
    row.Write(rule, column, piece, gradient, run.hash);
  }
}

template <class T, int N, class Rule>
JZCH_KERNEL_FITTING(3)
UpdateKernel(JZCH_PARAMETER Plans plans, JZCH_PARAMETER StackGrid grid) {
  const Team team = grid.team();
  const Plan& plan = plans.of[team.job];
  const Lanes lanes(plan.lanes);
  ForEachRow<N>(plan, lanes, team, [&](const Run& run, int32_t partials) {
    UpdateRow<T, N, Rule>(plan, lanes, run, partials);
  });
}

// The kernel for the operations that apply no rule. A row gets its initial vector, its id's last
// value, or zeros if it was erased.
template <class T, int N>
JZCH_KERNEL StoreKernel(JZCH_PARAMETER Plans plans, JZCH_PARAMETER StackGrid grid) {
  const Team team = grid.team();
  const Plan& plan = plans.of[team.job];
  const WriteCall& call = plan.call;
  const Lanes lanes(plan.lanes);
  const int64_t width = call.table.width;
  ForEachRow<N>(plan, lanes, team, [&](const Run& run, int32_t /*partials*/) {
    const int32_t last = plan.sources[run.span.end - 1];
    if (call.is(Operation::kPut)) {
      PutRecord(call, run.row, call.values.at<const float>(last), lanes.lane(), lanes.size());
    }
    if (IsUpdate(call) && run.fresh) {
      uint32_t* state = call.state + int64_t{run.row} * call.state_width;
      for (int32_t i = lanes.lane(); i < call.state_width; i += lanes.size()) state[i] = 0;
    }
    if (IsUpdate(call) && !run.admitted) return;
    for (int32_t column = lanes.lane() * N; column < width; column += lanes.size() * N) {
      Columns<T, N> weights{};
      if (IsUpdate(call)) {
        FillInitial(call.table, run.table_index, run.hash, column, N, weights.at);
      } else if (!call.is(Operation::kErase)) {
        const auto value = LoadedColumns<N>(call.values, last, column).value(false);
#pragma unroll
        for (int i = 0; i < N; ++i) weights.at[i] = Round<T>(value.at[i]);
      }
      Store(static_cast<T*>(call.table.weights) + run.row * width + column, weights);
    }
  });
}

// Returns the number of threads for a stack's listed runs. With tiles, few runs are listed unless
// many ids are new, so fewer threads are launched.
int64_t ThreadsForRuns(const Plan& plan, int stacks) {
  const int64_t all = Limited(int64_t{plan.size()} * plan.lanes);
  return plan.tile == 0 ? all : Min<int64_t>(all, int64_t{1024} / stacks * kBlock);
}

void WriteRuns(cudaStream_t stream, const Plans& plans) {
  ForEachKind([&](auto weight, auto columns) {
    using T = decltype(weight);
    constexpr int N = decltype(columns)::value;
    const auto launch = [&](const char* name, auto kernel, auto serves) {
      GridOver(plans, [&](const Plan& plan) {
        const bool due = IsOfKind<T, N>(plan.call.table) && serves(plan.call);
        return due ? ThreadsForRuns(plan, plans.count) : 0;
      }).Launch(name, kernel, stream, plans);
    };
    launch("store", StoreKernel<T, N>, [](const WriteCall& call) { return !AppliesRule(call); });
    Rules::ForEach([&](auto rule) {
      using Rule = decltype(rule);
      launch("update", UpdateKernel<T, N, Rule>,
             [](const WriteCall& call) { return AppliesRule(call) && call.rule == Rule::kNumber; });
    });
  });
}

}  // namespace

void Write(cudaStream_t stream, const std::vector<WriteCall>& calls, Bytes scratch) {
  for (size_t first = 0; first < calls.size();) {
    const Plans plans = PlanWrites(stream, calls, first, scratch);
    AssignRows(stream, plans);
    UpdateTiles(stream, plans);
    SumLongRuns(stream, plans);
    WriteRuns(stream, plans);
    first += plans.count;
  }
}

}  // namespace jzch::cuda
