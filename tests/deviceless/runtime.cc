// Stands in for the CUDA runtime, with two H100s. It runs nothing, and prints a line for each
// kernel that is loaded or launched and for each memset: the event, the device and the kernel.
// Any other way to enqueue work is left undefined, so that it cannot go uncounted.
#include <cuda_runtime.h>

#include <cstdio>
#include <unordered_map>

namespace {

constexpr int kDevices = 2;
thread_local int current_device = 0;

// The configuration of the launch that `<<<...>>>` is making.
cudaLaunchConfig_t& Pushed() {
  static cudaLaunchConfig_t config;
  return config;
}

// Kernels register before main, in any order of files.
std::unordered_map<const void*, const char*>& Names() {
  static std::unordered_map<const void*, const char*> names;
  return names;
}

cudaError_t Record(const char* event, const void* kernel) {
  const auto name = Names().find(kernel);
  if (name == Names().end()) return cudaErrorInvalidDeviceFunction;
  printf("%s %d %s\n", event, current_device, name->second);
  return cudaSuccess;
}

cudaError_t RecordLaunch(const void* kernel, dim3 grid, dim3 block) {
  const unsigned threads = block.x * block.y * block.z;
  if (grid.x == 0 || threads == 0 || threads > 1024) return cudaErrorInvalidConfiguration;
  return Record("launch", kernel);
}

template <class T>
cudaError_t Answer(T* out, T value) {
  *out = value;
  return cudaSuccess;
}

}  // namespace

// The code that nvcc generates calls these functions.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}
void __cudaUnregisterFatBinary(void** /*handle*/) {}
void __cudaRegisterVar(void** /*handle*/, char* /*host*/, char* /*device*/, const char* /*name*/,
                       int /*external*/, size_t /*size*/, int /*constant*/, int /*global*/) {}

void __cudaRegisterFunction(void** /*handle*/, const char* kernel, char* /*device*/,
                            const char* name, int /*limit*/, uint3* /*thread*/, uint3* /*block*/,
                            dim3* /*block_size*/, dim3* /*grid_size*/, int* /*warp_size*/) {
  Names()[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  Pushed() = {grid, block, shared, stream, nullptr, 0};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
  *grid = Pushed().gridDim;
  *block = Pushed().blockDim;
  *shared = Pushed().dynamicSmemBytes;
  return Answer(static_cast<cudaStream_t*>(stream), Pushed().stream);
}

cudaError_t __cudaGetKernel(const void** out, const void* kernel) { return Answer(out, kernel); }

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** /*arguments*/,
                               size_t /*shared*/, cudaStream_t /*stream*/) {
  return RecordLaunch(kernel, grid, block);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

// Code from nvcc 12 launches kernels through this function.
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** /*arguments*/,
                             size_t /*shared*/, cudaStream_t /*stream*/) {
  return RecordLaunch(kernel, grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** /*arguments*/) {
  return RecordLaunch(kernel, config->gridDim, config->blockDim);
}

cudaError_t cudaMemsetAsync(void* /*data*/, int /*byte*/, size_t /*size*/,
                            cudaStream_t /*stream*/) {
  printf("memset %d -\n", current_device);
  return cudaSuccess;
}

// CUB chooses its algorithms by the version that it reads here.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return Record("load", kernel);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t /*shared*/,
                                                                   unsigned /*flags*/) {
  *blocks = 2048 / threads;
  return Record("load", kernel);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return Answer(value, 9);
    case cudaDevAttrComputeCapabilityMinor:
      return Answer(value, 0);
    case cudaDevAttrMultiProcessorCount:
      return Answer(value, 132);
    case cudaDevAttrMaxGridDimX:
      return Answer(value, 2147483647);
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return Answer(value, 48 * 1024);
    default:
      return cudaErrorNotSupported;
  }
}

cudaError_t cudaDriverGetVersion(int* version) { return Answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return Answer(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return Answer(device, current_device); }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
  return Answer(&current_device, device);
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t /*error*/) { return "cudaErrorUnknown"; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "refused by the stand-in runtime"; }
