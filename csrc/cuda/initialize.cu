// Loads every kernel before a program starts. CUDA would otherwise load each at its first launch,
// and loading waits for the device. After a collective that can deadlock, because the collective
// needs another device, whose host thread is held up by the same load.
#include <mutex>
#include <set>
#include <vector>

#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace jzch::cuda {
namespace {

std::vector<const void*>& Kernels() {
  static auto& kernels = *new std::vector<const void*>;
  return kernels;
}

}  // namespace

void Initialize() {
  static std::mutex mutex;
  static auto& ready = *new std::set<int>;
  int device = 0;
  Check(cudaGetDevice(&device), "finding the device");
  if (const std::scoped_lock lock(mutex); ready.count(device) != 0) return;
  // The lock is not held here, since a load must not hold up another device. Loading twice does no
  // harm.
  for (const void* kernel : Kernels()) {
    cudaFuncAttributes attributes;
    Check(cudaFuncGetAttributes(&attributes, kernel), "loading the kernels");
  }
  const std::scoped_lock lock(mutex);
  ready.insert(device);
}

}  // namespace jzch::cuda

// CUB's kernels cannot be named from outside. But nvcc registers each kernel with the runtime as
// the library loads, and the linker sends those calls here first.
#ifndef JZCH_EMULATION
extern "C" {
void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*, uint3*,
                                   dim3*, dim3*, int*);

void __wrap___cudaRegisterFunction(void** binary, const char* kernel, char* function,
                                   const char* name, int limit, uint3* thread, uint3* block,
                                   dim3* threads, dim3* blocks, int* warp) {
  jzch::cuda::Kernels().push_back(kernel);
  __real___cudaRegisterFunction(binary, kernel, function, name, limit, thread, block, threads,
                                blocks, warp);
}
}
#endif
