// Runs the faulty kernel that the argument names. mutate.py checks that each is caught.
#include <map>
#include <string>

#include "cuda/columns.cuh"

namespace {

alignas(16) float floats[256];

void Launch(void (*kernel)(), unsigned blocks) {
  const cudaLaunchConfig_t config{dim3(blocks), dim3(64), emulation::XlaStream()};
  cudaLaunchKernelEx(&config, kernel);
}

void DivergentBarriers() {
  if (threadIdx.x < 32) {  // NOLINT(bugprone-branch-clone): that is the fault.
    __syncthreads();
  } else {
    __syncthreads();
  }
}

void SkippedBarrier() {
  if (threadIdx.x != 7) __syncthreads();
}

void AbsentLane() {
  if (threadIdx.x != 7) __syncwarp();
}

void OmittedCaller() { __syncwarp(0xffff); }

void ForeignSource() {
  if (threadIdx.x < 16) __shfl_sync(0xffff, 1, 16);
}

void MixedOperations() { threadIdx.x == 7 ? __syncwarp() : void(__any_sync(~0U, 1)); }

void MisalignedLoad() { floats[0] = jzch::cuda::Load<4>(floats + threadIdx.x).at[0]; }
void MisalignedStore() { jzch::cuda::Store<4>(floats + threadIdx.x, {}); }

void RedZone() {
  emulation::AfterRedZone(reinterpret_cast<char*>(floats), 63 * sizeof(float), 256);
  floats[threadIdx.x] = 1;
}

void UnsetShared() {
  __shared__ unsigned index;
  if (threadIdx.x == 64) index = 0;
  floats[index] = 1;
}

// One block ends its work before the other reads it, but only a relaxed atomic says so.
void UnfencedMessage() {
  static unsigned sent;
  if (threadIdx.x != 0) return;
  if (blockIdx.x == 0) {
    floats[0] = 1;
    atomicExch(&sent, 1U);
  } else {
    while (atomicAdd(&sent, 0U) == 0) {
    }
    floats[4] = floats[0];
  }
}

}  // namespace

int main(int /*count*/, char** arguments) {
  const std::map<std::string, void (*)()> kernels = {
      {"divergent-barriers", DivergentBarriers},
      {"skipped-barrier", SkippedBarrier},
      {"absent-lane", AbsentLane},
      {"omitted-caller", OmittedCaller},
      {"foreign-source", ForeignSource},
      {"mixed-operations", MixedOperations},
      {"misaligned-load", MisalignedLoad},
      {"misaligned-store", MisalignedStore},
      {"red-zone", RedZone},
      {"unset-shared", UnsetShared},
      {"unfenced-message", UnfencedMessage},
      {"empty-grid", [] {}},
  };
  const std::string name = arguments[1];
  Launch(kernels.at(name), name == "empty-grid" ? 0 : name == "unfenced-message" ? 2 : 1);
}
