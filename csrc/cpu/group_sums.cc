#include "cpu/group_sums.h"

namespace jzch::cpu {

template <class T, int kColumns>
void GroupSums::AddColumns(const Groups& groups, int32_t first, int32_t count,
                           int64_t column) const {
  const T* values = values_.at<const T>(0) + column;
  const int64_t unit = values_.unit, width = width_;
  const Entry* entries = &groups.at(0);
  float* out = &sums_[column];
  for (const Group *group = &groups[first], *last = group + count; group != last;
       ++group, out += width) {
    if (group->row < 0) continue;
    const Entry *begin = entries + group->first, *end = begin + group->size, *entry = begin;
    do {
      const bool starts = entry == begin;
      const Entry* stop = entry + Min<int64_t>(kChunk, end - entry);
      float sum[kColumns];
      for (float& each : sum) each = kEmptySum;
      do {
        Prefetch<kColumns>(values + entry[kPrefetchDistance].bag * unit);
        const T* value = values + entry->bag * unit;
        const float scale = entry->scale;
        for (int i = 0; i < kColumns; ++i) sum[i] += scale * Widen(value[i]);
      } while (++entry != stop);
      if (__builtin_expect(starts, 1)) {
        for (int i = 0; i < kColumns; ++i) out[i] = sum[i];
      } else {
        for (int i = 0; i < kColumns; ++i) out[i] += sum[i];
      }
    } while (entry != end);
  }
}

int32_t GroupSums::Add(const Groups& groups, int32_t first) const {
  const int32_t count = Min(capacity_, groups.size() - first);
  WithElement(values_.bf16, [&](auto element) {
    WithLanes([&](auto lanes) {
      ForEachTile<kSumRegisters * lanes>(width_, [&](auto tile, int64_t column) {
        AddColumns<decltype(element), tile>(groups, first, count, column);
      });
    });
  });
  return count;
}

}  // namespace jzch::cpu
