// The bulk of an update: it sums the gradients of held ids, and applies the rule to their rows. A
// group of lanes owns a *tile*, which is a fixed number of sorted entries, however many rows they
// belong to. So all groups have about the same work, and the loads of several gradients and of
// their rows are in flight together.
//
// runs.cu moves each tile's ends to fall between runs, or between the chunks of a long run. So no
// sum depends on where its run lies. The listed runs, such as candidates and long runs, are left to
// write.cu. For a long run, the tiles store the sums of its chunks.
#include "cuda/row.cuh"
#include "cuda/summands.cuh"
#include "cuda/tiles.cuh"

namespace jzch::cuda {
namespace {

// The gradients that a lane has in flight. More would spill.
template <class Rule>
constexpr int kInFlight = Rule::kVectors == 0 && Rule::kScalars <= 1 ? 4 : 2;

// Stores the sum of the chunk that ends at a place. The chunk is the tile's first, if its run began
// before the tile, or else the tile's last.
__device__ void StorePartial(const Plan& plan, Span tile, int32_t place, uint32_t column,
                             const Columns<float, 4>& sum) {
  const bool begins_run = tile.start == 0 || plan.keys[tile.start - 1] != plan.keys[place];
  const int32_t start = begins_run ? tile.end - (1 << kTileBits) : tile.start;
  Store(PartialAt(Summands{plan}, start, begins_run) + column, sum);
}

// A tag type for values whose columns are not aligned to four, as when they lie beside those of a
// table of odd width.
struct Unaligned {};

// A lane's columns of one value.
template <class V>
class Term {
 public:
  Term() = default;
  __device__ Term(const Values& values, int32_t number, uint32_t column)
      : columns_(
            Load<4>(RowAddress(static_cast<const V*>(values.data) + column, number, values.unit))) {
  }

  __device__ const Columns<V, 4>& value(bool /*bf16*/) const { return columns_; }

  static bool Reads(const Values& values) {
    return values.unit % 4 == 0 && values.bf16 == std::is_same_v<V, Bf16>;
  }

 private:
  Columns<V, 4> columns_;
};

template <>
class Term<Unaligned> : public LoadedColumns<4> {
 public:
  using LoadedColumns::LoadedColumns;

  static bool Reads(const Values& values) { return values.unit % 4 != 0; }
};

// Updates one tile. Each round loads the actions of K places, then their gradients and rows
// together, and then adds and writes in order. Rounds are aligned to K, so the first and last may
// have places outside the tile, whose sums are dropped. T is the weights' type, and V the values'.
template <class T, class V, class Rule>
__device__ void UpdateTile(const Plan& plan, const Lanes& lanes, Span tile) {
  using Row = RowUpdate<T, 4, Rule>;
  constexpr int K = kInFlight<Rule>;
  const WriteCall& call = plan.call;
  const bool has_columns = lanes.lane() * 4 < plan.width, unpins = plan.LeavesPins();
  const uint32_t column = has_columns ? lanes.lane() * 4 : 0;
  Columns<float, 4> sum{};
#pragma unroll 1
  for (uint32_t first = tile.start & -K; first < static_cast<uint32_t>(tile.end); first += K) {
    const auto sources = Load<K>(plan.sources + first);
    auto actions = Load<K>(plan.actions + first);
    if (first < static_cast<uint32_t>(tile.start) || first + K >= static_cast<uint32_t>(tile.end)) {
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const uint32_t nth = first + k - tile.start, size = tile.size();
        if (nth + 1 == size && actions.at[k] == kContinue) actions.at[k] = kStorePartial;
        if (nth >= size) actions.at[k] = kDropSum;
      }
    }

    Term<V> terms[K];
    typename Row::Piece pieces[K];
    typename Row::Scalars scalars[K];
#pragma unroll
    for (int k = 0; k < K; ++k) terms[k] = Term<V>(call.values, sources.at[k], column);
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (actions.at[k] < 0) continue;
      const Row row(call, actions.at[k]);
      row.ReadWeights(column, pieces[k]);
      row.ReadState(column, pieces[k]);
      row.ReadScalars(scalars[k]);
    }

#pragma unroll
    for (int k = 0; k < K; ++k) {
      const float scale = plan.scales != nullptr ? plan.scales[first + k] : 1.0F;
      AddScaled(sum, terms[k].value(call.values.bf16), scale);
      if (actions.at[k] == kContinue) continue;
      if (actions.at[k] >= 0) {
        const Row row(call, actions.at[k]);
        const Rule rule = row.Prepared(lanes, scalars[k], [&](auto term) {
          float own = 0;
          Row::AddTerms(own, pieces[k], sum, term);
          return has_columns ? own : 0;
        });
        const uint64_t hash = std::is_same_v<T, float> ? 0 : plan.hashes[first + k];
        if (has_columns) row.Write(rule, column, pieces[k], sum, hash);
        if (unpins && lanes.lane() == 0) plan.Unpin(actions.at[k]);
      } else if (actions.at[k] == kStorePartial && has_columns) {
        StorePartial(plan, tile, static_cast<int32_t>(first + k), column, sum);
      }
      sum = {};
    }
  }
}

template <class T, class V, class Rule>
constexpr int kTileBlocks =
    std::is_same_v<T, float> && !std::is_same_v<V, Unaligned> && Rule::kVectors == 0 ? 4 : 3;

template <class T, class V, class Rule>
JZCH_KERNEL_FITTING((kTileBlocks<T, V, Rule>))
TilesKernel(JZCH_PARAMETER Plans plans, JZCH_PARAMETER StackGrid grid) {
  const Team team = grid.team();
  const Plan& plan = plans.of[team.job];
  const Lanes lanes(plan.lanes);
  const uint32_t i = lanes.first_task(team);
  if (i >= static_cast<uint32_t>(plan.tiles()) || !plan.Runs(kApply)) return;
  const Span tile{plan.cuts[i], plan.cuts[i + 1]};
  if (tile.size() == 0) return;
  // Candidates sort after the rows, and are all listed. So a tile that starts among them has work
  // only if a long run crosses one of its ends.
  const bool inherits = tile.start > 0 && plan.actions[tile.start - 1] == kContinue;
  if (plan.Representative(plan.keys[tile.start]) < 0 || inherits ||
      plan.actions[tile.end - 1] == kContinue) {
    UpdateTile<T, V, Rule>(plan, lanes, tile);
  }
}

template <class T, class V, class Rule>
void UpdateTilesOf(cudaStream_t stream, const Plans& plans) {
  GridOver(plans, [](const Plan& plan) {
    const WriteCall& call = plan.call;
    const bool due =
        call.rule == Rule::kNumber && IsOfKind<T, 4>(call.table) && Term<V>::Reads(call.values);
    return due ? int64_t{plan.tiles()} * plan.lanes : 0;
  }).Launch("tiles", TilesKernel<T, V, Rule>, stream, plans);
}

}  // namespace

void UpdateTiles(cudaStream_t stream, const Plans& plans) {
  Rules::ForEach([&](auto rule) {
    using Rule = decltype(rule);
    UpdateTilesOf<float, float, Rule>(stream, plans);
    UpdateTilesOf<float, Bf16, Rule>(stream, plans);
    UpdateTilesOf<float, Unaligned, Rule>(stream, plans);
    UpdateTilesOf<Bf16, float, Rule>(stream, plans);
    UpdateTilesOf<Bf16, Bf16, Rule>(stream, plans);
    UpdateTilesOf<Bf16, Unaligned, Rule>(stream, plans);
  });
}

}  // namespace jzch::cuda
