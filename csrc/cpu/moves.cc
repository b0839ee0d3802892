// Copies rows out of a large array, or into it. Unlike XLA's gather and scatter, it prefetches the
// rows. A task takes 512 of them.
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace jzch::cpu {

void Move(const Workers& workers, const MoveCall& call) {
  constexpr int64_t kRowsPerTask = 512;
  RunTasks(workers, CeilDiv(call.size, kRowsPerTask), call.size, [&](int64_t task) {
    const int64_t begin = task * kRowsPerTask;
    const int64_t end = Min<int64_t>(begin + kRowsPerTask, call.size);
    for (int64_t i = begin - kPrefetchDistance; i < end; ++i) {
      if (const char* next =
              i + kPrefetchDistance < end ? call.Stored(i + kPrefetchDistance) : nullptr) {
        Prefetch(next, call.row_bytes);
      }
      if (i < begin) continue;
      char* own = call.block + i * call.row_bytes;
      if (char* row = call.Stored(i)) {
        memcpy(call.puts ? row : own, call.puts ? own : row, call.row_bytes);
      } else if (!call.puts) {
        memset(own, 0, call.row_bytes);
      }
    }
  });
}

}  // namespace jzch::cpu
