#include "cpu/terms.h"

#include <algorithm>

#include "common/vectors.h"
#include "cpu/divisor.h"
#include "cpu/memory.h"
#include "cpu/simd.h"

namespace jzch::cpu {
namespace {

void FillVector(const Vectors<void>& out, int32_t place, int32_t width, float value) {
  if (out.narrow) {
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
  if (!HasBalance(feature_)) return;
  const Inputs& inputs = request_.inputs;
  for (int64_t bag = piece_->first_bag; feature_.form == Form::kRows && bag < piece_->end_bag;
       ++bag) {
    Prefetch(inputs.words + bag * inputs.row_words + feature_.links);
  }
  Balance balance{};
  for (int32_t bag = piece_->first_bag; bag < piece_->end_bag; ++bag) {
    balance.Add(BagTerm(inputs, feature_, bag));
  }
  piece_->balance = balance;
}

// A feature has only a few words of each row, so the hardware does not see the rows coming.
void TermReader::FetchRows(int32_t count) const {
  const Feature feature = feature_;
  const int64_t row_words = request_.inputs.row_words;
  const uint32_t* first = request_.inputs.words + next_ / feature.slots * row_words;
  const int64_t rows = (next_ + count - 1) / feature.slots - next_ / feature.slots + 1;
  const auto fetch = [&](int32_t at, size_t words) {
    for (int64_t row = 0; row < rows; ++row) {
      const uint32_t* own = first + row * row_words + at;
      Prefetch(own, words * sizeof(uint32_t));
      Prefetch(own + words - 1);
    }
  };
  fetch(feature.ids, size_t{2} * feature.slots);
  if (feature.jagged()) fetch(feature.owners, feature.slots);
  if (feature.weighted()) fetch(feature.weights, feature.slots);
}

template <Form kForm, bool kJagged>
void TermReader::DecodeAs(int32_t count) {
  const Inputs inputs = request_.inputs;
  Feature feature = feature_;
  feature.form = kForm;  // With these known, ItemOf has no branch.
  feature.owners = kJagged ? Max(feature.owners, 0) : kNone;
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

  if (kForm == Form::kRows && feature.slots > 1) FetchRows(count);
  uint64_t* ids = terms_.ids + terms_.size;
  int32_t* members = terms_.members + terms_.size;
  for_each([&](int32_t i, int32_t run) {
    const Item item = ItemOf(inputs, feature, first + i, run, length.Into(first + i));
    ids[i] = item.id;
    members[i] = item.member;
    bags_[i] = item.bag;
  });
  if (HasBalance(feature)) {
    Balance balance{};
    for (int32_t i = 0; i < count; ++i) {
      balance.Add(EntryTerm(feature, {ids[i], members[i], bags_[i], 1}));
    }
    piece_->balance.Add(balance);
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

// An entry that is missing, or in no bag of the piece, gets the member kNone. Returns the number of
// the others.
int32_t TermReader::MarkMissing(int32_t count) {
  const uint32_t member_count = stack_.member_count, first_bag = piece_->first_bag;
  const uint32_t bags = piece_->end_bag - first_bag;
  const int32_t first = feature_.first_entry + next_;
  int32_t *members = terms_.members + terms_.size, *entries = terms_.entries + terms_.size;
  int32_t missing = 0;
  JZCH_INDEPENDENT
  for (int32_t i = 0; i < count; ++i) {
    const int32_t no_member = static_cast<uint32_t>(members[i]) < member_count ? 0 : kNone;
    const int32_t no_bag = bags_[i] - first_bag < bags ? 0 : kNone;
    members[i] |= no_member | no_bag;
    missing -= no_member | no_bag;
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

// The scales get their factors as each bag is closed.
void TermReader::Record(int32_t count) const {
  const Records& records = stack_.records;
  if (records.low == nullptr) return;
  const int32_t first = feature_.first_entry + next_, at = terms_.size;
  const int32_t place = feature_.place, step = feature_.step;
  uint32_t *low = records.low + first, *high = records.high + first;
  int32_t *members = records.members + first, *owners = records.owners + first;
  JZCH_INDEPENDENT
  for (int32_t i = 0; i < count; ++i) {
    low[i] = static_cast<uint32_t>(terms_.ids[at + i]);
    high[i] = static_cast<uint32_t>(terms_.ids[at + i] >> 32);
    members[i] = terms_.members[at + i];
    const int32_t bag = bags_[i] & ~(terms_.members[at + i] >> 31);  // 0 if the id is missing.
    owners[i] = place + bag * step;
  }
  if (records.scales != nullptr) std::copy_n(terms_.weights + at, count, records.scales + first);
}

void TermReader::DropMissing(int32_t count, int32_t present) {
  const int64_t at = terms_.size;
  std::fill_n(stack_.records.rows + feature_.first_entry + next_, count, kNone);
  for (int64_t i = 0, kept = 0; kept < present; ++i) {
    const int32_t member = terms_.members[at + kept] = terms_.members[at + i];
    terms_.ids[at + kept] = terms_.ids[at + i];
    terms_.weights[at + kept] = terms_.weights[at + i];
    terms_.entries[at + kept] = terms_.entries[at + i];
    bags_[kept] = bags_[i];
    kept += member != kNone ? 1 : 0;
  }
}

void TermReader::Rescale(int32_t first, int32_t last, float factor) const {
  float* scales = stack_.records.scales;
  for (int32_t entry = first; scales != nullptr && entry <= last; ++entry) scales[entry] *= factor;
}

// Closes the open bag before this term, and gives zeros for the empty ones that follow it.
void TermReader::CloseUpTo(int32_t bag, int32_t term) {
  if (open_.count > 0) {
    float factor = 1;
    if (feature_.combiner != Combiner::kSum) {
      factor = FactorOf(feature_.combiner, feature_.jagged()
                                               ? CountOf(request_.inputs, feature_, open_.number)
                                               : open_.count);
      Rescale(open_.first, open_.last, factor);
    }
    const auto kind = open_.last - open_.first < kChunk ? Closing::kBag : Closing::kLastChunk;
    *closing_++ = {term, kind, feature_.PlaceOf(open_.number), factor};
  }
  for (int32_t empty = open_.number + 1; empty < bag; ++empty) {
    FillVector(request_.out, feature_.PlaceOf(empty), stack_.width, 0);
  }
}

// An entry whose bag is behind the open one stays in that, so no vector is written twice.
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
      *closing_++ = {at + begin, Closing::kEarlierChunk, 0, 1};
      open_.chunk_end += ((entries[begin] - open_.chunk_end) / kChunk + 1) * kChunk;
    }
  }
}

// The same for whole bags of one length, with no entry missing.
void TermReader::CutEvenly(int32_t count, int32_t length) {
  const int32_t at = terms_.size, first_bag = bags_[0], bags = count / length;
  const int32_t place = feature_.PlaceOf(first_bag), step = feature_.step;
  const float factor = FactorOf(feature_.combiner, length);
  CloseUpTo(first_bag, at);
  Closing* closings = closing_;
  for (int32_t i = 0; i < bags; ++i) {
    closings[i] = {at + (i + 1) * length, Closing::kBag, place + i * step, factor};
  }
  closing_ += bags;
  open_ = {first_bag + bags - 1, 0, 0, 0, 0};
  if (factor != 1) Rescale(terms_.entries[at], terms_.entries[at + count - 1], factor);
}

// Reads as many of the piece's entries as there is room for. Short, equal bags are not split.
void TermReader::Append() {
  const int32_t length = feature_.jagged() ? kChunk + 1 : feature_.length();  // As if long.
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
  closing_ = terms_.closings;
  while (piece_ != end_ && piece_->feature->stack == terms_.stack &&
         Terms::kBlock - terms_.size >= kChunk) {
    if (!started_) StartPiece();
    if (next_ < piece_->end) Append();
    if (next_ < piece_->end) continue;
    CloseUpTo(piece_->end_bag, terms_.size);
    ++piece_;
    started_ = false;
  }
  std::fill_n(closing_, Terms::kClosingsAhead + 1, Closing{INT32_MAX, Closing::kBag, 0, 1});
}

bool TermReader::Next() {
  if (piece_ == end_) return false;
  Vectorised([this] { Fill(); });
  return true;
}

void Spoil(const Request& request, const Feature& feature) {
  const Request::Stack& stack = request.stacks[feature.stack];
  for (int32_t bag = 0; bag < feature.bags; ++bag) {
    FillVector(request.out, feature.PlaceOf(bag), stack.width, NAN);
  }
  for (int32_t* words : {stack.records.rows, stack.records.members}) {
    if (words != nullptr) std::fill_n(words + feature.first_entry, feature.size, kNone);
  }
}

}  // namespace jzch::cpu
