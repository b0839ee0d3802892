// Copies rows out of a large array, or into it. XLA's scatter would copy an array in host memory.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace jzch::cuda {
namespace {

// A thread copies one `Unit`, of two or four bytes, of the call's block of rows.
template <class Unit>
JZCH_KERNEL MoveKernel(MoveCall call) {
  const int64_t units = call.row_bytes / static_cast<int64_t>(sizeof(Unit));
  auto* block = reinterpret_cast<Unit*>(call.block);
  for (int64_t at = ThreadIndex(); at < call.size * units; at += ThreadCount()) {
    auto* row = reinterpret_cast<Unit*>(call.Stored(at / units));
    if (!call.puts) {
      block[at] = row != nullptr ? row[at % units] : Unit{0};
    } else if (row != nullptr) {
      row[at % units] = block[at];
    }
  }
}

}  // namespace

void Move(cudaStream_t stream, const MoveCall& call) {
  const bool full_words = call.row_bytes % 4 == 0;
  Launch("move", full_words ? MoveKernel<uint32_t> : MoveKernel<uint16_t>, stream,
         call.size * (call.row_bytes / (full_words ? 4 : 2)), call);
}

}  // namespace jzch::cuda
