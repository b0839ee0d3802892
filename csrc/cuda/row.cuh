// Applies an optimizer's rule to one row, on the group of lanes that owns the row.
#pragma once

#include "common/rules.h"
#include "cuda/plan.cuh"

namespace jzch::cuda {

// Each lane has N adjacent columns at a time.
template <class T, int N, class Rule>
class RowUpdate {
  // Scalars after the vectors push the state's rows off 16-byte boundaries, so such state is moved
  // one column at a time.
  static constexpr int kStateColumns = Rule::kScalars == 0 ? N : 1;
  using StateColumns = Columns<uint32_t, kStateColumns>;

 public:
  // Some columns of the weights, and of the state's vectors.
  struct Piece {
    Columns<T, N> w;
    StateColumns state[Rule::kVectors + 1][N / kStateColumns];
  };

  struct Scalars {
    uint32_t at[Rule::kScalars + 1];
  };

  __device__ RowUpdate(const WriteCall& call, int32_t row) : call_(call), row_(row) {}

  __device__ void ReadWeights(uint32_t column, Piece& piece) const {
    piece.w = Load<N>(weights(column));
  }

  __device__ void ReadState(uint32_t column, Piece& piece) const {
    ForEachState(column, piece,
                 [](const uint32_t* at, StateColumns& to) { to = Load<kStateColumns>(at); });
  }

  __device__ void ReadScalars(Scalars& scalars) const {
#pragma unroll
    for (int i = 0; i < Rule::kScalars; ++i) scalars.at[i] = stored_scalars()[i];
  }

  // Returns the rule, prepared with the sums that it needs over the entire row, and stores the
  // row's new scalars. sum_own(term) must return the sum of term(w, g) over this lane's columns.
  // All the group's lanes must call this, after they have read the scalars.
  template <class SumOwn>
  __device__ Rule Prepared(const Lanes& lanes, Scalars scalars, SumOwn sum_own) const {
    float square = 0;
    if constexpr (Rule::kRowwise) {
      // This separate copy loads only the settings that Square uses, which saves registers.
      const auto early = RuleOf<Rule>(*call_.control);
      square = lanes.Sum(sum_own([&](float w, float g) { return early.Square(w, g); }));
    }
    auto rule = RuleOf<Rule>(*call_.control);
    if constexpr (Rule::kRowwise) {
      rule.Prepare(square / static_cast<float>(width()), scalars.at);
      lanes.Sync();
      if (lanes.lane() == 0) {
#pragma unroll
        for (int i = 0; i < Rule::kScalars; ++i) stored_scalars()[i] = scalars.at[i];
      }
    }
    if constexpr (Rule::kMayCap) {
      if (rule.Caps()) {
        rule.Cap(lanes.Sum(sum_own([&](float w, float g) { return rule.NextSquare(w, g); })));
      }
    }
    return rule;
  }

  // Adds term(w, g) for each column of a piece.
  template <class Term>
  static __device__ void AddTerms(float& sum, const Piece& piece, const Columns<float, N>& g,
                                  Term term) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum += term(Widen(piece.w.at[i]), g.at[i]);
  }

  // Applies the rule to a piece, and stores it. The id's hash seeds the noise of stochastic
  // rounding, which float32 does not need.
  __device__ void Write(const Rule& rule, uint32_t column, Piece piece, const Columns<float, N>& g,
                        uint64_t hash) const {
    const RoundingNoise noise(hash, rule.step);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto word = [&](int v) -> uint32_t& {
        return piece.state[v][i / kStateColumns].at[i % kStateColumns];
      };
      piece.w.at[i] = UpdateColumn(rule, piece.w.at[i], g.at[i], word, noise[column + i]);
    }
    Store(weights(column), piece.w);
    ForEachState(column, piece, [](uint32_t* at, const StateColumns& from) { Store(at, from); });
  }

 private:
  __device__ uint32_t width() const { return call_.table.width; }

  __device__ T* weights(uint32_t column) const {
    return RowAddress(static_cast<T*>(call_.table.weights) + column, row_, width());
  }

  __device__ uint32_t* state(uint32_t word) const {
    return RowAddress(call_.state + word, row_, Rule::kVectors * width() + Rule::kScalars);
  }

  __device__ uint32_t* stored_scalars() const { return state(Rule::kVectors * width()); }

  template <class PieceType, class Visit>
  __device__ void ForEachState(uint32_t column, PieceType& piece, Visit visit) const {
#pragma unroll
    for (int v = 0; v < Rule::kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < N / kStateColumns; ++i) {
        visit(state(column) + v * width() + i * kStateColumns, piece.state[v][i]);
      }
    }
  }

  const WriteCall& call_;
  int32_t row_;
};

}  // namespace jzch::cuda
