// How a lookup finds and reads vectors: one overload for a live table, and one for a frozen one.
#pragma once

#include "common/frozen.h"
#include "cuda/columns.cuh"

namespace jzch::cuda {

// Finds an id in one table of the stack, and returns its source. See SourceOf.
__device__ inline int32_t FindSource(const Table& table, bool unseen_zeros, int32_t table_index,
                                     uint64_t id) {
  const TableLayout& layout = table.layouts[table_index];
  const uint64_t hash = Hash(layout, id);
  const int32_t segment = RouterOf(table).SegmentAt(PositionOf(layout, hash));
  if (segment == kNone) return kNone;
  if (FaultOf(table) != kNoFault) return kUnknown;
  return SourceOf(table, unseen_zeros, Find(table, segment, hash, id));
}

__device__ inline int32_t FindSource(const FrozenTable& table, bool unseen_zeros,
                                     int32_t table_index, uint64_t id) {
  const FrozenLayout& layout = table.layout(table_index);
  const uint64_t hash = Hash(layout.source(), id);
  const BucketPlace place = BucketPlaceOf(table, layout, hash);
  if (place.shard == kNone) return kNone;
  return SourceOf(table, unseen_zeros, Find(table, layout, place, hash, id));
}

// Does what FillRowless does, for N columns. Drawing one column at a time takes the fewest
// registers.
template <int N, class Stored>
__device__ void MakeRowless(const Stored& table, int32_t source, int32_t table_index, uint64_t id,
                            int32_t column, float* out) {
  const TableLayout layout = LayoutAt(table, table_index);
  const uint64_t hash = Hash(layout, id);
  if (source == kInitial && HasLearned(table, table_index)) {
    return CopyLearned(table, table_index, hash, column, N, out);
  }
  const InitialVector initial(layout, hash);
#pragma unroll 1
  for (int i = 0; i < N; ++i) {
    float element = 0;
    FillDrawn(initial, source, table.bf16, column + i, 1, &element);
    out[i] = element;
  }
}

// N columns of a live table's row, as they are stored. The constructor starts the loads, and
// `value` waits for them. A default-constructed one reads zeros.
template <class T, int N>
class LiveColumns {
 public:
  using Stored = Table;
  static constexpr int kColumns = N;

  static bool Reads(const Table& table) { return IsOfKind<T, N>(table); }

  LiveColumns() = default;
  __device__ LiveColumns(const Table& table, int32_t row, int32_t column)
      : weights_(
            Load<N>(RowAddress(static_cast<const T*>(table.weights) + column, row, table.width))) {}

  __device__ Columns<float, N> value(const Table& /*table*/, int32_t /*column*/) const {
    Columns<float, N> columns;
#pragma unroll
    for (int i = 0; i < N; ++i) columns.at[i] = Widen(weights_.at[i]);
    return columns;
  }

 private:
  Columns<T, N> weights_{};
};

// As LiveColumns, for a frozen table's record, which `value` decodes.
template <int N>
class FrozenColumns {
 public:
  using Stored = FrozenTable;
  static constexpr int kColumns = N;

  static bool Reads(const FrozenTable& table) { return ColumnsFor(table.width) == N; }

  FrozenColumns() = default;
  __device__ FrozenColumns(const FrozenTable& table, int32_t row, int32_t column) {
    const int32_t bits = BitsOf(table.storage);
    const uint32_t* codes = table.record(row) + LeadingWords(table.storage);
    if (table.storage >= kInt8) {
      scale_ = codes[-2];
      bias_ = codes[-1];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (32 * i < N * bits) words_[i] = codes[column * bits / 32 + i];
    }
  }

  __device__ Columns<float, N> value(const FrozenTable& table, int32_t column) const {
    const int32_t bits = BitsOf(table.storage);
    Columns<float, N> columns;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t word = bits == 32 ? words_[i] : bits == 16 ? words_[i / 2] : words_[0];
      const uint32_t code = word >> (column + i) * bits % 32 & ~0U >> (32 - bits);
      columns.at[i] = Decode(table.storage, code, BitCast<float>(scale_), BitCast<float>(bias_));
    }
    return columns;
  }

 private:
  uint32_t scale_ = 0, bias_ = 0, words_[N] = {};
};

}  // namespace jzch::cuda
