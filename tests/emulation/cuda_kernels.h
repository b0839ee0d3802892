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
  void Run(const LookupCall<Table>& call) const override {
    int64_t bytes = 0;
    for (const Feature& feature : call.features) {
      const Table& table = call.stacks[feature.stack].table;
      bytes += cuda::LookupScratchBytes(feature.size, table.width, feature.bags, feature.jagged());
      if (table.on_host) {
        bytes += cuda::StagingScratchBytes(feature.size, feature.size, RowBytes(table));
      }
    }
    cuda::Lookup(emulation::XlaStream(), call, Scratch(bytes));
  }

  void Run(const LocateCall& call) const override { cuda::Locate(emulation::XlaStream(), call); }

  void Run(const MergeCall& call) const override {
    const int64_t bytes = cuda::ScratchBytes(call.batch.size, call.width, call.router.segments);
    cuda::Merge(emulation::XlaStream(), call, Scratch(bytes));
  }

  void Run(const std::vector<WriteCall>& calls) const override {
    int64_t bytes = 0;
    for (const WriteCall& call : calls) {
      const int32_t width = AppliesRule(call) ? call.table.width : 0;
      bytes += cuda::ScratchBytes(call.batch.size, width, call.table.segments);
    }
    cuda::Write(emulation::XlaStream(), calls, Scratch(bytes));
  }

 private:
  Bytes Scratch(int64_t bytes) const {
    scratch_ = std::vector<char>(bytes, emulation::kPoison);
    return {scratch_.data(), scratch_.size()};
  }

  mutable std::vector<char> scratch_;
};

}  // namespace jzch
