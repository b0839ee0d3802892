// Divides a call's scratch memory.
#pragma once

#include "common/calls.h"
#include "cuda/launch.cuh"

namespace jzch::cuda {

// Hands out aligned pieces. With a null base it only measures.
class Arena {
 public:
  explicit Arena(void* base) : base_(static_cast<char*>(base)) {}

  template <class T>
  T* Take(int64_t count) {
    if (count == 0) return nullptr;
    size_t start = used_ + -(reinterpret_cast<uintptr_t>(base_) + used_) % kAlign;
#ifdef JZCH_EMULATION
    start = emulation::AfterRedZone(base_, used_, start);
#endif
    used_ = start + count * sizeof(T);
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + start);
  }

  // All the pieces that have been taken, as one range.
  Bytes taken() const { return {base_, used_}; }

  // The size of a buffer that has room for those pieces, however it is aligned.
  int64_t needed() const { return static_cast<int64_t>(used_ + kAlign); }

 private:
  static constexpr size_t kAlign = 256;

  char* base_;
  size_t used_ = 0;
};

// Throws if the arena has overrun `scratch`. Call it before any of the arena's pieces is used.
inline void RequireScratch(Bytes scratch, const Arena& arena) {
  if (scratch.size < arena.taken().size) throw std::invalid_argument("scratch is too small");
}

}  // namespace jzch::cuda
