// Lookup in a live table, fused with pooling.
//
// Pool (pooling.h) divides the features' bags among tasks of about 2,048 entries (pieces.h). A task
// runs on one thread, and takes its entries in blocks of up to 1,024:
//   1. A TermReader (terms.h) decodes the block's ids, weights and bags, and writes the records
//      that a gradient needs.
//   2. A LiveSource, below, finds all their rows with a Finder (finder.h).
//   3. A BagAccumulator (pooling.h) sums each bag's vectors in registers, and writes the output.
//
// Locate does only the second step, with a task for each block.
#include <algorithm>
#include <stdexcept>
#include <type_traits>

#include "common/bookkeeping.h"
#include "common/faults.h"
#include "cpu/finder.h"
#include "cpu/kernels.h"
#include "cpu/pooling.h"

namespace jzch::cpu {
namespace {

void RequireSound(const Table& table) {
  if (!IsSound(table, table.heads[0])) throw std::invalid_argument(Explain(kCorrupt));
}

// The Source (see pooling.h) for a live table whose weights have the type T. It finds the rows of
// an entire block before any of them is added.
template <class T>
class LiveSource {
 public:
  static constexpr int32_t kStep = 256;
  static constexpr int32_t kPrefetchRows = 32;
  static constexpr bool kBoundByArithmetic = false;
  static_assert(Terms::kBlock <= Finder::kBlock && kPrefetchRows <= Finder::kSlack);

  LiveSource(const LookupCall<Table>& call, const Table& table) : call_(call), table_(table) {}

  void Start(const Terms& terms) {
    terms_ = &terms;
    std::copy_n(terms.ids, terms.size, finder_.ids);
    finder_.Route(RouterOf(table_), terms.table_ids, terms.size);
    finder_.FindAll(table_, terms.size, kPrefetchRows);
    const bool faulted = FaultOf(table_) != kNoFault;
    for (int32_t k = 0; k < (faulted ? terms.size : finder_.unconfirmed_count); ++k) {
      const int32_t i = faulted ? k : finder_.unconfirmed[k];
      if (finder_.segments[i] == kNone) continue;
      int32_t& row = finder_.rows[i];
      row = faulted ? kUnknown : SourceOf(table_, call_.unseen_zeros, row);
      if (row == kUnknown && call_.alone) throw std::invalid_argument(Explain(kNotFetched));
    }
  }

  void Resolve(int32_t /*begin*/, int32_t /*end*/) const {}
  const int32_t* rows() const { return finder_.rows; }

  template <int kColumns>
  struct View {
    const T* first;
    int64_t width;
    const int32_t* rows;

    void PrefetchLater(int64_t term) const {
      Prefetch<kColumns>(first + Max<int64_t>(rows[term + kPrefetchRows], 0) * width);
    }

    template <class Use>
    void Read(int64_t row, Use use) const {
      const T* elements = first + row * width;
      for (int i = 0; i < kColumns; ++i) use(i, Widen(elements[i]));
    }
  };

  template <int kColumns>
  View<kColumns> Columns(int64_t column) const {
    return {weights() + column, table_.width, rows()};
  }

  void FillRowless(int64_t term, int32_t first, int32_t count, float* out) const {
    Vectorised([=] {
      jzch::FillRowless(table_, terms_->table_ids[term], finder_.hashes[term], rows()[term], first,
                        count, out);
    });
  }

 private:
  const T* weights() const { return static_cast<const T*>(table_.weights); }

  const LookupCall<Table>& call_;
  const Table table_;
  const Terms* terms_ = nullptr;
  Finder finder_;
};

}  // namespace

void Lookup(const Workers& workers, const LookupCall<Table>& call) {
  for (const Stack<Table>& stack : call.stacks) {
    RequireSound(stack.table);
    if (const Fault fault = FaultOf(stack.table); call.alone && fault != kNoFault) {
      throw std::invalid_argument(Explain(fault));
    }
  }
  Pool(workers, call, [&](const Table& table, auto use) {
    WithElement(table.bf16, [&](auto element) {
      LiveSource<decltype(element)> source(call, table);
      use(source);
    });
  });
}

void Locate(const Workers& workers, const LocateCall& call) {
  RequireSound(call.table);
  const int64_t size = call.batch.size;
  ParallelFor(workers, CeilDiv(size, Finder::kBlock), size, [&](int64_t task) {
    const LocateCall own = call;  // No store can alias a copy, so it stays in registers.
    const int64_t first = task * Finder::kBlock;
    const auto count = static_cast<int32_t>(Min<int64_t>(Finder::kBlock, size - first));
    Finder finder;
    for (int32_t i = 0; i < count; ++i) finder.ids[i] = own.batch.id(first + i);
    finder.Route(RouterOf(own.table), own.batch.table_ids + first, count);
    finder.FindAll(own.table, count);
    for (int32_t i = 0; i < count; ++i) {
      own.rows[first + i] = Located(own, finder.segments[i], finder.rows[i]);
    }
  });
  call.token[0] = call.token[1] = 0;
}

}  // namespace jzch::cpu
