#include "cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <new>

#include "cpu/kernels.h"

// GCC and Clang announce ASan in different ways.
#ifdef __SANITIZE_ADDRESS__
#define JZCH_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define JZCH_ASAN
#endif
#endif

namespace jzch::cpu {

namespace {

constexpr size_t kHugePage = size_t{2} << 20;
#ifdef JZCH_ASAN
constexpr size_t kLargeBlock = SIZE_MAX;  // ASan guards only what comes from the allocator.
#else
constexpr size_t kLargeBlock = size_t{64} << 10;  // The allocator is quick with smaller ones.
#endif
constexpr size_t kPoolBytes = size_t{64} << 20;

// Keeps large blocks for reuse. They come from mmap and not from malloc, where each thread's heap
// would hold on to the blocks that it frees.
class Pool {
 public:
  // Rounds a size up to one of four steps between powers of two, so that batches of about the same
  // size can reuse each other's blocks.
  static size_t SizeFor(size_t bytes) {
    const size_t step = size_t{1} << (61 - __builtin_clzll(bytes));
    return (bytes + step - 1) / step * step;
  }

  void* Take(size_t size) {
    if (void* kept = TakeKept(size)) return kept;
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    AdviseHugePages(data, size);
    return data;
  }

  void Keep(Bytes block) {
    if (block.size > kPoolBytes) {
      munmap(block.data, block.size);
      return;
    }
    const std::scoped_lock lock(mutex_);
    blocks_.push_front(block);
    for (bytes_ += block.size; bytes_ > kPoolBytes; blocks_.pop_back()) {
      munmap(blocks_.back().data, blocks_.back().size);
      bytes_ -= blocks_.back().size;
    }
  }

 private:
  void* TakeKept(size_t size) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::find_if(blocks_.begin(), blocks_.end(),
                                    [&](Bytes block) { return block.size == size; });
    if (found == blocks_.end()) return nullptr;
    void* data = found->data;
    blocks_.erase(found);
    bytes_ -= size;
    return data;
  }

  std::mutex mutex_;
  std::deque<Bytes> blocks_;  // The most recently returned come first.
  size_t bytes_ = 0;
};

Pool& ThePool() {
  static Pool& pool = *new Pool;  // XLA's threads may outlive static objects.
  return pool;
}

}  // namespace

void* Borrow(size_t bytes) {
  return bytes < kLargeBlock ? operator new(bytes) : ThePool().Take(Pool::SizeFor(bytes));
}

void GiveBack(void* block, size_t bytes) {
  if (bytes < kLargeBlock) {
    operator delete(block);
  } else {
    ThePool().Keep({block, Pool::SizeFor(bytes)});
  }
}

void AdviseHugePages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 2 * kHugePage) return;
  const size_t skip = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(static_cast<char*>(data) + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void Zero(const Workers& workers, Bytes buffer) {
  AdviseHugePages(buffer.data, buffer.size);
  constexpr size_t kPiece = 8 * kHugePage;
  const auto size = static_cast<int64_t>(buffer.size);
  RunTasks(workers, CeilDiv(size, kPiece), size, [&](int64_t piece) {
    const size_t offset = piece * kPiece;
    memset(static_cast<char*>(buffer.data) + offset, 0, Min(kPiece, buffer.size - offset));
  });
}

}  // namespace jzch::cpu
