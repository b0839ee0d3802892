// Decodes a frozen table's records, in loops that the compiler vectorises.
#pragma once

#include <type_traits>

#include "common/frozen.h"

namespace jzch::cpu {

// Calls use(storage), with the storage as a compile-time constant.
template <class Use>
void WithStorage(Storage storage, Use use) {
  switch (storage) {
    case kFloat32:
      return use(std::integral_constant<Storage, kFloat32>{});
    case kBfloat16:
      return use(std::integral_constant<Storage, kBfloat16>{});
    case kFloat16:
      return use(std::integral_constant<Storage, kFloat16>{});
    case kInt8:
      return use(std::integral_constant<Storage, kInt8>{});
    case kInt4:
      return use(std::integral_constant<Storage, kInt4>{});
  }
}

template <class Code>
Code CodeAt(const uint32_t* codes, int64_t i) {
  Code code;
  memcpy(&code, reinterpret_cast<const char*>(codes) + i * sizeof(Code), sizeof(Code));
  return code;
}

// Calls use(i, element) for columns first + i of a record's vector, with i in [0, kColumns).
template <Storage kStorage, int kColumns, class Use>
void DecodeColumns(const uint32_t* record, int64_t first, Use use) {
  const uint32_t* codes = record + LeadingWords(kStorage);
  const float scale = kStorage >= kInt8 ? BitCast<float>(record[2]) : 0;
  const float bias = kStorage >= kInt8 ? BitCast<float>(record[3]) : 0;
  const auto decode = [&](int i, uint32_t code) { use(i, Decode(kStorage, code, scale, bias)); };
  if constexpr (kStorage != kInt4) {
    constexpr int32_t kBits = BitsOf(kStorage);
    using Code = std::conditional_t<kBits == 32, uint32_t,
                                    std::conditional_t<kBits == 16, uint16_t, uint8_t>>;
    for (int i = 0; i < kColumns; ++i) decode(i, CodeAt<Code>(codes, first + i));
  } else if constexpr (kColumns == 1) {
    decode(0, CodeAt<uint8_t>(codes, first / 2) >> first % 2 * 4 & 15U);
  } else {
    uint8_t spread[kColumns];
    for (int64_t i = 0; i < kColumns / 2; ++i) {
      const auto pair = CodeAt<uint8_t>(codes, first / 2 + i);
      spread[2 * i] = pair & 15U;
      spread[2 * i + 1] = pair >> 4U;
    }
    for (int i = 0; i < kColumns; ++i) decode(i, spread[i]);
  }
}

}  // namespace jzch::cpu
