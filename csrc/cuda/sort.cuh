// The calls to CUB. They are compiled in a file of their own, because CUB's tuned kernels spill
// registers on purpose, and a JZCH_WERROR build rejects spills in all the other files.
#pragma once

#include "common/calls.h"
#include "cuda/launch.cuh"

namespace jzch::cuda {

// An array, and a spare one of the same size for a sort to use. A sort may swap the two.
template <class T>
struct Buffers {
  T* data;
  T* spare;
};

// An upper bound on the memory that CUB needs. Asking CUB itself needs a device, and this number is
// wanted when a program is lowered. CUB's histograms and look-back state take far less, and each
// call checks that they fit.
inline int64_t CubBytes(int64_t size) { return (int64_t{1} << 20) + 4 * size; }

// The bits to sort on, if no key is larger than this.
inline int KeyBits(uint32_t largest) { return 32 - __builtin_clz(largest | 1); }

// A stable sort on the keys' lowest bits.
void SortPairs(cudaStream_t stream, Bytes memory, Buffers<uint32_t>& keys, Buffers<int32_t>& values,
               int32_t size, int bits);

// An inclusive prefix sum, in place.
void PrefixSum(cudaStream_t stream, Bytes memory, uint32_t* values, int32_t size);

}  // namespace jzch::cuda
