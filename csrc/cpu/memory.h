// Prefetching, huge pages and scratch memory. The kernels are bound by cache and TLB misses on
// random rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portable.h"

namespace jzch::cpu {

// Prefetches a line into the second-level cache, which can wait for more lines at once than the
// first.
inline void Prefetch(const void* line) {
  __builtin_prefetch(line, 0, 2);
  // Without this, GCC finds that a loop of prefetches has no effect, and deletes it.
  asm volatile("");
}

// Prefetches the start of a row. Past a few lines, the hardware prefetcher follows it by itself.
inline void Prefetch(const void* data, size_t bytes) {
  const char* first = static_cast<const char*>(data);
  bytes = Min<size_t>(bytes, 512);
  Prefetch(first);
  for (size_t offset = 64; offset < bytes; offset += 64) Prefetch(first + offset);
  if (bytes % 64 != 0) Prefetch(first + bytes - 1);
}

// Prefetches kCount elements. Their number is a constant, so the loop is unrolled.
template <int kCount, class T>
void Prefetch(const T* first) {
  for (int i = 0; i < kCount; i += 64 / sizeof(T)) Prefetch(first + i);
  if (kCount > 1) Prefetch(first + kCount - 1);
}

// Asks for huge pages, where the system takes such advice. Pages that are not yet touched get them
// at once, and the others in the background.
void AdviseHugePages(void* data, size_t bytes);

// Borrow returns working memory, and GiveBack must be given the same size. Mapping a large block
// anew would take longer than a step's sort, so the latest blocks are kept in one pool of bounded
// size.
void* Borrow(size_t bytes);
void GiveBack(void* block, size_t bytes);

// An uninitialised array of `size` items, in borrowed memory.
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
