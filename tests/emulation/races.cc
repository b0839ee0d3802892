// Drives the CUDA kernels for ThreadSanitizer, under which each block has a host thread.
#include <cstdio>

#include "../native/scenarios.h"
#include "cuda_kernels.h"

int main() {
  jzch::RunScenarios(jzch::CudaKernels());
  jzch::RunOnGarbage(jzch::CudaKernels());
  std::puts("the emulated CUDA kernels passed the stress test");
}
