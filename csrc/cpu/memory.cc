#include "cpu/memory.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/kernels.h"

namespace jzch::cpu {

constexpr size_t kHugePage = size_t{2} << 20;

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
