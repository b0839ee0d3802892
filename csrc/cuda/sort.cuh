// The calls to CUB. They are compiled apart, because its tuned kernels spill on purpose, and ours
// must not.
#pragma once

#include "common/calls.h"
#include "cuda/launch.cuh"

namespace jzch::cuda {

// An array, and as much room again for a sort to use. A sort may swap the two.
template <class T>
struct Buffers {
  T* data;
  T* spare;
};

// The memory to lend CUB. Asking it needs a device, and this is wanted when a program is lowered.
// Its histograms and look-back state take far less, and each call checks.
inline int64_t CubBytes(int64_t size) { return (int64_t{1} << 20) + 4 * size; }

// The bits to sort on, if no key is larger than this.
inline int KeyBits(uint32_t largest) { return 32 - __builtin_clz(largest | 1); }

// A stable sort on the keys' lowest bits.
void SortPairs(cudaStream_t stream, Bytes memory, Buffers<uint32_t>& keys, Buffers<int32_t>& values,
               int32_t size, int bits);

// An inclusive sum, in place.
void PrefixSum(cudaStream_t stream, Bytes memory, uint32_t* values, int32_t size);

}  // namespace jzch::cuda
