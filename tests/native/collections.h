// Scenarios with many features and stacks in one call.
#pragma once

#include "kernels.h"

namespace jzch {

// Looks features up, gives their records to an update, and checks both against maps.
void RunCollections(const Kernels& kernels);

// Makes the same calls with scrambled inputs. The kernels must stay in bounds.
void RunCollectionsOnGarbage(const Kernels& kernels);

}  // namespace jzch
