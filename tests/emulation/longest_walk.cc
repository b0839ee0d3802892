// Prints the most entries that one group of lanes takes in turn, in any launch of a lookup or an
// SGD write of two padded features.
//
// The kernels are compiled to report each load, and a group's walk is the larger of two counts:
//   - the distinct entries that it reads in the batch's own arrays;
//   - the times that one of its lanes repeats one load from scratch memory. A write sorts its
//     entries there, in a layout that is the kernels' own affair.
#include <cstdio>
#include <map>
#include <set>
#include <utility>

#include "../native/oracle.h"
#include "cuda_kernels.h"

namespace jzch {
namespace {

constexpr size_t kPadding = 20000;

class Meter : public CudaKernels {
 public:
  // A lane holds four columns, so a group is a warp at width 128.
  explicit Meter(int32_t width) : group_(width / 4) { current = this; }
  ~Meter() override { current = nullptr; }

  static inline Meter* current = nullptr;

  void Load(uintptr_t address, size_t bytes, const void* instruction) {
    const auto offset_in = [&](const void* data) {
      return address - reinterpret_cast<uintptr_t>(data);
    };
    if (offset_in(scratch().data()) < scratch().size()) {
      const unsigned thread = Thread();
      call_.repeats = Max(call_.repeats, ++repeats_[{thread, instruction}]);
    }
    for (const void* array : call_.arrays) {
      if (array == nullptr || offset_in(array) >= 4 * call_.size) continue;
      std::set<size_t>& entries = entries_[Thread() / group_];
      for (size_t byte = 0; byte < bytes; byte += 4) entries.insert((offset_in(array) + byte) / 4);
      call_.entries = Max(call_.entries, entries.size());
    }
  }

  size_t longest() const { return longest_; }

 private:
  // The calling thread. Blocks run one at a time, so the counts are of one block.
  unsigned Thread() {
    const emulation::Position& here = emulation::Here();
    if (const std::pair block(here.launch, here.block); std::exchange(block_, block) != block) {
      entries_.clear();
      repeats_.clear();
    }
    return here.thread;
  }

  template <class Call>
  void Measure(const Call& call, const Batch& batch) const {
    call_ = {{batch.low, batch.high, batch.members, batch.owners, batch.scales, batch.hints},
             static_cast<size_t>(batch.size)};
    CudaKernels::Run(call);
    Check(call_.entries > 0 && call_.repeats > 0, "the loads of a call were seen");
    longest_ = std::max({longest_, call_.entries, call_.repeats});
  }

  void Run(const LookupCall<Table>& call) const override {
    const Inputs& in = call.inputs;
    Measure(call, {in.low, in.high, in.members, in.owners, in.weights, call.features[0].size, 0, 0,
                   call.stacks[0].records.rows});
  }

  void Run(const std::vector<WriteCall>& calls) const override { Measure(calls, calls[0].batch); }

  struct Watch {
    const void* arrays[6];  // Each has a word for every entry.
    size_t size, entries = 0, repeats = 0;
  };

  unsigned group_;
  mutable Watch call_{};
  mutable size_t longest_ = 0;
  std::pair<unsigned, unsigned> block_;
  std::map<unsigned, std::set<size_t>> entries_;                // By group.
  std::map<std::pair<unsigned, const void*>, size_t> repeats_;  // By thread and instruction.
};

void Report(uintptr_t address, size_t bytes, const void* instruction) {
  if (emulation::InKernel()) Meter::current->Load(address, bytes, instruction);
}

}  // namespace
}  // namespace jzch

// What -fsanitize=kernel-address calls. It brings no runtime of its own.
// NOLINTBEGIN(bugprone-reserved-identifier)
#define JZCH_REPORT(bytes)                                     \
  void __asan_load##bytes##_noabort(uintptr_t address) {       \
    jzch::Report(address, bytes, __builtin_return_address(0)); \
  }

extern "C" {
JZCH_REPORT(1)
JZCH_REPORT(2)
JZCH_REPORT(4)
JZCH_REPORT(8)
JZCH_REPORT(16)
void __asan_loadN_noabort(uintptr_t address, size_t bytes) {
  jzch::Report(address, bytes, __builtin_return_address(0));
}
void __asan_handle_no_return() {}
}
// NOLINTEND(bugprone-reserved-identifier)

int main() {
  std::mt19937 random(1);
  size_t longest = 0;
  for (const int32_t width : {128, 16}) {
    jzch::Meter meter(width);
    jzch::SgdMatchesAMap(meter, random, jzch::PaddedBags(random, jzch::kPadding), width);
    longest = std::max(longest, meter.longest());
  }
  std::printf("%zu\n", longest);
}
