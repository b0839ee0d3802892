#include "cpu/terms.h"

#include <algorithm>

#include "common/vectors.h"
#include "cpu/divisor.h"
#include "cpu/memory.h"
#include "cpu/simd.h"

namespace jzch::cpu {
namespace {

void FillVector(const Vectors<void>& out, int32_t place, int32_t width, float value) {
  if (out.bf16) {
    std::fill_n(out.at<Bf16>(place), width, Round<Bf16>(value));
  } else {
    std::fill_n(out.at<float>(place), width, value);
  }
}

}  // namespace

void TermReader::StartPiece() {
  feature_ = *piece_->feature;
  stack_ = request_.stacks[feature_.stack];
  next_ = piece_->begin;
  open_ = {piece_->first_bag - 1, 0, 0, 0, 0};
  started_ = true;
  if (!HasChecksum(feature_)) return;
  const Inputs& inputs = request_.inputs;
  for (int64_t bag = piece_->first_bag; feature_.form == Form::kRows && bag < piece_->end_bag;
       ++bag) {
    Prefetch(inputs.words + bag * inputs.row_words + feature_.links);
  }
  BagChecksum checksum{};
  for (int32_t bag = piece_->first_bag; bag < piece_->end_bag; ++bag) {
    checksum.Add(BagTerm(inputs, feature_, bag));
  }
  piece_->checksum = checksum;
}

// Prefetches the next entries of a jzch.batch. A feature has only a few words of each example's
// row, so the hardware prefetcher does not follow it.
void TermReader::PrefetchRows(int32_t count) const {
  const Feature feature = feature_;
  const int64_t row_words = request_.inputs.row_words;
  const uint32_t* first = request_.inputs.words + next_ / feature.slots * row_words;
  const int64_t rows = (next_ + count - 1) / feature.slots - next_ / feature.slots + 1;
  const auto prefetch = [&](int32_t at, size_t words) {
    for (int64_t row = 0; row < rows; ++row) {
      const uint32_t* own = first + row * row_words + at;
      Prefetch(own, words * sizeof(uint32_t));
      Prefetch(own + words - 1);
    }
  };
  prefetch(feature.ids, size_t{2} * feature.slots);
  if (feature.jagged()) prefetch(feature.bag_ids, feature.slots);
  if (feature.weighted()) prefetch(feature.weights, feature.slots);
}

template <Form kForm, bool kJagged>
void TermReader::DecodeAs(int32_t count) {
  const Inputs inputs = request_.inputs;
  Feature feature = feature_;
  feature.form = kForm;  // With these three fields known at compile time, ItemOf has no branch.
  feature.bag_ids = kJagged ? Max(feature.bag_ids, 0) : kNone;
  feature.weights = kNone;
  const Divisor slots(Max(feature.slots, 1));
  const Divisor length(kJagged ? 1 : feature.length());
  const int32_t first = next_;
  // Calls visit(i, run) for each entry.
  const auto for_each = [&](auto visit) {
    if (kForm != Form::kRows || feature.slots < 8) {
      JZCH_INDEPENDENT
      for (int32_t i = 0; i < count; ++i) visit(i, slots.Into(first + i));
      return;
    }
    for (int32_t begin = 0, run = slots.Into(first); begin < count; ++run) {
      const int32_t end = Min(count, (run + 1) * feature.slots - first);
      JZCH_INDEPENDENT
      for (int32_t i = begin; i < end; ++i) visit(i, run);
      begin = end;
    }
  };

  if (kForm == Form::kRows && feature.slots > 1) PrefetchRows(count);
  uint64_t* ids = terms_.ids + terms_.size;
  int32_t* table_ids = terms_.table_ids + terms_.size;
  for_each([&](int32_t i, int32_t run) {
    const Item item = ItemOf(inputs, feature, first + i, run, length.Into(first + i));
    ids[i] = item.id;
    table_ids[i] = item.table_index;
    bags_[i] = item.bag;
  });
  if (HasChecksum(feature)) {
    BagChecksum checksum{};
    for (int32_t i = 0; i < count; ++i) {
      checksum.Add(EntryTerm(feature, {ids[i], table_ids[i], bags_[i], 1}));
    }
    piece_->checksum.Add(checksum);
  }

  float* weights = terms_.weights + terms_.size;
  if (feature_.weighted()) {
    feature.weights = Max(feature_.weights, 0);
    for_each(
        [&](int32_t i, int32_t run) { weights[i] = WeightOf(inputs, feature, first + i, run); });
  } else {
    std::fill_n(weights, count, 1.0F);
  }
}

// Sets the table index to kNone for each entry that is missing, or is in no bag of the piece.
// Returns the number of entries that are present.
int32_t TermReader::MarkMissing(int32_t count) {
  const uint32_t table_count = stack_.table_count, first_bag = piece_->first_bag;
  const uint32_t bags = piece_->end_bag - first_bag;
  const int32_t first = feature_.first_entry + next_;
  int32_t *table_ids = terms_.table_ids + terms_.size, *entries = terms_.entries + terms_.size;
  int32_t missing = 0;
  JZCH_INDEPENDENT
  for (int32_t i = 0; i < count; ++i) {
    const int32_t no_table = static_cast<uint32_t>(table_ids[i]) < table_count ? 0 : kNone;
    const int32_t no_bag = bags_[i] - first_bag < bags ? 0 : kNone;
    table_ids[i] |= no_table | no_bag;
    missing -= no_table | no_bag;
    entries[i] = first + i;
  }
  return count - missing;
}

void TermReader::Decode(int32_t count) {
  const auto decode = [&](auto form) {
    feature_.jagged() ? DecodeAs<form, true>(count) : DecodeAs<form, false>(count);
  };
  switch (feature_.form) {
    case Form::kFlat:
      return decode(std::integral_constant<Form, Form::kFlat>{});
    case Form::kArrays:
      return decode(std::integral_constant<Form, Form::kArrays>{});
    case Form::kRows:
      return decode(std::integral_constant<Form, Form::kRows>{});
  }
}

// Writes the entries' Records, if a gradient is wanted. The scales are only the weights so far, and
// are multiplied by each bag's factor when the bag is closed.
void TermReader::Record(int32_t count) const {
  const Records& records = stack_.records;
  if (records.low == nullptr) return;
  const int32_t first = feature_.first_entry + next_, at = terms_.size;
  const int32_t place = feature_.place, step = feature_.step;
  uint32_t *low = records.low + first, *high = records.high + first;
  int32_t *table_ids = records.table_ids + first, *bag_ids = records.bag_ids + first;
  JZCH_INDEPENDENT
  for (int32_t i = 0; i < count; ++i) {
    low[i] = static_cast<uint32_t>(terms_.ids[at + i]);
    high[i] = static_cast<uint32_t>(terms_.ids[at + i] >> 32);
    table_ids[i] = terms_.table_ids[at + i];
    const int32_t bag = bags_[i] & ~(terms_.table_ids[at + i] >> 31);  // 0 if the id is missing.
    bag_ids[i] = place + bag * step;
  }
  if (records.scales != nullptr) std::copy_n(terms_.weights + at, count, records.scales + first);
}

void TermReader::DropMissing(int32_t count, int32_t present) {
  const int64_t at = terms_.size;
  std::fill_n(stack_.records.rows + feature_.first_entry + next_, count, kNone);
  for (int64_t i = 0, kept = 0; kept < present; ++i) {
    const int32_t table_index = terms_.table_ids[at + kept] = terms_.table_ids[at + i];
    terms_.ids[at + kept] = terms_.ids[at + i];
    terms_.weights[at + kept] = terms_.weights[at + i];
    terms_.entries[at + kept] = terms_.entries[at + i];
    bags_[kept] = bags_[i];
    kept += table_index != kNone ? 1 : 0;
  }
}

void TermReader::Rescale(int32_t first, int32_t last, float factor) const {
  float* scales = stack_.records.scales;
  for (int32_t entry = first; scales != nullptr && entry <= last; ++entry) scales[entry] *= factor;
}

// Ends the open bag just before `term`, and writes zeros for the empty bags between it and `bag`.
void TermReader::CloseUpTo(int32_t bag, int32_t term) {
  if (open_.count > 0) {
    float factor = 1;
    if (feature_.combiner != Combiner::kSum) {
      factor = FactorOf(feature_.combiner, feature_.jagged()
                                               ? CountOf(request_.inputs, feature_, open_.number)
                                               : open_.count);
      Rescale(open_.first, open_.last, factor);
    }
    const auto kind = open_.last - open_.first < kChunk ? SumEnd::kBag : SumEnd::kLastChunk;
    *sum_end_++ = {term, kind, feature_.PlaceOf(open_.number), factor};
  }
  for (int32_t empty = open_.number + 1; empty < bag; ++empty) {
    FillVector(request_.out, feature_.PlaceOf(empty), stack_.width, 0);
  }
}

// Finds where bags and chunks end among the new terms. An entry whose bag is lower than the open
// one is out of order. It is added to the open bag, so that no output vector is written twice.
void TermReader::CutIntoBags(int32_t count) {
  int32_t ends[Terms::kBlock];
  int64_t runs = 0;
#pragma GCC unroll 4
  for (int32_t i = 1; i < count; ++i) {
    ends[runs] = i;
    runs += bags_[i] != bags_[i - 1] ? 1 : 0;
  }
  ends[runs++] = count;

  const int32_t at = terms_.size;
  const int32_t* entries = terms_.entries + at;
  for (int32_t run = 0, begin = 0; run < runs; begin = ends[run++]) {
    if (bags_[begin] > open_.number) {
      CloseUpTo(bags_[begin], at + begin);
      open_ = {bags_[begin], 0, entries[begin], 0, int64_t{entries[begin]} + kChunk};
    }
    open_.count += ends[run] - begin;
    open_.last = entries[ends[run] - 1];
    while (open_.last >= open_.chunk_end) {
      while (entries[begin] < open_.chunk_end) ++begin;
      *sum_end_++ = {at + begin, SumEnd::kEarlierChunk, 0, 1};
      open_.chunk_end += ((entries[begin] - open_.chunk_end) / kChunk + 1) * kChunk;
    }
  }
}

// A faster CutIntoBags, for complete bags of one length with no entry missing.
void TermReader::CutEvenly(int32_t count, int32_t length) {
  const int32_t at = terms_.size, first_bag = bags_[0], bags = count / length;
  const int32_t place = feature_.PlaceOf(first_bag), step = feature_.step;
  const float factor = FactorOf(feature_.combiner, length);
  CloseUpTo(first_bag, at);
  SumEnd* sum_ends = sum_end_;
  for (int32_t i = 0; i < bags; ++i) {
    sum_ends[i] = {at + (i + 1) * length, SumEnd::kBag, place + i * step, factor};
  }
  sum_end_ += bags;
  open_ = {first_bag + bags - 1, 0, 0, 0, 0};
  if (factor != 1) Rescale(terms_.entries[at], terms_.entries[at + count - 1], factor);
}

// Reads as many of the piece's entries as there is room for. Short, equal bags are not split.
void TermReader::Append() {
  // Jagged bags take the same path as long ones.
  const int32_t length = feature_.jagged() ? kChunk + 1 : feature_.length();
  int32_t count = Min(piece_->end - next_, Terms::kBlock - terms_.size);
  if (length <= kChunk) count -= count % length;
  Decode(count);
  const int32_t present = MarkMissing(count);
  Record(count);
  if (present < count) DropMissing(count, present);
  if (present == count && length <= kChunk) {
    CutEvenly(count, length);
  } else if (present > 0) {
    CutIntoBags(present);
  }
  terms_.weighted |= feature_.weighted();
  terms_.size += present;
  next_ += count;
}

void TermReader::Fill() {
  terms_.stack = piece_->feature->stack;
  terms_.size = 0;
  terms_.weighted = false;
  sum_end_ = terms_.sum_ends;
  while (piece_ != end_ && piece_->feature->stack == terms_.stack &&
         Terms::kBlock - terms_.size >= kChunk) {
    if (!started_) StartPiece();
    if (next_ < piece_->end) Append();
    if (next_ < piece_->end) continue;
    CloseUpTo(piece_->end_bag, terms_.size);
    ++piece_;
    started_ = false;
  }
  std::fill_n(sum_end_, Terms::kPrefetchSumEnds + 1, SumEnd{INT32_MAX, SumEnd::kBag, 0, 1});
}

bool TermReader::Next() {
  if (piece_ == end_) return false;
  Vectorised([this] { Fill(); });
  return true;
}

void InvalidateFeature(const Request& request, const Feature& feature) {
  const Request::Stack& stack = request.stacks[feature.stack];
  for (int32_t bag = 0; bag < feature.bags; ++bag) {
    FillVector(request.out, feature.PlaceOf(bag), stack.width, NAN);
  }
  for (int32_t* words : {stack.records.rows, stack.records.table_ids}) {
    if (words != nullptr) std::fill_n(words + feature.first_entry, feature.size, kNone);
  }
}

}  // namespace jzch::cpu
