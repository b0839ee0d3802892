#include "cuda/summands.cuh"

namespace jzch::cuda {

void SumHotIds(cudaStream_t stream, const Summands& from) {
  WithColumnsOf(from.width, IsAligned(from.values),
                [&](auto columns) { SumChunks<decltype(columns)::value>(stream, from); });
}

}  // namespace jzch::cuda
