// The CPU kernels. They throw std::invalid_argument on a fault, and for all but kNotFetched they do
// so before writing anything.
#pragma once

#include <vector>

#include "common/features.h"
#include "common/frozen.h"
#include "cpu/workers.h"

namespace jzch::cpu {

void Lookup(const Workers& workers, const LookupCall<Table>& call);
void Lookup(const Workers& workers, const LookupCall<FrozenTable>& call);
void Locate(const Workers& workers, const LocateCall& call);
void Search(const Workers& workers, const SearchCall<Table>& call);
void Search(const Workers& workers, const SearchCall<FrozenTable>& call);
void Merge(const Workers& workers, const MergeCall& call);
void Write(const Workers& workers, const std::vector<WriteCall>& calls);
void Move(const Workers& workers, const MoveCall& call);

// Clears a new buffer, on huge pages where the system has them.
void Zero(const Workers& workers, Bytes buffer);

}  // namespace jzch::cpu
