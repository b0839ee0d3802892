// Hints to the memory system. The kernels are bound by cache and TLB misses on random rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portable.h"

namespace jzch::cpu {

// Fetches into the second-level cache, which can wait for more lines at once than the first.
inline void Prefetch(const void* line) {
  __builtin_prefetch(line, 0, 2);
  asm volatile("");  // Or GCC finds that a loop of prefetches has no effect, and deletes it.
}

// Fetches a row. Past a few lines, the hardware follows it by itself.
inline void Prefetch(const void* data, size_t bytes) {
  const char* first = static_cast<const char*>(data);
  bytes = Min<size_t>(bytes, 512);
  Prefetch(first);
  for (size_t offset = 64; offset < bytes; offset += 64) Prefetch(first + offset);
  if (bytes % 64 != 0) Prefetch(first + bytes - 1);
}

// The same for so many elements, with no loop.
template <int kCount, class T>
void Prefetch(const T* first) {
  for (int i = 0; i < kCount; i += 64 / sizeof(T)) Prefetch(first + i);
  if (kCount > 1) Prefetch(first + kCount - 1);
}

// Asks for huge pages, where the system takes such advice. Those not yet touched get them at once,
// the others in the background.
void AdviseHugePages(void* data, size_t bytes);

// Working memory, which must go back with the size that was asked for. Mapping a large block anew
// would cost a step more than its sort does, so the latest are kept, in one pool of bounded size.
void* Borrow(size_t bytes);
void GiveBack(void* block, size_t bytes);

// Room for so many items, with arbitrary contents.
template <class T>
class Scratch {
 public:
  explicit Scratch(size_t size)
      : bytes_(size * sizeof(T)), data_(static_cast<T*>(Borrow(bytes_))) {}
  ~Scratch() { GiveBack(data_, bytes_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  size_t bytes_;
  T* data_;
};

}  // namespace jzch::cpu
