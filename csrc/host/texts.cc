// Hashes arrays of strings, in Arrow's layouts or NumPy's, without copying them. Every offset is
// checked, so a damaged array cannot cause a read outside its buffers.
#include <cstdint>
#include <cstring>
#include <utility>

#include "common/portable.h"
#include "host/xxh3.h"

namespace {

using jzch::xxh3::Load;

constexpr int64_t kViewBytes = 16, kInlineBytes = 12;

// This mirrors TextLayout of jzch/ffi/_id_arrays.py.
enum Layout : int64_t { kOffsets, kLargeOffsets, kViews, kFixedWidth };

struct Bytes {
  const uint8_t* data;
  int64_t size;

  // Whether it has `count` items of `width` bytes.
  bool Holds(int64_t count, int64_t width) const { return width == 0 || count <= size / width; }

  // The part from `start` to `end`, or kDamaged.
  Bytes Part(int64_t start, int64_t end) const;
};

constexpr Bytes kDamaged{nullptr, -1};

Bytes Bytes::Part(int64_t start, int64_t end) const {
  return 0 <= start && start <= end && end <= size ? Bytes{data + start, end - start} : kDamaged;
}

// The items from `first` to `end`. As in Arrow, the first buffer is their validity, or null.
struct Texts {
  const Bytes* buffers;
  int64_t buffer_count, first, end;
  uint64_t* hashes;
  bool* present;
};

template <class Read>
bool HashEach(const Texts texts, const Read read) {
  const uint8_t* valid = texts.buffers[0].data;
  if (valid != nullptr && !texts.buffers[0].Holds(jzch::CeilDiv(texts.end, 8), 1)) return false;
  for (int64_t item = texts.first; item < texts.end; ++item) {
    // The offsets of a null item may be anything, so they are not read.
    const Bytes text =
        valid == nullptr || valid[item >> 3] >> (item & 7) & 1 ? read(item) : Bytes{};
    if (text.size < 0) return false;
    texts.present[item - texts.first] = text.size > 0;
    texts.hashes[item - texts.first] = text.size > 0 ? jzch::xxh3::Hash(text.data, text.size) : 0;
  }
  return true;
}

template <class Offset>
bool HashByOffsets(const Texts& texts) {
  const Bytes offsets = texts.buffers[1], data = texts.buffers[2];
  return offsets.Holds(texts.end + 1, sizeof(Offset)) && HashEach(texts, [=](int64_t item) {
           const uint8_t* at = offsets.data + item * sizeof(Offset);
           return data.Part(Load<Offset>(at), Load<Offset>(at + sizeof(Offset)));
         });
}

// A view has a size, and then either the text, or a prefix, a buffer's number and a start in it.
bool HashViews(const Texts& texts) {
  const Bytes views = texts.buffers[1];
  return views.Holds(texts.end, kViewBytes) && HashEach(texts, [=](int64_t item) {
           const uint8_t* view = views.data + item * kViewBytes;
           const int64_t size = Load<int32_t>(view);
           if (size <= kInlineBytes) return Bytes{view + 4, size};
           const int64_t buffer = 2 + int64_t{Load<uint32_t>(view + 8)},
                         start = Load<int32_t>(view + 12);
           return buffer < texts.buffer_count ? texts.buffers[buffer].Part(start, start + size)
                                              : kDamaged;
         });
}

bool HashFixedWidth(const Texts& texts, int64_t width) {
  const Bytes data = texts.buffers[1];
  return data.Holds(texts.end, width) &&
         HashEach(texts, [=](int64_t item) { return Bytes{data.data + item * width, width}; });
}

}  // namespace

// Writes each item's hash, and whether it is present. Null and empty items are not. Returns false
// if the array is damaged.
JZCH_EXPORT bool jzch_hash_texts(Layout layout, int64_t width, const Bytes* buffers,
                                 int64_t buffer_count, int64_t first, int64_t count,
                                 uint64_t* hashes, bool* present) {
  if (count == 0) return true;
  if (first < 0 || first >= INT64_MAX - 8 - count) return false;
  const Texts texts{buffers, buffer_count, first, first + count, hashes, present};
  if (layout == kOffsets) return HashByOffsets<int32_t>(texts);
  if (layout == kLargeOffsets) return HashByOffsets<int64_t>(texts);
  return layout == kViews ? HashViews(texts) : HashFixedWidth(texts, width);
}

// As jzch_hash_texts, for `count` texts that each end in a zero byte. Returns false if there are
// more or fewer.
JZCH_EXPORT bool jzch_hash_joined(const uint8_t* data, int64_t size, int64_t count,
                                  uint64_t* hashes, bool* present) {
  const Bytes no_validity{}, joined{data, size};
  int64_t next = 0;
  const auto read = [&](int64_t) {
    const auto* zero = static_cast<const uint8_t*>(std::memchr(data + next, 0, size - next));
    if (zero == nullptr) return kDamaged;
    return joined.Part(std::exchange(next, zero - data + 1), zero - data);
  };
  return HashEach({&no_validity, 1, 0, count, hashes, present}, read) && next == size;
}
