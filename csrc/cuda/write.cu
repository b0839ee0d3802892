// The update of the rows. A group of lanes owns a run: it sums the id's gradient in registers,
// applies the rule, and writes the row once.
#include "common/rules.h"
#include "cuda/admit.cuh"
#include "cuda/kernels.h"
#include "cuda/reports.cuh"
#include "cuda/summands.cuh"

namespace jzch::cuda {
namespace {

__device__ InitialVector InitialVectorOf(const WriteCall& call, const Plan& plan, Run run) {
  const int32_t entry = plan.entries[run.span.start];
  const Member& member = call.table.members[call.batch.members[entry]];
  return {member, Hash(member, call.batch.id(entry))};
}

// One id's update, as one lane sees it.
template <class T, int N, class Rule>
class RowUpdate {
 public:
  __device__ RowUpdate(const WriteCall& call, const Summands& from, uint32_t number, Run run)
      : call_(call),
        from_(from),
        run_(run),
        hash_(std::is_same_v<T, float> ? 0 : from.plan.rivals[number].hash),
        weights_(static_cast<T*>(call.table.weights) + int64_t{run.row} * from.width),
        state_(call.state + int64_t{run.row} * call.state_width) {}

  __device__ void Apply(const Lanes& lanes) const {
    auto rule = RuleOf<Rule>(*call_.control);
    const int32_t own = lanes.lane() * N;
    const int32_t step = lanes.size() * N;
    int32_t column = own;
    if constexpr (Rule::kRowwise) {
      const Scalars scalars = ReadScalars();  // Before the gradient, so as not to wait twice.
      // A lane keeps its first columns. Rows too wide for one pass read the rest again when needed.
      const Piece first = own < from_.width ? Read<kInFlight>(own) : Piece{};
      Prepare(lanes, rule, scalars, [&](auto term) {
        float sum = 0;
        const auto add = [&](const Piece& piece) {
#pragma unroll
          for (int i = 0; i < N; ++i) sum += term(Widen(piece.w.at[i]), piece.g.at[i]);
        };
        if (own < from_.width) add(first);
        for (int32_t next = own + step; next < from_.width; next += step) add(Read<2>(next));
        return lanes.Sum(sum);
      });
      if (own < from_.width) Write(rule, own, first);
      column += step;
    }
    for (; column < from_.width; column += step) Write(rule, column, Read<kInFlight>(column));
  }

 private:
  // Gradients that are loaded at once. More would spill.
  static constexpr int kInFlight = Rule::kVectors + Rule::kScalars > 1 ? 3 : 4;

  // Scalars after the vectors put the rows of the state off 16-byte boundaries.
  static constexpr int kStateColumns = Rule::kScalars == 0 ? N : 1;
  using StateColumns = Columns<uint32_t, kStateColumns>;

  struct Piece {
    Columns<T, N> w;
    Columns<float, N> g;
    StateColumns state[Rule::kVectors + 1][N / kStateColumns];
  };

  __device__ bool has_state() const { return (run_.flags & kZeroState) == 0; }

  template <class PieceType, class Visit>
  __device__ void ForEachState(int32_t column, PieceType& piece, Visit visit) const {
#pragma unroll
    for (int v = 0; v < Rule::kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < N / kStateColumns; ++i) {
        visit(state_ + int64_t{v} * from_.width + (column + i * kStateColumns), piece.state[v][i]);
      }
    }
  }

  struct Scalars {
    uint32_t at[Rule::kScalars + 1];
  };

  __device__ uint32_t* stored_scalars() const {
    return state_ + int64_t{Rule::kVectors} * from_.width;
  }

  __device__ Scalars ReadScalars() const {
    Scalars scalars{};
    if (!has_state()) return scalars;
#pragma unroll
    for (int i = 0; i < Rule::kScalars; ++i) scalars.at[i] = stored_scalars()[i];
    return scalars;
  }

  // Gives the rule what it needs to know of the whole row.
  template <class SumOverRow>
  __device__ void Prepare(const Lanes& lanes, Rule& rule, Scalars scalars,
                          SumOverRow sum_over_row) const {
    const float square = sum_over_row([&](float w, float g) { return rule.Square(w, g); });
    rule.Prepare(square / static_cast<float>(from_.width), scalars.at);
    lanes.Sync();  // Every lane has read the scalars.
    if (lanes.lane() == 0) {
#pragma unroll
      for (int i = 0; i < Rule::kScalars; ++i) stored_scalars()[i] = scalars.at[i];
    }
    if constexpr (Rule::kMayCap) {
      if (rule.Caps()) {
        rule.Cap(sum_over_row([&](float w, float g) { return rule.NextSquare(w, g); }));
      }
    }
  }

  template <int kLoads>
  __device__ Piece Read(int32_t column) const {
    Piece piece{};
    if ((run_.flags & kAdmitted) != 0) {
      InitialVectorOf(call_, from_.plan, run_).Fill(column, N, piece.w.at);
    } else {
      piece.w = Load<N>(weights_ + column);
    }
    if (has_state()) {
      ForEachState(column, piece,
                   [](const uint32_t* at, StateColumns& to) { to = Load<kStateColumns>(at); });
    }
    piece.g = SumSpan<N, kLoads>(from_, run_.span, column);
    return piece;
  }

  __device__ void Write(const Rule& rule, int32_t column, Piece piece) const {
    const RoundingNoise noise(hash_, rule.step);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto word = [&](int v) -> uint32_t& {
        return piece.state[v][i / kStateColumns].at[i % kStateColumns];
      };
      piece.w.at[i] = UpdateColumn(rule, piece.w.at[i], piece.g.at[i], word, noise[column + i]);
    }
    Store(weights_ + column, piece.w);
    ForEachState(column, piece, [](uint32_t* at, const StateColumns& from) { Store(at, from); });
  }

  const WriteCall& call_;
  const Summands& from_;
  Run run_;
  uint64_t hash_;  // For the noise of rounding, which float32 does not need.
  T* weights_;
  uint32_t* state_;
};

// Calls act(number, run) for each of the group's runs that has a row. A block takes adjacent runs.
// So the blocks that run together are on a few tables of a stack, whose gradients stay in the
// cache.
template <class Act>
__device__ void ForEachRow(const Plan& plan, const Lanes& lanes, Act act) {
  if (!Runs(plan, kApply)) return;
  const int shift = LowestBit(lanes.size());
  const uint32_t count = plan.totals->runs, groups = kBlock >> shift;
  const uint32_t each = (count / gridDim.x + groups) & ~(groups - 1);
  const uint32_t first = blockIdx.x * each, end = Min(first + each, count);
  for (uint32_t i = first + (threadIdx.x >> shift); i < end; i += groups) {
    const Run run = plan.runs[i];
    if (run.row >= 0) act(i, run);
  }
}

// For the first kernel of an update that knows how many ids were dropped.
__device__ void ReportDrops(const WriteCall& call, const Plan& plan, Mailbox mailbox) {
  if (ThreadIndex() != 0) return;
  const uint64_t before = plan.totals->dropped_before, after = before + plan.totals->dropped;
  if (ReportsDrops(call, before, after)) mailbox.Post(call.table, after);
}

template <class T, int N, class Rule>
JZCH_KERNEL_FITTING(4)
UpdateKernel(WriteCall call, Summands from, int group, Mailbox mailbox) {
  ReportDrops(call, from.plan, mailbox);
  const Lanes lanes(group);
  ForEachRow(from.plan, lanes, [&](uint32_t number, Run run) {
    RowUpdate<T, N, Rule>(call, from, number, run).Apply(lanes);
  });
}

// See OnlyStartsRows.
template <class T, int N>
JZCH_KERNEL StartKernel(WriteCall call, Plan plan, int group, Mailbox mailbox) {
  ReportDrops(call, plan, mailbox);
  const Lanes lanes(group);
  const int64_t width = call.table.width;
  ForEachRow(plan, lanes, [&](uint32_t /*number*/, Run run) {
    if ((run.flags & kZeroState) != 0) {
      uint32_t* state = call.state + int64_t{run.row} * call.state_width;
      for (int32_t i = lanes.lane(); i < call.state_width; i += group) state[i] = 0;
    }
    if ((run.flags & kAdmitted) == 0) return;
    const InitialVector vector = InitialVectorOf(call, plan, run);
    for (int32_t column = lanes.lane() * N; column < width; column += group * N) {
      Columns<T, N> weights{};
      vector.Fill(column, N, weights.at);
      Store(static_cast<T*>(call.table.weights) + run.row * width + column, weights);
    }
  });
}

// Stores an id's last value, or erases a removed row.
template <class T, int N>
JZCH_KERNEL StoreKernel(WriteCall call, Plan plan, int group) {
  const Lanes lanes(group);
  const int64_t width = call.table.width;
  ForEachRow(plan, lanes, [&](uint32_t /*number*/, Run run) {
    const float* last = call.values + int64_t{plan.terms[run.span.end - 1].bag} * call.value_width;
    if (call.action == kPut) PutRecord(call, run.row, last, lanes.lane(), group);
    for (int32_t column = lanes.lane() * N; column < width; column += group * N) {
      Columns<T, N> weights{};
      if (call.action != kRemove) {
        const auto value = Load<N>(last + column);
#pragma unroll
        for (int i = 0; i < N; ++i) weights.at[i] = Round<T>(value.at[i]);
      }
      Store(static_cast<T*>(call.table.weights) + run.row * width + column, weights);
    }
  });
}

}  // namespace

void Write(cudaStream_t stream, const WriteCall& call, Bytes scratch) {
  const int32_t width = call.table.width;
  const Plan plan = MakePlan(stream, &call, {}, call.batch, call.value_width, scratch);
  AssignRows(stream, call, plan);

  const Summands from{plan, call.values, width};
  if (IsUpdate(call.action) && !OnlyStartsRows(call)) SumHotIds(stream, from);
  const bool aligned = IsAligned(call.values) && IsAligned(call.state) && call.action != kPut;
  WithColumns(call.table, aligned, [&](auto weight, auto columns) {
    using T = decltype(weight);
    constexpr int kColumns = decltype(columns)::value;
    const int group = LanesFor(width, kColumns);
    const int64_t threads = int64_t{plan.size} * group;
    const auto update = [&](auto rule) {
      Launch("update", UpdateKernel<T, kColumns, decltype(rule)>, stream, threads, call, from,
             group, Mailbox::Get());
    };
    if (OnlyStartsRows(call)) {
      Launch("start", StartKernel<T, kColumns>, stream, threads, call, plan, group, Mailbox::Get());
    } else if (!WithRule(call.action, update)) {
      Launch("store", StoreKernel<T, kColumns>, stream, threads, call, plan, group);
    }
  });
}

}  // namespace jzch::cuda
