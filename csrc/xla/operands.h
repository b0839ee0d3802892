// Checks the operands of each XLA FFI target and turns them into a kernel's call. Shapes, types and
// aliasing are checked here, for every backend. jzch/ffi/_kernels.py gives operands in this order.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/bookkeeping.h"
#include "common/features.h"
#include "common/frozen.h"
#include "common/rules.h"
#include "xla/ffi/api/ffi.h"
#include "xla/settings.h"

namespace jzch {

namespace ffi = ::xla::ffi;

// Throws the error of a failed check. It is out of line, so that a check that passes costs only a
// comparison.
[[noreturn, gnu::cold, gnu::noinline]] inline void Refuse(const char* what, const char* problem) {
  throw std::invalid_argument(std::string(what) + " " + problem);
}

inline void Require(bool holds, const char* what, const char* problem) {
  if (!holds) Refuse(what, problem);
}

template <class T>
using Span = ffi::Span<const T>;
using Words = Span<int32_t>;

// Views an attribute of int32 words as an array of structs.
template <class T>
Span<T> Structs(Words words, const char* name) {
  constexpr size_t kEach = sizeof(T) / sizeof(int32_t);
  Require(words.size() % kEach == 0, name, "has the wrong number of words");
  return {reinterpret_cast<const T*>(words.begin()), words.size() / kEach};
}

// Runs a handler's body, and returns what it throws as an error.
template <class Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jzch: ") + error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jzch: out of memory; use a smaller batch"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jzch: ") + error.what());
  }
}

// Reads a call's operands and results in order.
class Operands {
 public:
  Operands(ffi::RemainingArgs args, ffi::RemainingRets rets) : args_(args), rets_(rets) {}

  // Reads the arrays of a live stack. Only a stack that is written has its `free` and its `sketch`
  // among the operands.
  Table ReadTable(bool written, bool unaliased_weights = false) {
    Table table{};
    const Array weights = InPlace("weights", FloatType(PeekOperand("weights")), {kAny, kAny, kAny},
                                  written && !unaliased_weights);
    table.bf16 = weights.bf16();
    table.weights = weights.as<char>(16);
    const int64_t segments = table.segments = weights.size(0);
    const int64_t rows = table.rows = weights.size(1);
    table.width = weights.size(2);
    Require(table.weights != nullptr, "weights", "must not be empty");
    Require(table.width <= kMaxWidth, "weights", "are wider than 65,536");
    Require(segments * rows < kLimit, "weights", "have 2^31 - 1 rows or more on one device");
    table.slots = InPlace("slots", ffi::U32, {segments, rows, kWords<Slot>}, written).as<Slot>();
    const Array index = InPlace("index", ffi::U32, {segments, kAny, kWords<Bucket>}, written);
    table.index = index.as<Bucket>();
    table.buckets = index.size(1);
    Require(int64_t{table.buckets} * kBucketSize >= rows, "index", "is too small for the rows");
    if (written) table.free = InPlace("free", ffi::U32, {segments, rows}, true).as<uint32_t>();
    table.heads = InPlace("heads", ffi::U32, {segments, kWords<Head>}, written).as<Head>();
    if (written) {
      const Array sketch = InPlace("sketch", ffi::U32, {segments, kAny, kWords<SketchLine>}, true);
      table.sketch = sketch.as<SketchLine>();
      table.sketch_lines = sketch.size(1);
      Require(table.sketch_lines > 0, "sketch", "must not be empty");
    }
    const Array layout = Operand("layout", ffi::U32, {segments, kAny, kWords<TableLayout>});
    table.layouts = layout.as<TableLayout>();
    table.table_count = layout.size(1);
    Require(table.table_count > 0, "layout", "must not be empty");
    return table;
  }

  FrozenTable ReadFrozen(const StackSettings& settings) {
    const auto [storage, bf16, width, on_host] = settings;
    Require(storage >= kFloat32 && storage <= kInt4, "storage", "is unknown");
    FrozenTable table{};
    table.storage = static_cast<Storage>(storage);
    table.bf16 = bf16 != 0;
    table.width = width;
    Require(table.width > 0 && table.width <= kMaxWidth, "a vector", "must be 1 to 65,536 wide");
    const Array records =
        Operand("records", ffi::U32, {kAny, kAny, RecordWords(table.storage, table.width)});
    table.records = records.as<uint32_t>();
    const int64_t shards = table.shards = records.size(0);
    table.rows = records.size(1);
    Require(table.records != nullptr, "records", "must not be empty");
    Require(shards * table.rows < kLimit, "records", "have 2^31 - 1 rows or more on one device");
    const Array index = Operand("index", ffi::U32, {shards, kAny, kWords<FrozenBucket>});
    table.index = index.as<FrozenBucket>();
    table.buckets = index.size(1);
    Require(table.buckets > 1, "index", "needs a bucket, and one to end it");
    Require(shards * table.buckets < kLimit, "index", "has 2^31 - 1 buckets or more on one device");
    const Array layout = Operand("layout", ffi::U32, {shards, kAny, kAny});
    table.has_learned = layout.size(2) != kWords<FrozenLayout>;
    Require(!table.has_learned || layout.size(2) == kWords<FrozenLayout> + table.width, "layout",
            "must have 12 words for each table, or those and a vector");
    table.layouts = layout.as<FrozenLayout>();
    table.table_count = layout.size(1);
    Require(table.table_count > 0, "layout", "must not be empty");
    return table;
  }

  template <class Stored>
  LookupCall<Stored> Lookup(Span<StackSettings> stacks, Span<Feature> features, uint32_t inputs,
                            bool records) {
    LookupCall<Stored> call{};
    const Array out = Result("out", FloatType(PeekResult("out")), {kAny, kAny});
    call.out = {out.as<char>(16), out.size(1), out.bf16()};
    call.token = Result("token", ffi::U32, {2}).as<uint32_t>();
    Extents extents{};
    extents.elements = int64_t{out.size(0)} * out.size(1);
    SmallVector<int32_t> entries;
    for (const StackSettings& settings : stacks) {
      Stack<Stored>& stack = call.stacks.emplace_back();
      if constexpr (std::is_same_v<Stored, Table>) {
        stack.table = ReadTable(false);
        stack.table.on_host = settings.on_host != 0;
      } else {
        stack.table = ReadFrozen(settings);
      }
      const Array rows = Result("rows", ffi::S32, {kAny});
      entries.push_back(rows.size(0));
      if (records) stack.records = ReadRecords(rows.size(0));
      stack.records.rows = rows.as<int32_t>();
    }
    call.inputs = ReadInputs(inputs, extents);
    for (Feature feature : features) {
      // A call with a single flat batch leaves the sizes at 0, since they may not be known until
      // the program runs. They are then those of the arrays.
      if (feature.form == Form::kFlat && feature.bags == 0) {
        feature.size = extents.ids;
        feature.bags = out.size(0);
      }
      Require(feature.stack >= 0 && feature.stack < static_cast<int64_t>(stacks.size()),
              "a feature", "names no stack");
      const Stack<Stored>& stack = call.stacks[feature.stack];
      const bool is_scaled = feature.weighted() || feature.combiner != Combiner::kSum;
      Require(!records || feature.size == 0 || !is_scaled || stack.records.scales != nullptr,
              "scales", "are needed for a weighted or averaged feature");
      Require(Fits(feature, extents, call.out.unit, stack.table.width, entries[feature.stack]),
              "a feature", "does not fit the arrays");
      call.features.push_back(feature);
    }
    Require(CoverRecords(call.features, entries), "the features", "must share out the records");
    return call;
  }

  template <class Stored>
  SearchCall<Stored> Search(const Stored& table, int32_t table_index, bool alone) {
    SearchCall<Stored> call{};
    call.table = table;
    call.table_index = table_index;
    Require(table_index >= 0 && table_index < table.table_count, "table_index",
            "is not in the stack");
    call.alone = alone;
    const Array scores = Result("scores", ffi::F32, {kAny, kAny});
    const int32_t queries = scores.size(0);
    const int64_t k = call.k = scores.size(1);
    call.excluded = ReadBatch(queries);
    call.partition =
        Operand("partition", ffi::U32, {kWords<RowPartition>}).template as<RowPartition>();
    call.queries = Operand("queries", ffi::F32, {queries, table.width}).template as<float>();
    call.scores = scores.as<float>();
    call.low = Result("best low", ffi::U32, {queries, k}).as<uint32_t>();
    call.high = Result("best high", ffi::U32, {queries, k}).as<uint32_t>();
    call.present = Result("present", ffi::PRED, {queries, k}).as<bool>();
    call.token = Result("token", ffi::U32, {2}).as<uint32_t>();
    return call;
  }

  LocateCall Locate(bool for_fetch) {
    LocateCall call{};
    call.for_fetch = for_fetch;
    call.table = ReadTable(false);
    const Array rows = Result("rows", ffi::S32, {kAny});
    call.batch = ReadBatch(rows.size(0));
    Require(call.batch.size == call.batch.bags, "rows", "must have one entry an id");
    call.rows = rows.as<int32_t>();
    call.token = Result("token", ffi::U32, {2}).as<uint32_t>();
    return call;
  }

  MergeCall Merge(int32_t segments, int32_t width) {
    MergeCall call{};
    const Array layout = Operand("layout", ffi::U32, {kAny, kWords<TableLayout>});
    Require(segments > 0 && segments < kLimit, "segments", "must be positive");
    call.router = {layout.as<TableLayout>(), layout.size(0), segments, 0};
    call.width = width;
    call.batch = ReadValues(call.width, call.values);
    const int64_t size = call.batch.size;
    call.low = Result("merged low", ffi::U32, {size}).as<uint32_t>();
    call.high = Result("merged high", ffi::U32, {size}).as<uint32_t>();
    call.table_ids = Result("merged table_ids", ffi::S32, {size}).as<int32_t>();
    call.segments = Result("segments", ffi::S32, {size}).as<int32_t>();
    call.hashes = Result("hashes", ffi::U32, {size, 2}).as<uint32_t>();
    const Array sums = Result("sums", ffi::F32, {kAny, call.width});
    Require(sums.size(0) <= size, "sums", "must not outnumber the ids");
    call.sums = sums.as<float>(16);
    call.sum_count = sums.size(0);
    call.inverse = Result("inverse", ffi::S32, {size}).as<int32_t>();
    return call;
  }

  // Reads the operands of the next stack of a write.
  WriteCall Write(Operation operation, const WriteSettings& settings) {
    WriteCall call{};
    call.operation = operation;
    call.rule = settings.rule;
    call.policies = settings.policies;
    call.timed = settings.timed != 0;
    call.trusts_hints = settings.trusts_hints != 0;
    call.state_width = settings.state_width;
    const Table& table = call.table = ReadTable(true, settings.unaliased_weights != 0);
    const bool has_rule = IsUpdate(call) && WithRule(call.rule, [&](auto rule) {
                            Require(call.state_width == rule.kVectors * table.width + rule.kScalars,
                                    "optimizer state", "is not that of the rule");
                          });
    Require(has_rule || !AppliesRule(call), "rule", "is unknown");
    Require(call.state_width >= 0 && call.state_width <= kMaxStateWidth, "optimizer state",
            "has too many words for a row");
    if (call.state_width > 0) {
      const Shape shape = {table.segments, table.rows, 1, call.state_width};
      call.state = InPlace("optimizer state", ffi::U32, shape, settings.unaliased_state == 0)
                       .as<uint32_t>(16);
    }
    if (IsUpdate(call)) {
      call.links = InPlace("links", ffi::U32, {table.segments, kWords<Link>}, true).as<Link>();
    }
    call.control = Operand("control", ffi::U32, {kWords<Control>}).as<Control>();
    if (call.is(Operation::kAudit)) return call;
    call.batch = ReadValues(ValueWidth(call), call.values);
    Require(IsUpdate(call) || !call.values.bf16, "values", "must be float32");
    call.batch.hints = Optional("hints", ffi::S32, call.batch.size).as<int32_t>();
    return call;
  }

  // The array is a table's weights, or an optimizer's rows.
  MoveCall Move(bool puts, bool is_state) {
    const ffi::DataType type = PeekOperand("array").element_type();
    const Array array = is_state ? InPlace("array", type, {kAny, kAny, 1, kAny}, puts)
                                 : InPlace("array", type, {kAny, kAny, kAny}, puts);
    const Array segment = Operand("segment", ffi::S32, {kAny});
    const int32_t size = segment.size(0);
    const int64_t width = array.size(is_state ? 3 : 2);
    const Array row = Operand("row", ffi::S32, {size});
    const Array block =
        puts ? Operand("block", type, {size, width}) : Result("block", type, {size, width});
    Require(array.as<char>() != nullptr, "array", "must not be empty");
    Require(ffi::ByteWidth(type) % 2 == 0, "array", "must have elements of 16 bits or more");
    return {puts,
            array.as<char>(),
            array.size(0),
            array.size(1),
            width * static_cast<int64_t>(ffi::ByteWidth(type)),
            segment.as<int32_t>(),
            row.as<int32_t>(),
            size,
            block.as<char>()};
  }

  // Returns the next result as bytes. A lookup, a merge and a write have their scratch memory as a
  // last result.
  Bytes ReadBytes() {
    const ffi::AnyBuffer buffer = NextResult("a buffer");
    return {buffer.untyped_data(), buffer.size_bytes()};
  }

 private:
  static constexpr int64_t kAny = -1;
  static constexpr int64_t kLimit = int64_t{kMaxCount} + 1;
  template <class T>
  static constexpr int64_t kWords = sizeof(T) / sizeof(uint32_t);
  using Shape = std::initializer_list<int64_t>;

  class Array {
   public:
    Array(ffi::AnyBuffer buffer, const char* name, ffi::DataType type, Shape shape)
        : buffer_(buffer), name_(name) {
      Require(buffer.element_type() == type, name, "has the wrong type");
      Require(buffer.dimensions().size() == shape.size(), name, "has the wrong rank");
      const int64_t* actual = buffer.dimensions().begin();
      for (const int64_t expected : shape) {
        Require(expected == kAny || expected == *actual, name, "has the wrong shape");
        Require(*actual++ < kLimit, name, "has a dimension of 2^31 - 1 or more");
      }
    }

    int32_t size(size_t axis) const { return static_cast<int32_t>(buffer_.dimensions()[axis]); }

    bool bf16() const { return buffer_.element_type() == ffi::BF16; }

    // Returns the data, or null if the array is empty.
    template <class T>
    T* as(size_t alignment = alignof(T)) const {
      if (buffer_.element_count() == 0) return nullptr;
      void* data = buffer_.untyped_data();
      Require(reinterpret_cast<uintptr_t>(data) % alignment == 0, name_, "is misaligned");
      return static_cast<T*>(data);
    }

   private:
    ffi::AnyBuffer buffer_;
    const char* name_;
  };

  ffi::AnyBuffer PeekOperand(const char* name) const {
    const auto buffer = args_.get<ffi::AnyBuffer>(next_arg_);
    Require(buffer.has_value(), name, "is not among the operands");
    return *buffer;
  }

  ffi::AnyBuffer PeekResult(const char* name) const {
    auto buffer = rets_.get<ffi::AnyBuffer>(next_ret_);
    Require(buffer.has_value(), name, "is not among the results");
    return **buffer;
  }

  ffi::AnyBuffer NextResult(const char* name) {
    const ffi::AnyBuffer buffer = PeekResult(name);
    ++next_ret_;
    return buffer;
  }

  // Returns the type to require of an array that may be bfloat16 or float32.
  static ffi::DataType FloatType(ffi::AnyBuffer buffer) {
    return buffer.element_type() == ffi::BF16 ? ffi::BF16 : ffi::F32;
  }

  Array Operand(const char* name, ffi::DataType type, Shape shape) {
    const Array array(PeekOperand(name), name, type, shape);
    ++next_arg_;
    return array;
  }

  Array Result(const char* name, ffi::DataType type, Shape shape) {
    return {NextResult(name), name, type, shape};
  }

  // Reads an operand. If it is `written`, the next result must be the same buffer.
  Array InPlace(const char* name, ffi::DataType type, Shape shape, bool written) {
    const Array operand = Operand(name, type, shape);
    Require(!written || operand.as<char>() == Result(name, type, shape).as<char>(), name,
            "must be aliased to its result");
    return operand;
  }

  Batch ReadBatch(int32_t bags) {
    Batch batch{};
    const Array low = Operand("low", ffi::U32, {kAny});
    batch.low = low.as<uint32_t>();
    batch.size = low.size(0);
    batch.high = Operand("high", ffi::U32, {batch.size}).as<uint32_t>();
    batch.table_ids = Operand("table_ids", ffi::S32, {batch.size}).as<int32_t>();
    batch.bag_ids = Optional("bag_ids", ffi::S32, batch.size).as<int32_t>();
    batch.scales = Optional("scales", ffi::F32, batch.size).as<float>();
    batch.bags = bags;
    batch.length = bags == 0 ? 0 : batch.size / bags;
    Require(batch.bag_ids != nullptr || batch.length * bags == batch.size, "ids",
            "do not divide into equal bags");
    return batch;
  }

  // Reads values of this width, and then their batch. The batch's `bags` is set so that every bag
  // in range has a complete vector inside the array.
  Batch ReadValues(int32_t width, Values& values) {
    const Array array = Operand("values", FloatType(PeekOperand("values")), {kAny, kAny});
    values = {array.as<char>(16), array.size(1), array.bf16()};
    if (values.unit == width) return ReadBatch(array.size(0));
    Require(values.unit > 0 && width > 0 && width % values.unit == 0, "values",
            "have the wrong width");
    const Batch batch = ReadBatch(Max(array.size(0) - width / values.unit + 1, 0));
    Require(batch.bag_ids != nullptr || batch.size == 0, "bag_ids", "are needed for such values");
    return batch;
  }

  // `given` has a bit for each of the Inputs in turn, which says whether it is among the operands.
  Inputs ReadInputs(uint32_t given, Extents& extents) {
    const auto has_next = [&] { return (std::exchange(given, given >> 1) & 1) != 0; };
    const auto next = [&](const char* name, ffi::DataType type, auto*& data) {
      if (!has_next()) return 0;
      const Array array = Operand(name, type, {kAny});
      data = array.as<std::remove_reference_t<decltype(*data)>>();
      return array.size(0);
    };
    Inputs in{};
    extents.ids = next("low", ffi::U32, in.low);
    Require(next("high", ffi::U32, in.high) == extents.ids, "high", "has the wrong shape");
    extents.table_ids = next("table_ids", ffi::S32, in.table_ids);
    extents.present = next("present", ffi::PRED, in.present);
    extents.bag_ids = next("bag_ids", ffi::S32, in.bag_ids);
    extents.weights = next("weights", ffi::F32, in.weights);
    extents.tallies = next("tallies", ffi::S32, in.tallies);
    if (has_next()) {
      const Array words = Operand("words", ffi::U32, {kAny, kAny});
      in.words = words.as<uint32_t>();
      extents.examples = words.size(0);
      extents.row_words = in.row_words = words.size(1);
    }
    return in;
  }

  Records ReadRecords(int32_t size) {
    Records records{};
    records.low = Result("recorded low", ffi::U32, {size}).as<uint32_t>();
    records.high = Result("recorded high", ffi::U32, {size}).as<uint32_t>();
    records.table_ids = Result("recorded table_ids", ffi::S32, {size}).as<int32_t>();
    records.bag_ids = Result("recorded bag_ids", ffi::S32, {size}).as<int32_t>();
    const Array scales = Result("recorded scales", ffi::F32, {kAny});
    Require(scales.size(0) == size || scales.size(0) == 0, "scales", "must have one an id or none");
    records.scales = scales.as<float>();
    return records;
  }

  Array Optional(const char* name, ffi::DataType type, int32_t size) {
    const Array array = Operand(name, type, {kAny});
    Require(array.size(0) == size || array.size(0) == 0, name, "must be empty or have one an id");
    return array;
  }

  ffi::RemainingArgs args_;
  ffi::RemainingRets rets_;
  size_t next_arg_ = 0, next_ret_ = 0;
};

}  // namespace jzch
