// Lookup in a frozen table, fused with decoding and pooling.
#include "common/frozen.h"

#include "cpu/bag_sums.h"
#include "cpu/kernels.h"
#include "cpu/shelver.h"

namespace jzch::cpu {
namespace {

void FillVector(const FrozenCall call, int32_t source, int64_t entry, float* out) {
  Vectorised([&] { FillRowless(call, source, entry, 0, call.table.width, out); });
}

template <class Code>
Code CodeAt(const uint32_t* codes, int64_t i) {
  Code code;
  memcpy(&code, reinterpret_cast<const char*>(codes) + i * sizeof(Code), sizeof(Code));
  return code;
}

// Adds columns [first, first + kColumns) of a record's scaled vector to a sum.
template <Storage kStorage, int kColumns>
void AddColumns(float* sum, const uint32_t* record, float weight, int64_t first) {
  const uint32_t* codes = record + LeadingWords(kStorage);
  const float scale = kStorage >= kInt8 ? BitCast<float>(record[2]) : 0;
  const float bias = kStorage >= kInt8 ? BitCast<float>(record[3]) : 0;
  const auto add = [&](int i, uint32_t code) {
    sum[i] += weight * Decode(kStorage, code, scale, bias);
  };
  if constexpr (kStorage != kInt4) {
    constexpr int32_t kBits = BitsOf(kStorage);
    using Code = std::conditional_t<kBits == 32, uint32_t,
                                    std::conditional_t<kBits == 16, uint16_t, uint8_t>>;
    for (int i = 0; i < kColumns; ++i) add(i, CodeAt<Code>(codes, first + i));
  } else if constexpr (kColumns == 1) {
    add(0, CodeAt<uint8_t>(codes, first / 2) >> first % 2 * 4 & 15U);
  } else {
    uint8_t spread[kColumns];
    for (int64_t i = 0; i < kColumns / 2; ++i) {
      const auto pair = CodeAt<uint8_t>(codes, first / 2 + i);
      spread[2 * i] = pair & 15U;
      spread[2 * i + 1] = pair >> 4U;
    }
    for (int i = 0; i < kColumns; ++i) add(i, spread[i]);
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
  Shelver shelver;

  // Adds the records of a run of entries to their sum, which stays in registers meanwhile.
  const auto add_run = [&](int64_t begin, int64_t end, float* out, bool starts) {
    ForEachTile<64>(width, [&](auto tile, int64_t column) {
      constexpr int kColumns = decltype(tile)::value;
      float sum[kColumns];
      if (starts) {
        for (float& each : sum) each = -0.0F;  // Which changes no term.
      } else {
        for (int i = 0; i < kColumns; ++i) sum[i] = out[column + i];
      }
      for (int64_t entry = begin; entry < end; ++entry) {
        if (column == 0) shelver.FetchAhead(table, entry);
        AddColumns<kStorage, kColumns>(sum, table.record(call.rows[entry]), batch.scale(entry),
                                       column);
      }
      for (int i = 0; i < kColumns; ++i) out[column + i] = sum[i];
    });
  };
  const auto add_step = [&](int64_t entry, int64_t end) {
    while (entry < end) {
      int64_t next = entry + 1;
      if (!shelver.IsHere(entry) || !sums.Reach(entry)) call.rows[entry] = kNone;
      if (const int32_t source = call.rows[entry]; source >= 0) {
        while (next < end && call.rows[next] >= 0 && sums.Stays(next)) ++next;
        sums.AddWith([&](float* sum, bool starts) { add_run(entry, next, sum, starts); });
      } else {
        shelver.FetchAhead(table, entry);
        if (source != kNone) {
          FillVector(call, source, entry, made.data());
          sums.Add(made.data(), batch.scale(entry));
        }
      }
      entry = next;
    }
  };

  const auto [begin, end] = EntriesOf(batch, first_bag, end_bag);
  for (int64_t first = begin; first < end; first += Shelver::kBlock) {
    const auto count = static_cast<int32_t>(Min<int64_t>(Shelver::kBlock, end - first));
    shelver.Start(call, first, count);
    for (int32_t i = 0; i < count; i += Shelver::kStep) {
      const int32_t stop = Min(count, i + Shelver::kStep);
      shelver.Resolve(call, i, stop);
      add_step(first + i, first + stop);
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
