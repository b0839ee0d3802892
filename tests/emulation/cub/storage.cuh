// CUB's protocol for temporary storage.
#pragma once

#include <cuda_runtime.h>

namespace emulation {

// Returns true if the caller only asked for the size. Otherwise it overwrites the storage.
inline bool OnlyMeasures(void* storage, size_t& bytes, int64_t items, cudaStream_t stream) {
  CheckStream(stream);
  if (items < 0) Fail("CUB was given a negative count");
  const size_t needed = 1024 + items;
  if (storage == nullptr) {
    bytes = needed;
    return true;
  }
  if (bytes < needed) Fail("CUB needs %zu bytes, but was given %zu", needed, bytes);
  memset(storage, kPoison, bytes);
  return false;
}

}  // namespace emulation
