// Loads and stores of the columns of a row that one lane holds. They move four columns at a time
// where the width allows.
#pragma once

#include <type_traits>

#include "common/calls.h"
#include "common/vectors.h"
#include "cuda/launch.cuh"

namespace jzch::cuda {

template <class T, int N>
struct alignas(Min<size_t>(sizeof(T) * N, 16)) Columns {
  T at[N];
};

// Returns row `number` of an array whose rows have this many elements. Computing the offset in
// bytes takes a single instruction.
template <class T>
__device__ T* RowAddress(T* first, uint32_t number, uint32_t elements) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  const auto bytes = static_cast<uint32_t>(elements * sizeof(T));
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) + uint64_t{number} * bytes);
}

template <int N, class T>
__device__ Columns<T, N> Load(const T* from) {
  return *reinterpret_cast<const Columns<T, N>*>(from);
}

template <int N, class T>
__device__ void Store(T* to, const Columns<T, N>& columns) {
  *reinterpret_cast<Columns<T, N>*>(to) = columns;
}

template <int N, class T>
__device__ void AddScaled(Columns<float, N>& sum, const Columns<T, N>& columns, float scale) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum.at[i] += scale * Widen(columns.at[i]);
}

// N columns of one of the Values, still as raw words. The constructor starts the load, and nothing
// waits for it until `value` is called.
template <int N>
class LoadedColumns {
 public:
  LoadedColumns() = default;

  __device__ LoadedColumns(const Values& values, int32_t number, int32_t column) {
    const bool aligned = (values.unit & (N - 1)) == 0;
    if (!values.bf16) {
      const uint32_t* from = values.at<const uint32_t>(number) + column;
      if (aligned) {
        words_ = Load<N>(from);
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) words_.at[i] = from[i];
      }
      return;
    }
    const uint16_t* from = values.at<const uint16_t>(number) + column;
    if constexpr (N > 1) {
      if (aligned) {
        const auto pairs = Load<N / 2>(reinterpret_cast<const uint32_t*>(from));
#pragma unroll
        for (int i = 0; i < N / 2; ++i) words_.at[i] = pairs.at[i];
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) words_.at[i / 2] |= uint32_t{from[i]} << 16 * (i % 2);
  }

  __device__ Columns<float, N> value(bool bf16) const {
    Columns<float, N> columns;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t pair = words_.at[i / 2];
      const uint32_t half = i % 2 == 0 ? pair << 16 : pair & 0xffff0000U;
      columns.at[i] = BitCast<float>(bf16 ? half : words_.at[i]);
    }
    return columns;
  }

 private:
  Columns<uint32_t, N> words_{};
};

// Rounds N columns to the output's type, and stores them in its vector `number`.
template <int N>
__device__ void StoreColumns(const Vectors<void>& out, int32_t number, int32_t column,
                             const Columns<float, N>& columns) {
  const auto store_as = [&](auto element) {
    using T = decltype(element);
    Columns<T, N> rounded;
#pragma unroll
    for (int i = 0; i < N; ++i) rounded.at[i] = Round<T>(columns.at[i]);
    T* to = RowAddress(static_cast<T*>(out.data) + column, number, out.unit);
    if ((out.unit & (N - 1)) == 0) return Store(to, rounded);
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = rounded.at[i];
  };
  out.bf16 ? store_as(Bf16{}) : store_as(0.0F);
}

// The columns that a lane takes at once. Sums and gradients are float32, so eight columns of
// bfloat16 would take too many registers.
inline int ColumnsFor(int32_t width) { return width % 4 == 0 ? 4 : 1; }

// The fewest lanes that cover a row, up to a warp.
inline int LanesFor(int32_t width) {
  int lanes = 1;
  while (lanes < kWarp && lanes * ColumnsFor(width) < width) lanes *= 2;
  return lanes;
}

// Calls use(N) for each number of columns that ColumnsFor gives.
template <class Use>
void ForEachColumns(Use use) {
  use(std::integral_constant<int, 4>{});
  use(std::integral_constant<int, 1>{});
}

// Calls use(T{}, N) for each kind of table that has its own kernels, where T is its weights' type.
template <class Use>
void ForEachKind(Use use) {
  ForEachColumns([&](auto columns) {
    use(0.0F, columns);
    use(Bf16{}, columns);
  });
}

template <class T, int N>
bool IsOfKind(const Table& table) {
  return table.bf16 == std::is_same_v<T, Bf16> && ColumnsFor(table.width) == N;
}

}  // namespace jzch::cuda
