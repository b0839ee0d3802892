#include "collections.h"

#include <cmath>
#include <map>
#include <numeric>
#include <tuple>

#include "columns.h"
#include "oracle.h"

namespace jzch {
namespace {

constexpr uint32_t kTables = 2;
constexpr int32_t kUnwritten = 0x7f7f7f7f;

struct Model {
  std::vector<int32_t> widths;  // The stacks' widths. Every third stack is bfloat16.
  int32_t features;
};

// The tables train by SGD at a rate of 1. Table m starts each vector from m + 1 in all columns.
std::vector<OwnedTable> TablesOf(const Model& model) {
  std::vector<OwnedTable> tables;
  for (const int32_t width : model.widths) {
    OwnedTable& table = tables.emplace_back(Sgd::kNumber, width, tables.size() % 3 == 1);
    constexpr uint32_t kEach = kSegments / kTables;
    const uint32_t run = 1U << tables.size() % 3;
    table.layouts.clear();
    for (uint32_t m = 0; m < kTables; ++m) {
      table.layouts.push_back({kEach, m * run, run, kTables * run, m, 5, kInitUniform,
                               static_cast<float>(m + 1), 0, m + 1, kMagic, 0});
    }
  }
  return tables;
}

// The features cycle through the forms and kinds of bags, so any twelve in a row cover them all. In
// the third stack all scales are 1.
std::vector<ColumnKind> KindsOf(std::mt19937& random, const Model& model) {
  constexpr int32_t kSlots[] = {1, 3, 25, 4, 0, 2, 1};
  std::vector<ColumnKind> kinds;
  for (int32_t i = 0; i < model.features; ++i) {
    ColumnKind kind{};
    kind.form = static_cast<Form>(i % 3);
    kind.jagged = i % 2 == 0;
    kind.stack =
        static_cast<int32_t>(i < 12 ? i % model.widths.size() : random() % model.widths.size());
    kind.table_index = static_cast<int32_t>(random() % kTables);
    kind.weighted = i % 4 >= 2 && kind.stack != 2;
    const bool sums = kind.form == Form::kFlat || kind.stack == 2;
    kind.combiner = sums ? Combiner::kSum : static_cast<Combiner>((i / 3 + 1) % 3);
    kind.slots = i == 13 ? kChunk + 9 : kSlots[i % 7];
    if (kind.form == Form::kRows) kind.slots = Max(kind.slots, 1);
    kind.pooled = kind.jagged || kind.slots == 0 || i % 5 != 0;
    kinds.push_back(kind);
  }
  return kinds;
}

struct OwnedRecords {
  OwnedRecords(size_t size, bool scaled)
      : rows(size, kUnwritten),
        table_ids(rows),
        bag_ids(rows),
        low(size),
        high(size),
        scales(scaled ? size : 0, NAN) {}

  Records records(bool wanted) {
    if (!wanted) return {rows.data(), nullptr, nullptr, nullptr, nullptr, nullptr};
    return {rows.data(), low.data(), high.data(), table_ids.data(), bag_ids.data(), scales.data()};
  }

  std::vector<int32_t> rows, table_ids, bag_ids;
  std::vector<uint32_t> low, high;
  std::vector<float> scales;
};

struct Options {
  bool bf16;  // Whether the output and its cotangent are bfloat16.
  bool unseen_zeros;
  bool trains;  // If this is false, no records are asked for, and the weights are fractions.
  bool cut;     // Whether some features are damaged, so that they are not intact.
};

// One lookup and its update. Pooled features lie side by side, and the others follow.
class Step {
 public:
  Step(std::mt19937& random, std::vector<OwnedTable>& tables, const std::vector<ColumnKind>& kinds,
       Options options)
      : options(options),
        tables(tables),
        columns(ColumnsOf(random, kinds, !options.trains)),
        arrays(columns) {
    for (const OwnedTable& table : tables) unit = std::gcd(unit, table.width);
    Place();
    vectors.assign(size_t{1} * numbers * unit * (options.bf16 ? 2 : 4), 0x7f);
    if (!options.cut) return;
    ++arrays.row(kExamples - 1)[arrays.links + 1];
    for (const Feature& feature : arrays.features) {
      if (feature.form == Form::kArrays && IsCut(feature)) ++arrays.tallies[feature.tallies + 3];
    }
  }

  bool IsCut(const Feature& feature) const {
    if (!options.cut || !feature.jagged()) return false;
    return feature.form == Form::kRows || (feature.form == Form::kArrays && !feature.weighted());
  }

  void Lookup(const Kernels& kernels) {
    uint32_t token[2];
    LookupCall<Table> call{
        {}, arrays.features, arrays.inputs(), out(), options.unseen_zeros, false, token};
    for (size_t i = 0; i < tables.size(); ++i) {
      call.stacks.push_back({tables[i].table(), records[i].records(options.trains)});
      call.stacks[i].table.on_host = i % 3 == 1;
    }
    kernels.Lookup(call);
  }

  // Maps::Train must have replaced `vectors` with the cotangent first.
  void Update(const Kernels& kernels, bool trusts_hints = true) {
    std::vector<WriteCall> calls;
    for (size_t i = 0; i < tables.size(); ++i) {
      WriteCall& call = calls.emplace_back(tables[i].NextWrite(Operation::kUpdate));
      const Records own = records[i].records(true);
      const auto size = static_cast<int32_t>(records[i].rows.size());
      const int32_t fitting = numbers - tables[i].width / unit + 1;
      call.batch = {own.low, own.high, own.table_ids, own.bag_ids, own.scales, size,
                    fitting, 0,        own.rows};
      call.values = {vectors.data(), unit, options.bf16};
      call.trusts_hints = trusts_hints;
    }
    kernels.Write(calls);
  }

  float Get(int32_t place, int32_t column) {
    return options.bf16 ? Widen(out().at<Bf16>(place)[column]) : out().at<float>(place)[column];
  }

  void Set(int32_t place, int32_t column, float value) {
    if (options.bf16) {
      out().at<Bf16>(place)[column] = Round<Bf16>(value);
    } else {
      out().at<float>(place)[column] = value;
    }
  }

  const Options options;
  std::vector<OwnedTable>& tables;
  const std::vector<Column> columns;
  OwnedInputs arrays;
  std::vector<OwnedRecords> records;
  std::vector<char> vectors;
  int32_t unit = 0, numbers = 0;

 private:
  static std::vector<Column> ColumnsOf(std::mt19937& random, const std::vector<ColumnKind>& kinds,
                                       bool fractions) {
    std::vector<Column> columns;
    columns.reserve(kinds.size());
    for (const ColumnKind& kind : kinds) columns.emplace_back(random, kind, fractions);
    return columns;
  }

  Vectors<void> out() { return {vectors.data(), unit, options.bf16}; }

  void Place() {
    const auto span = [&](const Feature& feature) { return tables[feature.stack].width / unit; };
    int32_t across = 0, next = 0;
    for (const Feature& feature : arrays.features) {
      across += feature.bags == kExamples ? span(feature) : 0;
    }
    numbers = kExamples * across;
    std::vector<int32_t> sizes(tables.size());
    for (Feature& feature : arrays.features) {
      const bool beside = feature.bags == kExamples;
      feature.step = beside ? across : span(feature);
      feature.place = beside ? std::exchange(next, next + span(feature))
                             : std::exchange(numbers, numbers + feature.bags * span(feature));
      feature.first_entry = sizes[feature.stack];
      sizes[feature.stack] += feature.size;
    }
    for (size_t i = 0; i < tables.size(); ++i) records.emplace_back(sizes[i], i != 2);
  }
};

// The reference: a std::map of the vectors that the tables should hold.
class Maps {
 public:
  void CheckLookup(Step& step) const {
    for (size_t i = 0; i < step.columns.size(); ++i) {
      CheckVectors(step, step.columns[i], step.arrays.features[i]);
      CheckRecords(step, step.columns[i], step.arrays.features[i]);
    }
  }

  // Makes up a cotangent, and applies the step to the map. A bag's cotangent is zero unless its
  // factor lets the terms add exactly.
  void Train(std::mt19937& random, Step& step) {
    std::map<Key, Vector> gradients;
    for (size_t i = 0; i < step.columns.size(); ++i) {
      const Column& column = step.columns[i];
      const Feature& feature = step.arrays.features[i];
      const int32_t width = step.tables[column.stack].width;
      const std::vector<float> factors = FactorsOf(column);
      for (int32_t bag = 0; bag < column.bags; ++bag) {
        const bool exact = std::fmod(factors[bag], 0.0625F) == 0;
        for (int32_t c = 0; c < width; ++c) {
          step.Set(feature.PlaceOf(bag), c, exact ? static_cast<float>(random() % 5) - 2 : 0);
        }
      }
      for (const Column::Entry& entry : column.entries) {
        if (!entry.present || step.IsCut(feature)) continue;
        Vector& sum = gradients.try_emplace(KeyOf(column, entry), width).first->second;
        for (int32_t c = 0; c < width; ++c) {
          sum[c] += entry.weight * factors[entry.bag] * step.Get(feature.PlaceOf(entry.bag), c);
        }
      }
    }
    for (const auto& [key, gradient] : gradients) {
      const auto [stack, table_index, id] = key;
      const OwnedTable& table = step.tables[stack];
      const RoundingNoise noise(Hash(table.layouts[table_index], id), table.control.step + 1);
      Vector& vector = vectors_.try_emplace(key, table.width, table_index + 1.0F).first->second;
      for (int32_t c = 0; c < table.width; ++c) {
        vector[c] -= gradient[c];
        if (table.bf16) vector[c] = Widen(Round<Bf16>(vector[c], noise[c]));
      }
    }
  }

 private:
  using Key = std::tuple<int32_t, int32_t, uint64_t>;
  using Vector = std::vector<float>;

  static Key KeyOf(const Column& column, const Column::Entry& entry) {
    return {column.stack, column.table_index, entry.id};
  }

  static std::vector<float> FactorsOf(const Column& column) {
    std::vector<float> factors;
    for (const int32_t count : column.Counts()) {
      const auto size = static_cast<float>(Max(count, 1));
      const float divisors[] = {1, size, std::sqrt(size)};
      factors.push_back(1 / divisors[static_cast<int>(column.combiner)]);
    }
    return factors;
  }

  void CheckVectors(Step& step, const Column& column, const Feature& feature) const {
    const int32_t width = step.tables[column.stack].width;
    const Vector unseen(width, step.options.unseen_zeros ? 0 : column.table_index + 1.0F);
    std::vector<std::vector<Vector>> chunks(column.bags);
    for (int32_t i = 0, first = 0; i < column.size(); ++i) {
      const Column::Entry& entry = column.entries[i];
      if (!entry.present) continue;
      if (chunks[entry.bag].empty()) first = i;
      chunks[entry.bag].resize((i - first) / kChunk + 1, Vector(width));
      const auto found = vectors_.find(KeyOf(column, entry));
      const Vector& vector = found != vectors_.end() ? found->second : unseen;
      for (int32_t c = 0; c < width; ++c) chunks[entry.bag].back()[c] += entry.weight * vector[c];
    }
    const std::vector<float> factors = FactorsOf(column);
    for (int32_t bag = 0; bag < column.bags; ++bag) {
      for (int32_t c = 0; c < width; ++c) {
        float sum = 0;
        for (const Vector& chunk : chunks[bag]) sum += chunk[c];
        sum *= factors[bag];
        if (step.options.bf16) sum = Widen(Round<Bf16>(sum));
        const float got = step.Get(feature.PlaceOf(bag), c);
        Check(step.IsCut(feature) ? std::isnan(got) : got == sum, "a feature equals the map's");
      }
    }
  }

  void CheckRecords(const Step& step, const Column& column, const Feature& feature) const {
    const OwnedRecords& records = step.records[column.stack];
    const OwnedTable& table = step.tables[column.stack];
    const std::vector<float> factors = FactorsOf(column);
    for (int32_t i = 0, at = feature.first_entry; i < column.size(); ++i, ++at) {
      const Column::Entry& entry = column.entries[i];
      const bool counts = entry.present && !step.IsCut(feature);
      const bool is_held = entry.present && vectors_.count(KeyOf(column, entry)) != 0;
      const int32_t row = records.rows[at];
      Check(row < 0 ? !(is_held && counts)
                    : is_held && Holds(table.slots.at(row), entry.id) &&
                          HasSegment(table.layouts[column.table_index], row / kRows),
            "an entry has the row of its id");
      if (!step.options.trains) continue;
      Check(records.table_ids[at] == (counts ? column.table_index : kNone),
            "a table index is recorded");
      Check(records.bag_ids[at] >= 0 && records.bag_ids[at] < step.numbers, "a bag id is in range");
      if (!counts) continue;
      const float scale = records.scales.empty() ? 1 : records.scales[at];
      Check(Join(records.low[at], records.high[at]) == entry.id &&
                records.bag_ids[at] == feature.PlaceOf(entry.bag) &&
                scale == entry.weight * factors[entry.bag],
            "an entry is recorded");
    }
  }

  std::map<Key, Vector> vectors_;
};

// The outputs of these models have a `unit` of 1, of 8, and of the full width.
std::vector<Model> Models() {
  return {{{3, 1, 8, 5, 13, 2, 4, 7, 6, 133}, 40}, {{16, 64, 8, 40}, 13}, {{32}, 6}};
}

template <class Word>
void Scramble(std::mt19937& random, std::vector<Word>& words, uint32_t one_in) {
  for (Word& word : words) {
    if (random() % one_in != 0) continue;
    const uint32_t bits = random();
    word = static_cast<Word>(bits >> random() % 32);
  }
}

}  // namespace

void RunCollections(const Kernels& kernels) {
  std::mt19937 random(5);
  bool bf16 = false;
  for (const Model& model : Models()) {
    std::vector<OwnedTable> tables = TablesOf(model);
    const std::vector<ColumnKind> kinds = KindsOf(random, model);
    Maps maps;
    for (int turn = 0; turn < 3; ++turn) {
      bf16 = !bf16;
      Step step(random, tables, kinds, {bf16, turn == 1, turn < 2, turn == 0});
      step.Lookup(kernels);
      maps.CheckLookup(step);
      if (!step.options.trains) continue;
      maps.Train(random, step);
      step.Update(kernels);
    }
  }
}

void RunCollectionsOnGarbage(const Kernels& kernels) {
  std::mt19937 random(6);
  const Model model{{5, 20, 10}, 14};
  std::vector<OwnedTable> tables = TablesOf(model);
  const std::vector<ColumnKind> kinds = KindsOf(random, model);
  for (OwnedTable& table : tables) table.policies.eviction = kLru;
  for (const uint32_t one_in : {50, 1}) {
    Step step(random, tables, kinds, {one_in == 1, false, true, false});
    Scramble(random, step.arrays.words, one_in);
    for (auto* words : {&step.arrays.bag_ids, &step.arrays.tallies}) {
      Scramble(random, *words, one_in);
    }
    step.Lookup(kernels);
    for (OwnedRecords& records : step.records) {
      for (auto* words : {&records.rows, &records.bag_ids}) Scramble(random, *words, one_in + 1);
    }
    // Wrong hints that are trusted must stay in bounds, but they may send two ids to one row.
#ifdef __SANITIZE_THREAD__
    step.Update(kernels, false);
#else
    step.Update(kernels);
#endif
  }
}

}  // namespace jzch
