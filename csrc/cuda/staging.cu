// Copies the rows that a lookup reads from host memory to the device. A kernel can read pinned host
// memory, but only at the speed of the bus, and at less than half of that in random order. So each
// distinct row is copied once, in order of address: FindKernel finds the entries' rows, CUB sorts
// them, StartsKernel and NumberKernel number the distinct ones, and CopyKernel copies those.
//
// Only CopyKernel reads the table's weights. A cache of hot rows on the device could be added there
// without changing the rest of the lookup.
#include "cuda/kernels.h"
#include "cuda/reader.cuh"
#include "cuda/staging.cuh"

namespace jzch::cuda {
namespace {

// The key of an entry that has no row. It sorts last.
JZCH_HD uint32_t NoRow(const Table& table) { return table.segments * table.rows; }

// A thread owns an entry of one feature.
JZCH_KERNEL FindKernel(JZCH_PARAMETER Stack<Table> stack, Inputs inputs, Feature feature,
                       bool unseen_zeros, Staging staging) {
  const Table& table = stack.table;
  for (int64_t entry = ThreadIndex(); entry < feature.size; entry += ThreadCount()) {
    const Item item = ItemOf(inputs, feature, static_cast<int32_t>(entry));
    const bool present = IsPresent(feature, item, table.table_count);
    int32_t source = SourceOfItem(table, unseen_zeros, item, present);
    const auto at = static_cast<int32_t>(feature.first_entry + entry);
    stack.records.rows[at] = source;
    // A learned vector is in the weights, so it is copied and read as any row is.
    if (source == kInitial && Learns(table)) {
      const uint64_t hash = Hash(table.layouts[item.table_index], item.id);
      source = LearnedRowOf(table, item.table_index, hash);
    }
    staging.sources[at] = source;
    staging.keys.data[at] = source >= 0 ? source : NoRow(table);
    staging.entries.data[at] = at;
  }
}

__device__ bool StartsRow(const uint32_t* keys, int64_t place, uint32_t no_row) {
  return keys[place] != no_row && (place == 0 || keys[place - 1] != keys[place]);
}

// In the next two kernels, a thread owns a place among the sorted entries.
JZCH_KERNEL StartsKernel(Staging staging, uint32_t no_row, uint32_t* starts) {
  for (int64_t place = ThreadIndex(); place < staging.size; place += ThreadCount()) {
    starts[place] = StartsRow(staging.keys.data, place, no_row) ? 1 : 0;
  }
}

// `counts` has the number of distinct rows up to each place.
JZCH_KERNEL NumberKernel(Staging staging, uint32_t no_row, const uint32_t* counts, int32_t* rows) {
  for (int64_t place = ThreadIndex(); place < staging.size; place += ThreadCount()) {
    const uint32_t key = staging.keys.data[place];
    if (key == no_row) continue;
    const auto number = static_cast<int32_t>(counts[place] - 1);
    staging.sources[staging.entries.data[place]] = number;
    if (StartsRow(staging.keys.data, place, no_row)) rows[number] = static_cast<int32_t>(key);
  }
}

// A thread owns N columns of a row, so a warp reads adjacent bytes.
template <class T, int N>
JZCH_KERNEL CopyKernel(const T* weights, int32_t width, const int32_t* rows, const uint32_t* count,
                       T* vectors) {
  const int64_t pieces = width / N, all = pieces * *count;
  for (int64_t at = ThreadIndex(); at < all; at += ThreadCount()) {
    Store(vectors + at * N,
          Load<N>(RowAddress(weights + at % pieces * N, rows[at / pieces], width)));
  }
}

}  // namespace

Staging::Staging(Arena& arena, int64_t entries, int64_t rows, int64_t row_bytes)
    : size(static_cast<int32_t>(entries)),
      keys{arena.Take<uint32_t>(entries), arena.Take<uint32_t>(entries)},
      entries{arena.Take<int32_t>(entries), arena.Take<int32_t>(entries)},
      sources(arena.Take<int32_t>(entries)),
      vectors(arena.Take<char>(Min(entries, rows) * row_bytes)),
      cub{arena.Take<char>(CubBytes(entries)), static_cast<size_t>(CubBytes(entries))} {}

int64_t StagingScratchBytes(int64_t ids, int64_t rows, int64_t row_bytes) {
  Arena arena(nullptr);
  [[maybe_unused]] const Staging measured(arena, ids, rows, row_bytes);
  return arena.needed();
}

Stack<Table> StageRows(cudaStream_t stream, const LookupCall<Table>& call, int32_t number,
                       Staging staging) {
  Stack<Table> stack = call.stacks[number];
  if (staging.size == 0) return stack;
  for (const Feature& feature : call.features) {
    if (feature.stack != number) continue;
    Launch("find", FindKernel, stream, feature.size, stack, call.inputs, feature, call.unseen_zeros,
           staging);
  }
  const uint32_t no_row = NoRow(stack.table);
  SortPairs(stream, staging.cub, staging.keys, staging.entries, staging.size, KeyBits(no_row));
  uint32_t* counts = staging.keys.spare;
  int32_t* rows = staging.entries.spare;
  Launch("starts", StartsKernel, stream, staging.size, staging, no_row, counts);
  PrefixSum(stream, staging.cub, counts, staging.size);
  Launch("number", NumberKernel, stream, staging.size, staging, no_row, counts, rows);
  ForEachKind([&](auto weight, auto columns) {
    using T = decltype(weight);
    constexpr int N = decltype(columns)::value;
    if (!IsOfKind<T, N>(stack.table)) return;
    const int32_t width = stack.table.width;
    Launch("copy", CopyKernel<T, N>, stream, Min<int64_t>(staging.size, no_row) * (width / N),
           static_cast<const T*>(stack.table.weights), width, rows, counts + staging.size - 1,
           reinterpret_cast<T*>(staging.vectors));
  });
  stack.table.weights = staging.vectors;
  stack.records.rows = staging.sources;
  return stack;
}

}  // namespace jzch::cuda
