// Finds, frees and gives out the rows of one segment. The calling thread owns the segment.
#pragma once

#include "cpu/groups.h"

namespace jzch::cpu {

// Runs the write's phases up to kCount, without writing any vector or optimizer state. It returns
// true if they included kApply. Each group then has its row, or a negative number if it has none,
// and the caller must write those rows and touch their slots.
bool AssignRows(const WriteCall& call, int32_t segment, const Groups& groups);

}  // namespace jzch::cpu
