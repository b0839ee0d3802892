// The CUDA kernels on the emulated device, for programs without XLA.
#pragma once

#include <vector>

#include "../native/kernels.h"
#include "cuda/kernels.h"

namespace jzch {

class CudaKernels : public Kernels {
 public:
  CudaKernels() { cuda::Initialize(); }
  bool AddsColumnsAsCpu() const override { return false; }

 protected:
  void Run(const LookupCall& call) const override {
    const Batch& batch = call.batch;
    const int64_t bytes =
        cuda::LookupScratchBytes(batch.size, call.table.width, batch.bags, batch.owners != nullptr);
    cuda::Lookup(emulation::XlaStream(), call, Scratch(bytes));
  }

  void Run(const LocateCall& call) const override { cuda::Locate(emulation::XlaStream(), call); }

  void Run(const MergeCall& call) const override {
    const int64_t bytes = cuda::ScratchBytes(call.batch.size, call.width, call.router.segments);
    cuda::Merge(emulation::XlaStream(), call, Scratch(bytes));
  }

  void Run(const WriteCall& call) const override {
    const int64_t bytes =
        cuda::ScratchBytes(call.batch.size, call.value_width, call.table.segments);
    cuda::Write(emulation::XlaStream(), call, Scratch(bytes));
  }

  // Of the call under way.
  const std::vector<char>& scratch() const { return scratch_; }

 private:
  Bytes Scratch(int64_t bytes) const {
    scratch_.assign(bytes, emulation::kPoison);
    return {scratch_.data(), scratch_.size()};
  }

  mutable std::vector<char> scratch_;
};

}  // namespace jzch
