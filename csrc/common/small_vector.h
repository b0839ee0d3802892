// A vector for the host that allocates nothing while it is short. Most lookups have one stack and
// one feature, and allocations would be a good part of a small one's time.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

namespace jzch {

template <class T>
class SmallVector {
 public:
  void push_back(const T& item) {
    if (size_ < kFew) {
      few_[size_] = item;
    } else {
      if (size_ == kFew) many_.assign(few_.begin(), few_.end());
      many_.push_back(item);
    }
    ++size_;
  }

  size_t size() const { return size_; }

  T* begin() { return size_ <= kFew ? few_.data() : many_.data(); }
  const T* begin() const { return size_ <= kFew ? few_.data() : many_.data(); }
  T* end() { return begin() + size_; }
  const T* end() const { return begin() + size_; }
  T& operator[](size_t i) { return begin()[i]; }
  const T& operator[](size_t i) const { return begin()[i]; }

 private:
  static constexpr size_t kFew = 2;

  size_t size_ = 0;
  std::array<T, kFew> few_{};
  std::vector<T> many_;
};

}  // namespace jzch
