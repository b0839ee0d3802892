#include "cpu/pieces.h"

#include <algorithm>
#include <utility>

namespace jzch::cpu {
namespace {

// Ends a piece of a jagged feature at the start of the bag that has this entry, which it finds by
// galloping back and bisecting. If the entry is padding, the piece ends at the entry itself.
void EndNear(const Inputs& inputs, int32_t entry, Piece& piece) {
  const auto bag_at = [&](int64_t at) {
    return ItemOf(inputs, *piece.feature, static_cast<int32_t>(at)).bag;
  };
  const int32_t bag = bag_at(entry);
  piece.end_bag = std::clamp(bag, piece.first_bag, piece.feature->bags);
  piece.end = entry;
  if (bag < piece.first_bag || bag >= piece.feature->bags) return;
  int64_t reach = 8;
  while (entry - reach > piece.begin && bag_at(entry - reach) >= bag) reach *= 2;
  for (int64_t low = Max<int64_t>(entry - reach, piece.begin); low < piece.end;) {
    const int64_t middle = (low + piece.end) / 2;
    if (bag_at(middle) < bag) {
      low = middle + 1;
    } else {
      piece.end = static_cast<int32_t>(middle);
    }
  }
}

// Ends a piece about part / parts of the way through its feature, between two bags.
void EndAt(const Inputs& inputs, int64_t part, int64_t parts, Piece& piece) {
  const Feature& feature = *piece.feature;
  piece.end_bag = static_cast<int32_t>(feature.bags * part / parts);
  piece.end = static_cast<int32_t>(feature.size * part / parts);
  if (!feature.jagged()) {
    piece.end = piece.end_bag * feature.length();
  } else if (piece.end < feature.size) {
    EndNear(inputs, piece.end, piece);
  }
}

}  // namespace

Pieces::Pieces(const std::vector<Feature>& features, const Inputs& inputs) {
  SmallVector<const Feature*> order;
  for (const Feature& feature : features) order.push_back(&feature);
  std::sort(order.begin(), order.end(), [](const Feature* a, const Feature* b) {
    return std::pair(a->stack, a->first_entry) < std::pair(b->stack, b->first_entry);
  });

  firsts_.push_back(0);
  int64_t assigned = 0;
  for (const Feature* feature : order) {
    const int64_t parts = CeilDiv(Max(feature->size, feature->bags), kIdsPerRead);
    Piece piece{feature, 0, 0, 0, 0, {}};
    for (int64_t part = 1; part <= parts; ++part) {
      piece.first_bag = piece.end_bag;
      piece.begin = piece.end;
      EndAt(inputs, part, parts, piece);
      pieces_.push_back(piece);
      work_ += Max(piece.end - piece.begin, piece.end_bag - piece.first_bag);
      if (work_ - assigned < kIdsPerRead * 3 / 4) continue;
      firsts_.push_back(pieces_.size());
      assigned = work_;
    }
  }
  if (firsts_[tasks()] < pieces_.size()) firsts_.push_back(pieces_.size());
}

std::vector<const Feature*> Pieces::NotIntact() const {
  std::vector<const Feature*> features;
  for (auto piece = pieces_.begin(); piece != pieces_.end();) {
    const Feature* feature = piece->feature;
    BagChecksum sum{};
    for (; piece != pieces_.end() && piece->feature == feature; ++piece) sum.Add(piece->checksum);
    if (!sum.intact()) features.push_back(feature);
  }
  return features;
}

}  // namespace jzch::cpu
