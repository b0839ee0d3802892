// Lookup in a frozen table, fused with decoding and pooling.
#include "common/frozen.h"

#include "cpu/bag_sums.h"
#include "cpu/kernels.h"
#include "cpu/records.h"
#include "cpu/shelver.h"

namespace jzch::cpu {
namespace {

void FillVector(const FrozenCall call, int32_t source, int64_t entry, float* out) {
  Vectorised([&] { FillRowless(call, source, entry, 0, call.table.width, out); });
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
        const float weight = batch.scale(entry);
        DecodeColumns<kStorage, kColumns>(
            table.record(call.rows[entry]), column,
            [&](int i, float element) { sum[i] += weight * element; });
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
  WithStorage(call.table.storage, [&](auto storage) {
    if constexpr (storage == kInt8) {
      WithWidth(call.table.width, [&](auto known) { PoolAs<kInt8>(workers, call, known); });
    } else {
      PoolAs<storage>(workers, call, call.table.width);
    }
  });
}

}  // namespace jzch::cpu
