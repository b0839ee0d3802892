#include "cpu/simd.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace jzch::cpu {
namespace {

InstructionSet Widest() noexcept {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("bmi2")) {
    return InstructionSet::kPortable;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return avx512 ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
#else
  return InstructionSet::kPortable;
#endif
}

InstructionSet Choose() noexcept {
  const char* named = std::getenv("JZCH_SIMD");
  const std::string_view limit = named != nullptr ? named : "";
  if (limit == "portable") return InstructionSet::kPortable;
  return limit == "avx2" ? std::min(Widest(), InstructionSet::kAvx2) : Widest();
}

}  // namespace

const InstructionSet kInstructionSet = Choose();

}  // namespace jzch::cpu
