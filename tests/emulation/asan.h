// Calls to ASan that vanish in a build without it.
#pragma once

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define UNDER_ASAN(call) call
#else
#define UNDER_ASAN(call)
#endif
