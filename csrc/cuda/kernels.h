// The CUDA kernels. A function that takes a stream only enqueues work on it: none allocates, waits
// or reads device memory, so all can be captured in a graph. They throw if a launch fails.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <vector>

#include "common/features.h"
#include "common/frozen.h"

namespace jzch::cuda {

// Loads the kernels on the current device. The first call for a device may wait for it.
void Initialize();

void Lookup(cudaStream_t stream, const LookupCall<Table>& call, Bytes scratch);
void Lookup(cudaStream_t stream, const LookupCall<FrozenTable>& call, Bytes scratch);
void Locate(cudaStream_t stream, const LocateCall& call);
void Merge(cudaStream_t stream, const MergeCall& call, Bytes scratch);

// All the calls must have the same operation. A stack with a fault is left unchanged apart from
// Head::fault. The exception is kNotFetched, where the ids that were fetched are still written.
void Write(cudaStream_t stream, const std::vector<WriteCall>& calls, Bytes scratch);

void Move(cudaStream_t stream, const MoveCall& call);
void Zero(cudaStream_t stream, Bytes buffer);

// These return the bytes of scratch memory for, in order: a merge or one stack of a write; one
// feature of a lookup; and each stack of a lookup that is in host memory. They do not touch the
// device.
int64_t ScratchBytes(int64_t ids, int64_t width, int64_t segments);
int64_t LookupScratchBytes(int64_t ids, int64_t width, int64_t bags, bool jagged);
int64_t StagingScratchBytes(int64_t ids, int64_t rows, int64_t row_bytes);

}  // namespace jzch::cuda
