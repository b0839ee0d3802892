// Decodes a lookup's features, whatever their Form, into blocks of *terms*. A term is a present
// entry: an id, its table and its weight. The reader also writes all of the lookup's results that
// do not depend on a table, which are the gradient's records and the zeros of empty bags.
#pragma once

#include "common/small_vector.h"
#include "cpu/pieces.h"

namespace jzch::cpu {

// A LookupCall without its tables.
struct Request {
  struct Stack {
    Records records;
    int32_t table_count, width;
  };

  template <class Stored>
  explicit Request(const LookupCall<Stored>& call) : inputs(call.inputs), out(call.out) {
    for (const auto& [table, records] : call.stacks) {
      stacks.push_back({records, table.table_count, table.width});
    }
  }

  Inputs inputs;
  Vectors<void> out;
  SmallVector<Stack> stacks;
};

// Marks where a sum of terms ends. The sum is an entire bag (kBag), or one chunk of a long bag.
struct SumEnd {
  enum Kind : int32_t { kBag, kLastChunk, kEarlierChunk };

  int32_t end;  // The index of the first term after the sum.
  Kind kind;
  int32_t place;  // The number of the bag's vector in the output.
  float factor;
};

// A block of present entries of one stack, in batch order. A sum may continue into the next block.
struct Terms {
  static constexpr int32_t kBlock = 1024;
  static constexpr int32_t kPrefetchSumEnds = 8;

  alignas(64) uint64_t ids[kBlock];
  int32_t table_ids[kBlock];
  float weights[kBlock];
  int32_t entries[kBlock];  // Each term's index in the stack's Records.
  // The real ends are followed by kPrefetchSumEnds + 1 sentinels, which no term reaches.
  SumEnd sum_ends[kBlock + kPrefetchSumEnds + 2];
  int32_t stack, size;
  bool weighted;  // If this is false, all the weights are 1.
};

class TermReader {
 public:
  TermReader(const Request& request, Piece* first, Piece* end)
      : request_(request), piece_(first), end_(end) {}

  // Reads the next block, and returns whether there was one.
  bool Next();
  const Terms& terms() const { return terms_; }

 private:
  // The latest bag to have a present entry.
  struct OpenBag {
    int32_t number;
    int32_t count;        // The number of its present entries, or 0 once it is closed.
    int32_t first, last;  // Its first and last present entries, as indices in the Records.
    int64_t chunk_end;
  };

  void Fill();
  void StartPiece();
  void Append();
  void Decode(int32_t count);
  template <Form kForm, bool kJagged>
  void DecodeAs(int32_t count);
  void PrefetchRows(int32_t count) const;
  int32_t MarkMissing(int32_t count);
  void Record(int32_t count) const;
  void DropMissing(int32_t count, int32_t present);
  void CutEvenly(int32_t count, int32_t length);
  void Rescale(int32_t first, int32_t last, float factor) const;
  void CutIntoBags(int32_t count);
  void CloseUpTo(int32_t bag, int32_t term);

  const Request& request_;
  Piece *piece_, *end_;
  bool started_ = false;
  Feature feature_{};
  Request::Stack stack_{};
  int32_t next_ = 0;  // The piece's next entry.
  OpenBag open_{};
  SumEnd* sum_end_ = nullptr;
  Terms terms_;
  alignas(64) int32_t bags_[Terms::kBlock];  // The bags of the entries being appended.
};

// Gives NaN for all of a feature's vectors, and records its entries as missing.
void InvalidateFeature(const Request& request, const Feature& feature);

}  // namespace jzch::cpu
