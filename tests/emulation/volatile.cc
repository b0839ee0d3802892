// To CUDA a volatile load is a relaxed atomic one. GCC calls this before each, in place of
// ThreadSanitizer's own hook, so it makes the access that ThreadSanitizer is to see.
#include <cstdint>

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
void __tsan_volatile_read4(void* word) {
  __atomic_load_n(static_cast<uint32_t*>(word), __ATOMIC_RELAXED);
}
}
// NOLINTEND(bugprone-reserved-identifier)
