// The CPU kernels, with a digest of every result. It is the same for each processor and compiler.
#pragma once

#include <cmath>

#include "cpu_kernels.h"

namespace jzch {

class Digest {
 public:
  uint64_t value() const { return value_; }

  // Adds raw words. T must be a number, or a struct that has no padding.
  template <class T>
  void Add(const T* items, int64_t count) {
    static_assert(sizeof(T) % sizeof(uint32_t) == 0);
    const auto* bytes = reinterpret_cast<const char*>(items);
    for (size_t at = 0; at < count * sizeof(T); at += sizeof(uint32_t)) {
      uint32_t word;
      memcpy(&word, bytes + at, sizeof(word));
      AddWord(word);
    }
  }

  // Adds floats, with one value for every NaN, since processors differ in a NaN's sign and payload.
  template <class T>
  void AddFloats(const T* items, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const float item = Widen(items[i]);
      AddWord(std::isnan(item) ? ~0U : BitCast<uint32_t>(item));
    }
  }

  void AddWord(uint32_t word) {
    value_ = (value_ ^ word) * 0x9e3779b97f4a7c15U;
    value_ ^= value_ >> 29;
  }

 private:
  uint64_t value_ = 1;
};

class DigestedKernels : public CpuKernels {
 public:
  using CpuKernels::CpuKernels;

  uint64_t digest() const { return digest_.value(); }

  void Search(const SearchCall<Table>& call) const override {
    CpuKernels::Search(call);
    const int64_t size = int64_t{call.excluded.bags} * call.k;
    digest_.AddFloats(call.scores, size);
    for (const uint32_t* words : {call.low, call.high}) digest_.Add(words, size);
    for (int64_t i = 0; i < size; ++i) digest_.AddWord(call.present[i] ? 1 : 0);
  }

 private:
  void Run(const LookupCall<Table>& call) const override {
    CpuKernels::Run(call);
    for (const Feature& feature : call.features) {
      const auto& [table, records] = call.stacks[feature.stack];
      for (int32_t bag = 0; bag < feature.bags; ++bag) {
        if (call.out.bf16) {
          digest_.AddFloats(call.out.at<Bf16>(feature.PlaceOf(bag)), table.width);
        } else {
          digest_.AddFloats(call.out.at<float>(feature.PlaceOf(bag)), table.width);
        }
      }
      digest_.Add(records.rows + feature.first_entry, feature.size);
    }
  }

  void Run(const LocateCall& call) const override {
    CpuKernels::Run(call);
    digest_.Add(call.rows, call.batch.size);
  }

  void Run(const MergeCall& call) const override {
    CpuKernels::Run(call);
    const int64_t size = call.batch.size;
    for (const uint32_t* words : {call.low, call.high}) digest_.Add(words, size);
    for (const int32_t* numbers : {call.table_ids, call.segments, call.inverse}) {
      digest_.Add(numbers, size);
    }
    digest_.Add(call.hashes, 2 * size);
    digest_.AddFloats(call.sums, size * call.width);
  }

  void Run(const std::vector<WriteCall>& calls) const override {
    CpuKernels::Run(calls);
    for (const WriteCall& call : calls) AddTable(call);
  }

  void AddTable(const WriteCall& call) const {
    const Table& table = call.table;
    const auto rows = static_cast<int64_t>(kAllRows);
    if (table.bf16) {
      digest_.AddFloats(static_cast<const Bf16*>(table.weights), rows * table.width);
    } else {
      digest_.AddFloats(static_cast<const float*>(table.weights), rows * table.width);
    }
    digest_.Add(call.state, rows * call.state_width);
    digest_.Add(table.slots, rows);
    digest_.Add(table.free, rows);
    digest_.Add(table.heads, kSegments);
    digest_.Add(table.index, int64_t{kSegments} * kBuckets);
    digest_.Add(table.sketch, int64_t{kSegments} * kLines);
  }

  mutable Digest digest_;
};

}  // namespace jzch
