// The CUDA kernels as a backend of xla/handlers.h.
#pragma once

#include "cuda/kernels.h"
#include "xla/handlers.h"

namespace jzch::cuda {

struct Backend {
  using Context = cudaStream_t;
  using ContextTag = ffi::PlatformStream<cudaStream_t>;
  static constexpr bool kCapturable = true;

  static constexpr auto Initialize = cuda::Initialize;
  static constexpr auto Locate = cuda::Locate;
  static constexpr auto Merge = cuda::Merge;
  static constexpr auto Write = cuda::Write;
  static constexpr auto Move = cuda::Move;
  static constexpr auto Zero = cuda::Zero;
  static constexpr auto ScratchBytes = cuda::ScratchBytes;
  static constexpr auto LookupScratchBytes = cuda::LookupScratchBytes;
  static constexpr auto StagingScratchBytes = cuda::StagingScratchBytes;

  template <class Call>
  static void Lookup(Context stream, const Call& call, Bytes scratch) {
    cuda::Lookup(stream, call, scratch);
  }
};

}  // namespace jzch::cuda
