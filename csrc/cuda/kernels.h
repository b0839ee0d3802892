// The CUDA kernels. A function that takes a stream only enqueues work on it: none allocates, waits
// or reads device memory, so all can be captured in a graph. They throw if a launch fails.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <vector>

#include "common/features.h"
#include "common/frozen.h"

namespace jzch::cuda {

// Makes the current device ready for the rest. It may wait for the device, the first time.
void Initialize();

void Lookup(cudaStream_t stream, const LookupCall<Table>& call, Bytes scratch);
void Lookup(cudaStream_t stream, const LookupCall<FrozenTable>& call, Bytes scratch);
void Locate(cudaStream_t stream, const LocateCall& call);
void Merge(cudaStream_t stream, const MergeCall& call, Bytes scratch);

// The calls have one operation. A stack with a fault gets nothing but Head::fault; on kNotFetched,
// its other ids are written too.
void Write(cudaStream_t stream, const std::vector<WriteCall>& calls, Bytes scratch);

void Move(cudaStream_t stream, const MoveCall& call);
void Zero(cudaStream_t stream, Bytes buffer);

// The scratch memory that a merge or one stack of a write needs, that one feature of a lookup
// needs, and that a lookup needs besides for a stack in host memory. They do not touch the device.
int64_t ScratchBytes(int64_t ids, int64_t width, int64_t segments);
int64_t LookupScratchBytes(int64_t ids, int64_t width, int64_t bags, bool jagged);
int64_t StagingScratchBytes(int64_t ids, int64_t rows, int64_t row_bytes);

}  // namespace jzch::cuda
