// Stands in for CUB's scan.
#pragma once

#include <numeric>

#include "cub/storage.cuh"

namespace cub {

struct DeviceScan {
  template <class T>
  static cudaError_t InclusiveSum(void* storage, size_t& bytes, const T* in, T* out, int items,
                                  cudaStream_t stream = nullptr) {
    if (emulation::OnlyMeasures(storage, bytes, items, stream)) return cudaSuccess;
    if (in != out && in < out + items && out < in + items) {
      emulation::Fail("a scan's input and output overlap in part");
    }
    std::partial_sum(in, in + items, out);
    return cudaSuccess;
  }
};

}  // namespace cub
