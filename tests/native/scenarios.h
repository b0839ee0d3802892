// The workloads that each backend runs under the sanitizers.
#pragma once

#include "kernels.h"

namespace jzch {

// Runs every kernel and operation. It aborts if a result differs from that of a std::map, or from
// that of the CPU kernels on one thread.
void RunScenarios(const Kernels& kernels);

// Runs the kernels with bag ids out of order, wrong trusted hints and a corrupt index. The results
// mean nothing, but a sanitizer must find nothing to report.
void RunOnGarbage(const Kernels& kernels);

}  // namespace jzch
