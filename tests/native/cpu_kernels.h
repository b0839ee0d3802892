// The CPU kernels, on threads of their own: ThreadSanitizer cannot see into XLA's thread pool.
#pragma once

#include <thread>
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "kernels.h"

namespace jzch {

class CpuKernels : public Kernels {
 public:
  explicit CpuKernels(int64_t threads) : threads_(threads) {}
  bool AddsColumnsAsCpu() const override { return true; }

  virtual void Search(const SearchCall<Table>& call) const {
    cpu::Search(Threads().workers(threads_), call);
  }

 protected:
  void Run(const LookupCall<Table>& call) const override {
    cpu::Lookup(Threads().workers(threads_), call);
  }
  void Run(const LocateCall& call) const override {
    cpu::Locate(Threads().workers(threads_), call);
  }
  void Run(const MergeCall& call) const override { cpu::Merge(Threads().workers(threads_), call); }
  void Run(const std::vector<WriteCall>& calls) const override {
    cpu::Write(Threads().workers(threads_), calls);
  }

 private:
  class Threads {
   public:
    ~Threads() {
      for (std::thread& thread : threads_) thread.join();
    }

    cpu::Workers workers(int64_t count) {
      return {count,
              [this](std::function<void()> task) { threads_.emplace_back(std::move(task)); }};
    }

   private:
    std::vector<std::thread> threads_;
  };

  int64_t threads_;
};

}  // namespace jzch
