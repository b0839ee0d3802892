// A backend's kernels, called on the fixtures.
#pragma once

#include <vector>

#include "fixtures.h"

namespace jzch {

struct Found {
  std::vector<float> sums;
  std::vector<int32_t> rows;
};

struct Merged {
  std::vector<uint32_t> low, high, hashes;
  std::vector<int32_t> members, segments, inverse;
  std::vector<float> sums;
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  // Whether a row-wise rule adds a row's columns in the CPU's order.
  virtual bool AddsColumnsAsCpu() const = 0;

  Found Lookup(OwnTable& storage, const Entries& entries) const {
    Found found{std::vector<float>(static_cast<size_t>(entries.bags.count) * storage.width),
                std::vector<int32_t>(entries.size())};
    uint32_t token[2];
    Run(LookupCall{storage.table(), entries.batch(), false, false, found.sums.data(),
                   found.rows.data(), token});
    return found;
  }

  std::vector<int32_t> Locate(OwnTable& storage, const Entries& entries) const {
    std::vector<int32_t> rows(entries.size());
    uint32_t token[2];
    Run(LocateCall{storage.table(), entries.batch(), storage.heads[0].tier != 0, rows.data(),
                   token});
    return rows;
  }

  Merged Merge(const OwnTable& storage, const Entries& entries) const {
    const size_t size = entries.size();
    Merged to;
    for (auto* words : {&to.low, &to.high}) words->resize(size);
    for (auto* numbers : {&to.members, &to.segments, &to.inverse}) numbers->resize(size);
    to.hashes.resize(2 * size);
    to.sums.resize(size * storage.width);
    const Router router{&storage.member, 1, kSegments, 0};
    Run(MergeCall{router, entries.batch(), entries.values.data(), storage.width, to.low.data(),
                  to.high.data(), to.members.data(), to.segments.data(), to.hashes.data(),
                  to.sums.data(), to.inverse.data()});
    return to;
  }

  // Takes the storage's next step.
  void Write(OwnTable& storage, int32_t action, const Entries& entries,
             const int32_t* hints = nullptr) const {
    ++storage.control.step;
    WriteCall call{};
    call.table = storage.table();
    call.batch = entries.batch();
    call.batch.hints = hints;
    call.action = action;
    call.policies = storage.policies;
    call.control = &storage.control;
    if (action != kRemove) {
      call.values = entries.values.data();
      call.value_width = static_cast<int32_t>(entries.values.size()) / entries.bags.count;
    }
    if (IsUpdate(action) || action == kPut) {
      call.state = storage.state.data();
      call.state_width = storage.state_width;
    }
    if (IsUpdate(action)) call.links = storage.links.data();
    Run(call);
  }

 protected:
  virtual void Run(const LookupCall& call) const = 0;
  virtual void Run(const LocateCall& call) const = 0;
  virtual void Run(const MergeCall& call) const = 0;
  virtual void Run(const WriteCall& call) const = 0;
};

}  // namespace jzch
