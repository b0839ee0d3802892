// The pooling of a lookup, for live and frozen tables. A task owns some bags. It sums each bag's
// terms, which are weighted vectors, in batch order and in registers.
//
// A Source gives the vectors of a block of terms from one kind of table. It has these members:
//   - Start(terms) begins a block. Resolve(begin, end) is then called for every kStep terms, and
//     must leave their rows final.
//   - rows() has each term's row, or the negative number that SourceOf gives in its place.
//   - Columns<N>(column) returns a view of N columns. Its Read(row, use) calls use(i, element) for
//     each, and its PrefetchLater(term) prefetches for a term some way after this one.
//   - FillRowless(term, first, count, out) computes columns of the vector of an id with no row.
//   - kBoundByArithmetic is true if decoding takes long enough to hide the memory latency. Such a
//     source skips the separate prefetch loop, and gets a faster loop for unweighted terms.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "cpu/rows.h"
#include "cpu/terms.h"
#include "cpu/workers.h"

namespace jzch::cpu {

class BagAccumulator {
 public:
  BagAccumulator(Vectors<void> out, int32_t widest)
      : out_(out), widest_(widest), sums_(size_t{3} * widest) {
    std::fill_n(&sums_[widest], widest, kEmptySum);
  }

  // Adds a block's terms, writes the bags that end in it, and stores each entry's row in `rows`.
  template <class Source>
  void Add(const Terms& terms, int32_t width, Source& source, int32_t* rows) {
    source.Start(terms);
    Progress progress{0, terms.sum_ends, empty_};
    do {
      const auto begin = static_cast<int32_t>(progress.term);
      const int32_t end = Min(terms.size, begin + Source::kStep);
      source.Resolve(begin, end);
      WithLanes([&, before = progress](auto lanes) {
        ForEachTile<kSumRegisters * lanes>(width, [&](auto tile, int32_t column) {
          progress = AddColumns<tile>(terms, source, end, column, before);
        });
      });
    } while (progress.term < terms.size);
    empty_ = progress.empty;

    const int32_t* found = source.rows();
    const int32_t size = terms.size;
    if (size > 0 && terms.entries[size - 1] - terms.entries[0] == size - 1) {
      std::copy_n(found, size, rows + terms.entries[0]);
    } else {
      for (int32_t i = 0; i < size; ++i) rows[terms.entries[i]] = found[i];
    }
  }

 private:
  struct Progress {
    int64_t term;
    const SumEnd* sum_end;
    bool empty;  // No vector has been added since the last SumEnd, so the stored open sum is stale.
  };

  // Adds kColumns columns of the terms up to `end`. AddRows does the common case, and this loop
  // handles whatever stops it: a term with no row, or the end of a chunk.
  template <int kColumns, class Source>
  Progress AddColumns(const Terms& terms, const Source& source, int64_t end, int32_t column,
                      Progress at) const {
    const auto columns = source.template Columns<kColumns>(column);
    // A prefetch that misses the TLB stalls the core, and the stalls overlap only in a tight loop.
    // Some processors drop prefetches that come so fast, so each row is prefetched again below.
    for (int64_t i = at.term; !Source::kBoundByArithmetic && i < end; ++i) columns.PrefetchLater(i);
    for (;;) {
      at = AddRows<kColumns>(terms, source, end, column, at);
      if (at.term == at.sum_end->end) {
        FinishSum(*at.sum_end++, column, kColumns, std::exchange(at.empty, true));
      } else if (at.term == end) {
        return at;
      } else {
        if (Source::kBoundByArithmetic) columns.PrefetchLater(at.term);
        if (source.rows()[at.term] != kNone) {
          source.FillRowless(at.term, column, kColumns, rowless());
          AddRowless(terms.weights[at.term], column, kColumns, std::exchange(at.empty, false));
        }
        ++at.term;
      }
    }
  }

  // Adds terms and writes bags for as long as the terms have rows and each bag is one chunk. It
  // calls no function out of line, so the sum stays in registers.
  template <int kColumns, class Source>
  Progress AddRows(const Terms& terms, const Source& source, int64_t end, int32_t column,
                   Progress at) const {
    const auto columns = source.template Columns<kColumns>(column);
    const int32_t* rows = source.rows();
    const Vectors<void> out = out_;
    float* open = &sums_[column];
    int64_t term = at.term;
    bool empty = at.empty;
    for (const SumEnd* sum_end = at.sum_end;; ++sum_end, empty = true) {
      const int64_t stop = Min<int64_t>(sum_end->end, end);
      if (term == stop || rows[term] < 0) return {term, sum_end, empty};
      float sum[kColumns];
      if (empty) {
        for (float& each : sum) each = kEmptySum;
      } else {
        for (int i = 0; i < kColumns; ++i) sum[i] = open[i];
      }
      const auto add_run = [&](auto weight_of) {
        do {
          columns.PrefetchLater(term);
          const float weight = weight_of(term);
          columns.Read(rows[term], [&](int i, float element) { sum[i] += weight * element; });
          ++term;
        } while (term < stop && rows[term] >= 0);
      };
      if (Source::kBoundByArithmetic && kColumns >= 16 && !terms.weighted) {
        add_run([](int64_t /*i*/) { return 1.0F; });
      } else {
        add_run([&](int64_t i) { return terms.weights[i]; });
      }
      if (term != sum_end->end || sum_end->kind != SumEnd::kBag) {
        for (int i = 0; i < kColumns; ++i) open[i] = sum[i];
        return {term, sum_end, false};
      }
      WithElement(out.bf16, [&](auto element) {
        const int32_t later = sum_end[Terms::kPrefetchSumEnds].place;
        Prefetch<kColumns>(out.at<decltype(element)>(later) + column);
      });
      Put(out, *sum_end, column, kColumns, sum);
    }
  }

  static void Put(const Vectors<void>& out, SumEnd sum_end, int32_t column, int32_t count,
                  const float* sum) {
    WithElement(out.bf16, [&](auto element) {
      using T = decltype(element);
      T* to = out.at<T>(sum_end.place) + column;
      for (int32_t i = 0; i < count; ++i) to[i] = Round<T>(sum[i] * sum_end.factor);
    });
  }

  float* rowless() const { return &sums_[int64_t{2} * widest_]; }

  void AddRowless(float weight, int32_t column, int32_t count, bool empty) const {
    Vectorised([&] { AddTerm(&sums_[column], rowless(), weight, count, empty); });
  }

  void FinishSum(const SumEnd& sum_end, int32_t column, int32_t count, bool empty) const {
    Vectorised([&] {
      float *sum = &sums_[column], *total = &sums_[widest_ + column];
      if (empty) std::fill_n(sum, count, 0.0F);
      if (sum_end.kind == SumEnd::kBag) return Put(out_, sum_end, column, count, sum);
      AddTerm(total, sum, 1.0F, count, false);
      if (sum_end.kind == SumEnd::kEarlierChunk) return;
      Put(out_, sum_end, column, count, total);
      std::fill_n(total, count, kEmptySum);
    });
  }

  Vectors<void> out_;
  int32_t widest_;
  // Three vectors: the sum of the open chunk, the sum of its bag's earlier chunks, and the vector
  // of a term with no row.
  Scratch<float> sums_;
  bool empty_ = true;
};

// Runs a lookup on the workers. For each block of terms it calls with_source(table, use), which
// must make a Source for that table and call use(source).
template <class Stored, class WithSource>
void Pool(const Workers& workers, const LookupCall<Stored>& call, WithSource with_source) {
  const Request request(call);
  Pieces pieces(call.features, call.inputs);
  int32_t widest = 0;
  int64_t elements = 0;
  for (const Feature& feature : call.features) {
    widest = Max(widest, request.stacks[feature.stack].width);
    elements += int64_t{feature.bags} * request.stacks[feature.stack].width;
  }
  // XLA may have just mapped the output, and huge pages make its first writes cheaper.
  AdviseHugePages(call.out.data, elements * (call.out.bf16 ? sizeof(Bf16) : sizeof(float)));

  const auto read = [&](int64_t task) {
    BagAccumulator accumulator(call.out, widest);
    for (TermReader reader(request, pieces.first(task), pieces.first(task + 1)); reader.Next();) {
      const Stack<Stored>& stack = call.stacks[reader.terms().stack];
      with_source(stack.table, [&](auto& source) {
        accumulator.Add(reader.terms(), stack.table.width, source, stack.records.rows);
      });
    }
  };
  // std::cref keeps std::function from allocating a copy of the lambda.
  RunTasks(workers, pieces.tasks(), pieces.work(), std::cref(read));
  for (const Feature* feature : pieces.NotIntact()) InvalidateFeature(request, *feature);
  call.token[0] = call.token[1] = 0;
}

}  // namespace jzch::cpu
