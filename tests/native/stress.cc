// Drives the CPU kernels on several threads, for the sanitizers to watch.
#include <cstdio>

#include "cpu_kernels.h"
#include "scenarios.h"

int main() {
  jzch::RunScenarios(jzch::CpuKernels(4));
  std::puts("the CPU kernels passed the stress test");
}
