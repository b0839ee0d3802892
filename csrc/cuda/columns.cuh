// The columns of a row that one lane holds, moved four at a time where the width allows.
#pragma once

#include <type_traits>

#include "common/vectors.h"
#include "cuda/launch.cuh"

namespace jzch::cuda {

template <class T, int N>
struct alignas(Min<size_t>(sizeof(T) * N, 16)) Columns {
  T at[N];
};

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

inline bool IsAligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

// Calls use(N) with the number of columns that a lane takes at once. Sums and gradients are
// float32, so eight columns of bfloat16 would take too many registers.
template <class Use>
void WithColumnsOf(int32_t width, bool aligned, Use use) {
  if (aligned && width % 4 == 0) {
    use(std::integral_constant<int, 4>{});
  } else {
    use(std::integral_constant<int, 1>{});
  }
}

// Calls use(T{}, N), for the type of a table's weights.
template <class Use>
void WithColumns(const Table& table, bool aligned, Use use) {
  if (table.narrow) {
    WithColumnsOf(table.width, aligned, [&](auto columns) { use(Bf16{}, columns); });
  } else {
    WithColumnsOf(table.width, aligned, [&](auto columns) { use(0.0F, columns); });
  }
}

}  // namespace jzch::cuda
