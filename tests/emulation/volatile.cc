// To CUDA a volatile access is a relaxed atomic one. GCC calls these before each, in place of
// ThreadSanitizer's own hooks, so they make the access that ThreadSanitizer is to see.
#include <cstdint>

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
void __tsan_volatile_read4(void* word) {
  __atomic_load_n(static_cast<uint32_t*>(word), __ATOMIC_RELAXED);
}
void __tsan_volatile_read8(void* word) {
  __atomic_load_n(static_cast<uint64_t*>(word), __ATOMIC_RELAXED);
}
void __tsan_volatile_write8(void* word) {
  __atomic_fetch_or(static_cast<uint64_t*>(word), 0, __ATOMIC_RELAXED);
}
}
// NOLINTEND(bugprone-reserved-identifier)
