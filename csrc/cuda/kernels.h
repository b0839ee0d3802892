// The CUDA kernels. Each function only enqueues work on the stream: none allocates, waits or reads
// device memory, so all can be captured in a graph. They throw if a launch fails.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "common/calls.h"

namespace jzch::cuda {

void Lookup(cudaStream_t stream, const LookupCall& call);
void Locate(cudaStream_t stream, const LocateCall& call);
void Merge(cudaStream_t stream, const MergeCall& call, Bytes scratch);

// On a fault this writes nothing but Head::fault; on kNotFetched, it writes the other ids too.
void Write(cudaStream_t stream, const WriteCall& call, Bytes scratch);

void Zero(cudaStream_t stream, Bytes buffer);

// The scratch memory that Merge and Write need. It does not touch the device.
int64_t ScratchBytes(int64_t ids, int64_t width, int64_t segments);

}  // namespace jzch::cuda
