// Division by a number that many dividends share. It is a product and a shift, which vectorise.
#pragma once

#include <cstdint>

namespace jzch::cpu {

inline int BitLength(uint32_t word) { return word == 0 ? 0 : 32 - __builtin_clz(word); }

class Divisor {
 public:
  explicit Divisor(int32_t positive)
      : shift_(31 + BitLength(positive - 1)),
        factor_(static_cast<uint32_t>(((uint64_t{1} << shift_) + positive - 1) / positive)) {}

  // Returns dividend / divisor. The dividend must not be negative.
  int32_t Into(int32_t dividend) const {
    return static_cast<int32_t>(uint64_t{factor_} * static_cast<uint32_t>(dividend) >> shift_);
  }

 private:
  int shift_;
  uint32_t factor_;
};

}  // namespace jzch::cpu
