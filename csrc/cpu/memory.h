// Hints to the memory system. The kernels are bound by cache and TLB misses on random rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/portable.h"

namespace jzch::cpu {

inline void Prefetch(const void* line) {
  __builtin_prefetch(line);
  asm volatile("");  // Or GCC finds that a loop of prefetches has no effect, and deletes it.
}

// Past its first lines, the hardware follows a row by itself.
inline void Prefetch(const void* data, size_t bytes) {
  const char* first = static_cast<const char*>(data);
  bytes = Min<size_t>(bytes, 512);
  for (size_t offset = 0; offset < bytes; offset += 64) Prefetch(first + offset);
  if (bytes % 64 != 0) Prefetch(first + bytes - 1);
}

// Asks for huge pages. Those not yet touched get them at once, the others in the background.
void AdviseHugePages(void* data, size_t bytes);

// Working memory that a thread keeps between calls, so that a step allocates nothing.
template <class T>
class Reused {
 public:
  // Room for `size` items, with arbitrary contents.
  T* Take(size_t size) {
    const bool oversized = items_.size() > 4 * size && items_.size() * sizeof(T) > (16U << 20);
    if (items_.size() < size || oversized) items_ = std::vector<T>(size + size / 4);
    return items_.data();
  }

 private:
  std::vector<T> items_;
};

}  // namespace jzch::cpu
