// Finds, frees and gives out the rows of one segment. The calling thread owns the segment.
#pragma once

#include "cpu/groups.h"

namespace jzch::cpu {

// Runs the write's phases as far as rows go. If it returns true, each group has a row or a
// negative number, and the caller is to write the rows and touch their slots.
bool AssignRows(const WriteCall& call, int32_t segment, const Groups& groups);

}  // namespace jzch::cpu
