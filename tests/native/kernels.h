// A backend's kernels, called on the fixtures.
#pragma once

#include <vector>

#include "common/bookkeeping.h"
#include "fixtures.h"

namespace jzch {

struct Found {
  std::vector<float> sums;
  std::vector<int32_t> rows;
};

struct Merged {
  std::vector<uint32_t> low, high, hashes;
  std::vector<int32_t> table_ids, segments, inverse;
  std::vector<float> sums;
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  // Whether a row-wise rule adds a row's columns in the CPU's order.
  virtual bool AddsColumnsAsCpu() const = 0;

  Found Lookup(OwnedTable& storage, const Entries& entries) const {
    Found found{std::vector<float>(static_cast<size_t>(entries.bags.count) * storage.width),
                std::vector<int32_t>(entries.size())};
    uint32_t token[2];
    const Batch batch = entries.batch();
    Feature feature{};
    feature.form = Form::kFlat;
    feature.size = batch.size;
    feature.bags = batch.bags;
    feature.step = 1;
    feature.bag_ids = batch.bag_ids != nullptr ? 0 : kNone;
    feature.tallies = feature.presence = feature.links = kNone;
    LookupCall<Table> call{};
    call.stacks = {{storage.table(), {}}};
    call.stacks[0].records.rows = found.rows.data();
    call.features = {feature};
    call.inputs = {batch.low,    batch.high, batch.table_ids, nullptr, batch.bag_ids,
                   batch.scales, nullptr,    nullptr,         0};
    call.out = {found.sums.data(), storage.width, false};
    call.token = token;
    Run(call);
    return found;
  }

  std::vector<int32_t> Locate(OwnedTable& storage, const Entries& entries) const {
    std::vector<int32_t> rows(entries.size());
    uint32_t token[2];
    Run(LocateCall{storage.table(), entries.batch(), storage.heads[0].tier != 0, rows.data(),
                   token});
    return rows;
  }

  Merged Merge(const OwnedTable& storage, const Entries& entries) const {
    const size_t size = entries.size();
    Merged to;
    for (auto* words : {&to.low, &to.high}) words->resize(size);
    for (auto* numbers : {&to.table_ids, &to.segments, &to.inverse}) numbers->resize(size);
    to.hashes.resize(2 * size);
    to.sums.resize(size * storage.width);
    const Router router{storage.layouts.data(), 1, kSegments, 0};
    const Values values{entries.values.data(), storage.width, false};
    Run(MergeCall{router, entries.batch(), values, storage.width, to.low.data(), to.high.data(),
                  to.table_ids.data(), to.segments.data(), to.hashes.data(), to.sums.data(),
                  to.inverse.data(), static_cast<int32_t>(size)});
    return to;
  }

  void Write(OwnedTable& storage, Operation operation, const Entries& entries,
             const int32_t* hints = nullptr, bool trusts_hints = false) const {
    WriteCall call = storage.NextWrite(operation);
    call.batch = entries.batch();
    call.batch.hints = hints;
    call.trusts_hints = trusts_hints;
    if (ValueWidth(call) > 0) call.values = {entries.values.data(), ValueWidth(call), false};
    Write({call});
  }

  void Lookup(const LookupCall<Table>& call) const { Run(call); }
  void Write(const std::vector<WriteCall>& calls) const { Run(calls); }

 protected:
  virtual void Run(const LookupCall<Table>& call) const = 0;
  virtual void Run(const LocateCall& call) const = 0;
  virtual void Run(const MergeCall& call) const = 0;
  virtual void Run(const std::vector<WriteCall>& calls) const = 0;
};

}  // namespace jzch
