// Lookup in a frozen table, fused with decoding and pooling. It is a pipeline like the Finder's: an
// id's shelf is fetched first, and then its record, which has the id beside the vector.
#include "common/frozen.h"

#include "cpu/bag_sums.h"
#include "cpu/kernels.h"

namespace jzch::cpu {
namespace {

constexpr int32_t kBlock = 512;
constexpr int32_t kShelvesAhead = 32;
constexpr int32_t kRecordsAhead = 24;

// Hashes so many entries from `first`, and finds their shelves. A missing one gets no shard.
void Shelve(const FrozenCall call, int64_t first, int32_t count, uint64_t* __restrict hashes,
            Shelving* __restrict places) {
  const Batch& batch = call.batch;
  for (int32_t begin = 0, end = 0; begin < count; begin = end) {
    const int32_t number = batch.members[first + begin];
    while (end < count &&
           (batch.members[first + end] == number || batch.members[first + end] < 0)) {
      ++end;
    }
    const bool known = call.table.Has(number);
    const FrozenMember member = call.table.members[known ? number : 0];
    const uint64_t key = HashKey(member.source());
    const int32_t unknown = known ? 0 : kNone;
    for (int32_t i = begin; i < end; ++i) {
      hashes[i] = Hash(key, batch.id(first + i));
      const Shelving place = ShelvingOf(call.table, member, hashes[i]);
      places[i] = {place.shard | unknown | batch.members[first + i] >> 31, place.shelf};
    }
  }
}

void FillVector(const FrozenCall call, int32_t source, int64_t entry, float* out) {
  Vectorised([&] { FillRowless(call, source, entry, 0, call.table.width, out); });
}

template <class Code>
Code CodeAt(const uint32_t* codes, int64_t i) {
  Code code;
  memcpy(&code, reinterpret_cast<const char*>(codes) + i * sizeof(Code), sizeof(Code));
  return code;
}

// Adds a record's scaled vector to a sum, or starts the sum with it.
template <Storage kStorage, bool kStarts>
void AddRecord(float* __restrict sum, const uint32_t* __restrict record, float weight,
               int32_t width) {
  const uint32_t* codes = record + LeadingWords(kStorage);
  const float scale = kStorage >= kInt8 ? BitCast<float>(record[2]) : 0;
  const float bias = kStorage >= kInt8 ? BitCast<float>(record[3]) : 0;
  const auto add = [&](int64_t column, uint32_t code) {
    const float term = weight * Decode(kStorage, code, scale, bias);
    sum[column] = kStarts ? term : sum[column] + term;
  };
  if constexpr (kStorage == kInt4) {
    ForEachTile<32>(width / 2, [&](auto tile, int64_t first) {
      uint8_t spread[2 * tile];
      for (int i = 0; i < tile; ++i) {
        const auto pair = CodeAt<uint8_t>(codes, first + i);
        spread[2 * i] = pair & 15U;
        spread[2 * i + 1] = pair >> 4U;
      }
      for (int i = 0; i < 2 * tile; ++i) add(2 * first + i, spread[i]);
    });
    if (width % 2 != 0) add(width - 1, CodeAt<uint8_t>(codes, width / 2) & 15U);
  } else {
    constexpr int32_t kBits = BitsOf(kStorage);
    using Code = std::conditional_t<kBits == 32, uint32_t,
                                    std::conditional_t<kBits == 16, uint16_t, uint8_t>>;
    ForEachTile<64>(width, [&](auto tile, int64_t first) {
      for (int i = 0; i < tile; ++i) add(first + i, CodeAt<Code>(codes, first + i));
    });
  }
}

template <Storage kStorage, class Width>
void PoolBags(FrozenCall call, Width width, int32_t first_bag, int32_t end_bag) {
  call.table.storage = kStorage;  // As constants, they make a record's size one too.
  call.table.width = width;
  const FrozenTable& table = call.table;
  const Batch& batch = call.batch;
  const Scratch<float> spare(width), made(width);
  BagSums sums(call, width, first_bag, end_bag, spare.data());
  uint64_t hashes[kBlock];
  Shelving places[kBlock];
  int32_t likely[kBlock];
  const bool sealed = table.sealed();

  const auto guess = [&](int32_t i) {
    const Shelf& shelf = *places[i].in(table);
    const uint32_t matches = places[i].shard == kNone ? 0 : Match(shelf, ShelfTag(hashes[i]));
    if (matches == 0) return kNone;
    const int32_t row = RowIn(table, places[i].shard, shelf.start + LowestBit(matches));
    Prefetch(table.record(row), RecordWords(kStorage, width) * sizeof(uint32_t));
    Prefetch(table.record(row + 1) - 1);  // Records are not aligned.
    return row;
  };
  const auto use = [&](int32_t i, int64_t entry) {
    if (places[i].shard == kNone || !sums.Reach(entry)) {
      call.rows[entry] = kNone;
      return;
    }
    int32_t row = likely[i];
    if (__builtin_expect(row == kNone || table.id(row) != batch.id(entry) || !sealed, 0)) {
      const FrozenMember& member = table.members[batch.members[entry]];
      row = SourceOf(call, Find(table, member, places[i], hashes[i], batch.id(entry)));
    }
    call.rows[entry] = row;
    if (__builtin_expect(row >= 0, 1)) {
      sums.AddWith([&](float* sum, bool starts) {
        if (starts) {
          AddRecord<kStorage, true>(sum, table.record(row), batch.scale(entry), width);
        } else {
          AddRecord<kStorage, false>(sum, table.record(row), batch.scale(entry), width);
        }
      });
    } else if (row != kNone) {
      FillVector(call, row, entry, made.data());
      sums.Add(made.data(), batch.scale(entry));
    }
  };

  const auto [begin, end] = EntriesOf(batch, first_bag, end_bag);
  for (int64_t first = begin; first < end; first += kBlock) {
    const auto count = static_cast<int32_t>(Min<int64_t>(kBlock, end - first));
    Shelve(call, first, count, hashes, places);
    for (int32_t next = -kShelvesAhead; next < count + kRecordsAhead; ++next) {
      if (next + kShelvesAhead < count) Prefetch(places[next + kShelvesAhead].in(table));
      if (next >= 0 && next < count) likely[next] = guess(next);
      if (const int32_t i = next - kRecordsAhead; i >= 0) use(i, first + i);
    }
  }
  sums.Finish();
}

template <Storage kStorage, class Width>
void PoolAs(const Workers& workers, const FrozenCall& call, Width width) {
  ForEachRunOfBags(workers, call, [&](int32_t first_bag, int32_t end_bag) {
    PoolBags<kStorage>(call, width, first_bag, end_bag);
  });
}

}  // namespace

void Lookup(const Workers& workers, const FrozenCall& call) {
  const int32_t width = call.table.width;
  switch (call.table.storage) {
    case kFloat32:
      return PoolAs<kFloat32>(workers, call, width);
    case kBfloat16:
      return PoolAs<kBfloat16>(workers, call, width);
    case kFloat16:
      return PoolAs<kFloat16>(workers, call, width);
    case kInt8:
      return WithWidth(width, [&](auto known) { PoolAs<kInt8>(workers, call, known); });
    case kInt4:
      return PoolAs<kInt4>(workers, call, width);
  }
}

}  // namespace jzch::cpu
