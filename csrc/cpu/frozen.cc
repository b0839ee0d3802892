// Lookup in a frozen table, fused with decoding and pooling. The work is divided as for a live
// table (see lookup.cc), but a FrozenFinder finds the rows, and records.h decodes their vectors.
#include "common/frozen.h"

#include "cpu/frozen_finder.h"
#include "cpu/kernels.h"
#include "cpu/pooling.h"
#include "cpu/records.h"

namespace jzch::cpu {
namespace {

// The Source (see pooling.h) for a frozen table whose elements are stored as kStorage.
template <Storage kStorage>
class FrozenSource : public FrozenFinder {
 public:
  static constexpr bool kBoundByArithmetic = kStorage >= kFloat16;

  using FrozenFinder::FrozenFinder;

  template <int kColumns>
  struct View {
    const uint32_t* records;
    int64_t words, column;
    const int32_t* rows;

    // Prefetches a later term's columns. For column 0, that includes the id, scale and bias.
    void PrefetchLater(int64_t term) const {
      const uint32_t* record = records + Max<int64_t>(rows[term + kPrefetchRecords], 0) * words;
      Prefetch<RecordWords(kStorage, kColumns)>(record + column * BitsOf(kStorage) / 32);
    }

    template <class Use>
    void Read(int64_t row, Use use) const {
      DecodeColumns<kStorage, kColumns>(records + row * words, column, use);
    }
  };

  template <int kColumns>
  View<kColumns> Columns(int64_t column) const {
    return {table().records, RecordWords(kStorage, table().width), column, rows()};
  }
};

}  // namespace

void Lookup(const Workers& workers, const LookupCall<FrozenTable>& call) {
  Pool(workers, call, [&](const FrozenTable& table, auto use) {
    WithStorage(table.storage, [&](auto storage) {
      FrozenSource<storage> source(table, call.unseen_zeros);
      use(source);
    });
  });
}

}  // namespace jzch::cpu
