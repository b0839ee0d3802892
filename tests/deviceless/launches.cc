// Makes the calls named on its input, one a line, such as "lookup ids=8192 width=16". It is linked
// to the CUDA library's own objects and to runtime.cc, and prints "done" after each call's events.
#include <exception>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/kernels.h"
#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* jzch_initialize(XLA_FFI_CallFrame* frame);
extern "C" const char* jzch_probe(int device);

namespace jzch {
namespace {

using Settings = std::map<std::string, int32_t>;

// One dummy buffer stands in for every array, since the host never reads the device's memory.
template <class T>
T* Array() {
  alignas(256) static char nothing[256];
  return reinterpret_cast<T*>(nothing);
}

Bytes Scratch(int64_t size) { return {Array<char>(), static_cast<size_t>(size)}; }

Table MakeTable(const Settings& settings) {
  Table table{};
  table.weights = Array<char>();
  table.slots = Array<Slot>();
  table.index = Array<Bucket>();
  table.free = Array<uint32_t>();
  table.heads = Array<Head>();
  table.layouts = Array<TableLayout>();
  table.sketch = Array<SketchLine>();
  table.table_count = table.sketch_lines = 1;
  table.segments = settings.at("segments");
  table.rows = settings.at("rows");
  table.buckets = table.rows / 8;
  table.width = settings.at("width");
  table.bf16 = settings.at("bf16") != 0;
  table.on_host = settings.at("on_host") != 0;
  return table;
}

Batch MakeBatch(const Settings& settings) {
  Batch batch{};
  batch.low = batch.high = Array<uint32_t>();
  batch.table_ids = Array<int32_t>();
  batch.size = settings.at("ids");
  batch.length = settings.at("length");
  batch.bags = batch.size / batch.length;
  if (settings.at("jagged") != 0) batch.bag_ids = Array<int32_t>();
  if (settings.at("hints") != 0) batch.hints = Array<int32_t>();
  return batch;
}

// Calls the exported handler as XLA does.
void Initialize() {
  XLA_FFI_Api api{};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) -> XLA_FFI_Error* {
    std::cerr << args->message << '\n';
    return Array<XLA_FFI_Error>();
  };
  XLA_FFI_CallFrame frame{};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (jzch_initialize(&frame) != nullptr) throw std::runtime_error("jzch_initialize failed");
}

// Probes a device from a thread that works on the other one.
void Probe(int device) {
  cudaSetDevice(1 - device);
  if (const char* failure = jzch_probe(device)) throw std::runtime_error(failure);
  int current = 0;
  cudaGetDevice(&current);
  if (current == device) throw std::runtime_error("the probe changed the caller's device");
}

template <class Stored>
void Lookup(const Stored& table, const Batch& batch, int32_t stacks, int64_t staging_bytes = 0) {
  Feature feature{};
  feature.size = batch.size;
  feature.bags = batch.bags;
  feature.bag_ids = batch.bag_ids != nullptr ? 0 : kNone;
  LookupCall<Stored> call{};
  int64_t bytes = stacks * staging_bytes;
  for (; feature.stack < stacks; ++feature.stack) {
    call.stacks.push_back({table, {}});
    call.features.push_back(feature);
    bytes += cuda::LookupScratchBytes(batch.size, table.width, batch.bags, feature.jagged());
  }
  cuda::Lookup(nullptr, call, Scratch(bytes));
}

void Call(const std::string& name, const Settings& settings) {
  if (cudaSetDevice(settings.at("device")) != cudaSuccess) throw std::runtime_error("no device");
  const Table table = MakeTable(settings);
  const Batch batch = MakeBatch(settings);
  const int32_t stacks = settings.at("stacks");
  const Bytes scratch =
      Scratch(stacks * cuda::ScratchBytes(batch.size, table.width, table.segments));
  if (name == "initialize") {
    Initialize();
  } else if (name == "probe") {
    Probe(settings.at("device"));
  } else if (name == "lookup") {
    const int64_t staging = cuda::StagingScratchBytes(batch.size, batch.size, RowBytes(table));
    Lookup(table, batch, stacks, table.on_host ? staging : 0);
  } else if (name == "frozen") {
    FrozenTable frozen{};
    frozen.width = table.width;
    Lookup(frozen, batch, stacks);
  } else if (name == "locate") {
    cuda::Locate(nullptr, {table, batch, false, Array<int32_t>(), Array<uint32_t>()});
  } else if (name == "merge") {
    MergeCall call{};
    call.router = {table.layouts, table.table_count, table.segments, 0};
    call.batch = batch;
    call.width = table.width;
    call.values = {Array<float>(), table.width, false};
    call.sums = Array<float>();
    call.sum_count = batch.size;
    cuda::Merge(nullptr, call, scratch);
  } else if (name == "move") {
    MoveCall call{};
    call.row_bytes = int64_t{table.width} * (table.bf16 ? 2 : 4);
    call.size = batch.size;
    cuda::Move(nullptr, call);
  } else if (name == "write") {
    WriteCall call{};
    call.table = table;
    call.batch = batch;
    call.operation = static_cast<Operation>(settings.at("operation"));
    call.rule = settings.at("rule");
    call.control = Array<Control>();
    call.policies.eviction = settings.at("eviction");
    call.policies.admission = settings.at("admission");
    call.timed = settings.at("timed");
    const int32_t unit = settings.at("unaligned") != 0 ? 1 : table.width;
    call.values = {Array<float>(), unit, settings.at("bf16_values") != 0};
    call.state = Array<uint32_t>();
    call.links = Array<Link>();
    cuda::Write(nullptr, std::vector<WriteCall>(stacks, call), scratch);
  } else {
    throw std::runtime_error("no such call");
  }
}

}  // namespace
}  // namespace jzch

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::istringstream words(line);
      std::string name, key;
      words >> name;
      jzch::Settings settings;
      while (std::getline(words >> std::ws, key, '=')) words >> settings[key];
      jzch::Call(name, settings);
    } catch (const std::exception& error) {
      std::cerr << line << ": " << error.what() << '\n';
      return 1;
    }
    std::cout << "done\n";
  }
}
