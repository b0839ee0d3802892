// The first part of a lookup in a table whose weights are in host memory.
#pragma once

#include "common/features.h"
#include "cuda/arena.cuh"
#include "cuda/sort.cuh"

namespace jzch::cuda {

// The scratch memory of one such stack.
struct Staging {
  Staging(Arena& arena, int64_t entries, int64_t rows, int64_t row_bytes);

  int32_t size;  // The entries of all the stack's features.
  Buffers<uint32_t> keys;
  Buffers<int32_t> entries;
  int32_t* sources;  // For each entry, its row among `vectors`, or its negative source.
  char* vectors;
  Bytes cub;
};

// Finds each entry's row, and copies every distinct row to the device once, in order of address.
// Returns the stack to pool from: its weights are those copies, and its `records.rows` are filled.
Stack<Table> StageRows(cudaStream_t stream, const LookupCall<Table>& call, int32_t stack,
                       Staging staging);

}  // namespace jzch::cuda
