// In CUDA, a volatile load acts as a relaxed atomic load. GCC calls this hook before each volatile
// load, in place of ThreadSanitizer's own. It makes a relaxed atomic load, so that ThreadSanitizer
// sees that and not a plain one.
#include <cstdint>

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
void __tsan_volatile_read4(void* word) {
  __atomic_load_n(static_cast<uint32_t*>(word), __ATOMIC_RELAXED);
}
}
// NOLINTEND(bugprone-reserved-identifier)
