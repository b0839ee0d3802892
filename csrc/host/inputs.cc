// Makes the arrays of jzch.ids and jzch.bags, each in one pass. jzch/ffi/_id_arrays.py gives the
// preconditions.
#include <algorithm>
#include <cstdint>
#include <numeric>

#include "common/portable.h"

namespace {

constexpr int64_t kStride = 16;  // Words that are written together.

}  // namespace

JZCH_EXPORT void jzch_split_ids(const uint64_t* __restrict ids, int64_t size,
                                uint32_t* __restrict low, uint32_t* __restrict high) {
  for (int64_t i = 0; i < size; ++i) {
    low[i] = static_cast<uint32_t>(ids[i]);
    high[i] = static_cast<uint32_t>(ids[i] >> 32);
  }
}

// Writes the wrapping sum of each bag's words.
JZCH_EXPORT void jzch_bag_sums(const uint32_t* words, const int32_t* lengths, int64_t bags,
                               uint32_t* sums) {
  for (int64_t bag = 0; bag < bags; words += lengths[bag++]) {
    sums[bag] = std::accumulate(words, words + lengths[bag], 0U);
  }
}

// Writes each entry's relative bag id, which is its bag minus the ramp of _bag_arrays.py. The ramp
// rises by `rise` after every `run` entries. Entries after the last bag get the bag number `bags`.
JZCH_EXPORT void jzch_relative_bag_ids(const int32_t* lengths, int64_t bags, int64_t size,
                                       int64_t run, int64_t rise, int32_t* relative_bag_ids) {
  int64_t bag = 0;
  int64_t ramp = 0;
  int64_t bag_end = bags > 0 ? lengths[0] : size;
  int64_t run_end = run;
  for (int64_t entry = 0; entry < size;) {
    while (entry == bag_end) bag_end = ++bag < bags ? bag_end + lengths[bag] : size;
    if (entry == run_end) {
      ramp += rise;
      run_end += run;
    }
    const int64_t end = std::min({bag_end, run_end, size});
    const auto value = static_cast<int32_t>(bag - ramp);
    // A full stride takes only a few wide stores. Whatever it writes past `end` is overwritten
    // later.
    for (; entry < end && entry + kStride <= size; entry += kStride) {
      std::fill_n(relative_bag_ids + entry, kStride, value);
    }
    for (; entry < end; ++entry) relative_bag_ids[entry] = value;
    entry = end;
  }
}
