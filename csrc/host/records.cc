// The index of a HostStore. Python owns all the memory, so nothing here allocates or can fail.
//
// Rows are dense: the first `count` are in use, and each holds its key and then its record. The
// index is probed linearly. A slot is 0 when empty, and otherwise holds its row's number plus one
// in the low `slot_bits` bits, under as many bits of the key's hash as are left.
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "common/hash.h"

namespace jzch::host {

// These three are mirrored in jzch/ffi/_record_index.py.
struct Space {
  uint32_t* slots;
  uint8_t** blocks;
  int64_t slot_bits;
  int64_t block_bits;
  int64_t size;
  int64_t count;
};

struct Keys {
  uint64_t* ids;
  uint32_t* table_ids;
  int64_t count;
};

struct Change {
  Space* space;
  Keys keys;
  const uint8_t* records;
  Keys deleted;
};

namespace {

constexpr int64_t kKeyBytes = sizeof(uint64_t) + sizeof(uint32_t);
constexpr int64_t kCacheLine = 64;
constexpr int64_t kPrefetchBytes = 8 * kCacheLine;  // The hardware follows a longer row by itself.
constexpr int64_t kGroup = 64;

struct Key {
  uint64_t id;
  uint32_t table_index;

  static Key At(const Keys& keys, int64_t i) { return {keys.ids[i], keys.table_ids[i]}; }

  static Key Load(const uint8_t* row) {
    Key key{};
    memcpy(&key.id, row, sizeof id);
    memcpy(&key.table_index, row + sizeof id, sizeof table_index);
    return key;
  }

  void Store(uint8_t* row) const {
    memcpy(row, &id, sizeof id);
    memcpy(row + sizeof id, &table_index, sizeof table_index);
  }

  uint64_t Hash() const { return Mix64(id + (table_index + uint64_t{1}) * kGolden); }
  bool operator==(const Key& other) const {
    return id == other.id && table_index == other.table_index;
  }
};

class Index {
 public:
  explicit Index(const Space& space)
      : space_(space), mask_(static_cast<uint32_t>((uint64_t{1} << space.slot_bits) - 1)) {}

  uint8_t* Row(int64_t number) const {
    const int64_t within = number & ((int64_t{1} << space_.block_bits) - 1);
    return space_.blocks[number >> space_.block_bits] + within * (kKeyBytes + space_.size);
  }

  uint8_t* RowOf(uint32_t slot) const { return Row((slot & mask_) - 1); }

  uint32_t SlotFor(Key key, int64_t number) const {
    return (static_cast<uint32_t>(key.Hash()) & ~mask_) | static_cast<uint32_t>(number + 1);
  }

  // The key's slot, or the empty one where it belongs.
  uint32_t& Find(Key key) const {
    return Probe(key, [&](uint32_t slot) { return Key::Load(RowOf(slot)) == key; });
  }

  // Calls `visit(i, key, slot)` for each key. The slots of a group of keys are fetched together,
  // and then their rows, so that the cache misses overlap.
  template <typename Visit>
  void ForEach(const Keys& keys, Visit visit) const {
    const int64_t bytes = std::min(kKeyBytes + space_.size, kPrefetchBytes);
    for (int64_t first = 0; first < keys.count; first += kGroup) {
      const int64_t end = std::min(first + kGroup, keys.count);
      for (int64_t i = first; i < end; ++i) PrefetchSlot(Key::At(keys, i));
      const uint8_t* rows[kGroup];
      int64_t likely = 0;
      for (int64_t i = first; i < end; ++i) {
        const uint32_t slot = Probe(Key::At(keys, i), [](uint32_t) { return true; });
        if (slot) rows[likely++] = RowOf(slot);
      }
      for (int64_t i = 0; i < likely; ++i) {
        for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(rows[i] + at);
        __builtin_prefetch(rows[i] + bytes - 1);
      }
      for (int64_t i = first; i < end; ++i) visit(i, Key::At(keys, i), Find(Key::At(keys, i)));
    }
  }

  // Removes a slot and its row. The row numbered `last` moves into the gap, so rows stay dense.
  void Erase(uint32_t& slot, int64_t last) const {
    const int64_t number = (slot & mask_) - 1;
    auto hole = static_cast<uint32_t>(&slot - space_.slots);
    for (uint32_t at = (hole + 1) & mask_; space_.slots[at]; at = (at + 1) & mask_) {
      const uint32_t home = Home(Key::Load(RowOf(space_.slots[at])));
      if (((at - home) & mask_) >= ((at - hole) & mask_)) {
        space_.slots[hole] = space_.slots[at];
        hole = at;
      }
    }
    space_.slots[hole] = 0;
    if (number == last) return;
    const Key moved = Key::Load(Row(last));
    Find(moved) = SlotFor(moved, number);
    memcpy(Row(number), Row(last), kKeyBytes + space_.size);
  }

  // Enters every row into slots that are all empty.
  void Fill() const {
    for (int64_t first = 0; first < space_.count; first += kGroup) {
      const int64_t end = std::min(first + kGroup, space_.count);
      for (int64_t i = first; i < end; ++i) PrefetchSlot(Key::Load(Row(i)));
      for (int64_t i = first; i < end; ++i) {
        const Key key = Key::Load(Row(i));
        Probe(key, [](uint32_t) { return false; }) = SlotFor(key, i);
      }
    }
  }

 private:
  uint32_t Home(Key key) const { return key.Hash() >> (64 - space_.slot_bits); }

  // GCC deletes the calls of a function that only prefetches, unless it has inlined them first.
  [[gnu::always_inline]] void PrefetchSlot(Key key) const {
    __builtin_prefetch(space_.slots + Home(key));
  }

  // The first slot that is empty, or that has the key's hash bits and is accepted.
  template <typename Accept>
  uint32_t& Probe(Key key, Accept accept) const {
    const auto bits = static_cast<uint32_t>(key.Hash());
    for (uint32_t at = Home(key);; at = (at + 1) & mask_) {
      uint32_t& slot = space_.slots[at];
      if (slot == 0 || (((slot ^ bits) & ~mask_) == 0 && accept(slot))) return slot;
    }
  }

  const Space space_;
  const uint32_t mask_;
};

void Apply(const Change& change) {
  Space& space = *change.space;
  const Index index(space);
  index.ForEach(change.deleted, [&](int64_t, Key, uint32_t& slot) {
    if (slot) index.Erase(slot, --space.count);
  });
  index.ForEach(change.keys, [&](int64_t i, Key key, uint32_t& slot) {
    if (!slot) {
      key.Store(index.Row(space.count));
      slot = index.SlotFor(key, space.count++);
    }
    memcpy(index.RowOf(slot) + kKeyBytes, change.records + i * space.size, space.size);
  });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void jzch_records_get(const Space* space, const Keys* keys, bool* found, uint8_t* records) {
  const Index index(*space);
  const int64_t size = space->size;
  index.ForEach(*keys, [&](int64_t i, Key, uint32_t slot) {
    found[i] = slot != 0;
    if (slot) {
      memcpy(records + i * size, index.RowOf(slot) + kKeyBytes, size);
    } else {
      memset(records + i * size, 0, size);
    }
  });
}

// Each space must have rows and slots to spare for all of its keys.
void jzch_records_write(const Change* changes, int64_t count) {
  std::for_each(changes, changes + count, Apply);
}

// Copies out the rows from `first` on, as many as `keys` has room for.
void jzch_records_copy(const Space* space, int64_t first, const Keys* keys, uint8_t* records) {
  const Index index(*space);
  for (int64_t i = 0; i < keys->count; ++i) {
    const uint8_t* row = index.Row(first + i);
    const Key key = Key::Load(row);
    keys->ids[i] = key.id;
    keys->table_ids[i] = key.table_index;
    memcpy(records + i * space->size, row + kKeyBytes, space->size);
  }
}

// Moves the space to other slots, which are all empty.
void jzch_records_reindex(Space* space, uint32_t* slots, int64_t slot_bits) {
  space->slots = slots;
  space->slot_bits = slot_bits;
  Index(*space).Fill();
}
}
#pragma GCC visibility pop

}  // namespace jzch::host
