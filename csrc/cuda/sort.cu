#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/sort.cuh"

namespace jzch::cuda {
namespace {

// Calls a CUB algorithm twice, as CUB requires: first to learn its need of memory, and then to run.
template <class Algorithm>
void RunCub(const char* name, Bytes memory, Algorithm algorithm) {
  size_t needed = 0;
  Check(algorithm(nullptr, needed), name);
  if (needed > memory.size) throw std::runtime_error(std::string(name) + " needs more scratch");
  Check(algorithm(memory.data, needed), name);
}

}  // namespace

void SortPairs(cudaStream_t stream, Bytes memory, Buffers<uint32_t>& keys, Buffers<int32_t>& values,
               int32_t size, int bits) {
  cub::DoubleBuffer<uint32_t> by(keys.data, keys.spare);
  cub::DoubleBuffer<int32_t> with(values.data, values.spare);
  RunCub("sort", memory, [&](void* data, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(data, bytes, by, with, size, 0, bits, stream);
  });
  keys = {by.Current(), by.Alternate()};
  values = {with.Current(), with.Alternate()};
}

void PrefixSum(cudaStream_t stream, Bytes memory, uint32_t* values, int32_t size) {
  RunCub("scan", memory, [&](void* data, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(data, bytes, values, values, size, stream);
  });
}

}  // namespace jzch::cuda
