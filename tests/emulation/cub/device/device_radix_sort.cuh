// Stands in for CUB's radix sort.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>
#include <vector>

#include "cub/storage.cuh"

namespace cub {

template <class T>
struct DoubleBuffer {
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }

  T* d_buffers[2];
  int selector = 0;
};

struct DeviceRadixSort {
  // Either buffer may end up with the result, and the other with anything.
  template <class Key, class Value>
  static cudaError_t SortPairs(void* storage, size_t& bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, int items, int begin_bit, int end_bit,
                               cudaStream_t stream = nullptr) {
    static_assert(std::is_unsigned_v<Key>);
    constexpr int kBits = 8 * sizeof(Key);
    if (begin_bit < 0 || begin_bit >= end_bit || end_bit > kBits) {
      emulation::Fail("a sort by bits %d to %d of %d", begin_bit, end_bit, kBits);
    }
    if (emulation::OnlyMeasures(storage, bytes, items, stream)) return cudaSuccess;
    std::vector<std::pair<Key, Value>> pairs(items);
    for (int i = 0; i < items; ++i) pairs[i] = {keys.Current()[i], values.Current()[i]};
    const Key bits = ~Key{0} >> (kBits - end_bit + begin_bit) << begin_bit;
    std::stable_sort(pairs.begin(), pairs.end(), [bits](const auto& a, const auto& b) {
      return (a.first & bits) < (b.first & bits);
    });
    keys.selector ^= emulation::NextSeed() & 1;
    values.selector ^= emulation::NextSeed() & 1;
    for (int i = 0; i < items; ++i) {
      keys.Current()[i] = pairs[i].first;
      values.Current()[i] = pairs[i].second;
    }
    memset(keys.Alternate(), emulation::kPoison, items * sizeof(Key));
    memset(values.Alternate(), emulation::kPoison, items * sizeof(Value));
    return cudaSuccess;
  }
};

}  // namespace cub
