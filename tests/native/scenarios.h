// What the sanitizers watch each backend do.
#pragma once

#include "kernels.h"

namespace jzch {

// Runs every kernel and operation, and aborts if a result is not that of a map or of one CPU
// thread.
void RunScenarios(const Kernels& kernels);

// Bag ids out of order, wrong trusted hints and a corrupt index give no useful result, but must
// give a sanitizer nothing to report.
void RunOnGarbage(const Kernels& kernels);

}  // namespace jzch
