// Asks CUDA whether a device can run this library, for jzch/ffi/_probe.py.
#include <cuda_runtime.h>

#include <thread>

#include "common/portable.h"

namespace {

// This kernel is built for the same architectures as all the others, and is never launched.
__global__ void ProbeKernel() {}

}  // namespace

// Returns the name of CUDA's error, or null if the kernels load. It touches no other device.
JZCH_EXPORT const char* jzch_probe(int device) {
  cudaError_t status = cudaSuccess;
  // The current device and the last error belong to a thread, so the caller's stay as they were.
  std::thread([&] {
    cudaFuncAttributes attributes;
    status = cudaSetDevice(device);
    if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, ProbeKernel);
  }).join();
  return status == cudaSuccess ? nullptr : cudaGetErrorName(status);
}

// CUDA writes version 12.8 as 12080.
JZCH_EXPORT int jzch_runtime_version() { return CUDART_VERSION; }

// The newest CUDA that the driver supports, or 0 with no driver.
JZCH_EXPORT int jzch_driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}
