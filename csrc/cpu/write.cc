// A write on the CPU: an optimizer's update or an edit, fused with admission and eviction, in
// place.
//
// It runs two parallel jobs, each over all the stacks. In the first, a task takes a piece of a
// batch, finds each entry's row from its hint or the index, and sorts the entries by segment
// (partition.h). In the second, a task owns a range of segments, so nothing is locked. For each
// segment, it takes these steps:
//   1. It groups the entries by id (groups.h).
//   2. It evicts, and gives rows to the new ids (admit.h).
//   3. It sums each id's gradients (group_sums.h), and applies the rule to its row or stores its
//      value (row_writers.h).
#include <algorithm>
#include <cstdio>
#include <deque>
#include <stdexcept>

#include "common/bookkeeping.h"
#include "common/faults.h"
#include "cpu/admit.h"
#include "cpu/kernels.h"
#include "cpu/row_writers.h"

namespace jzch::cpu {
namespace {

// Chooses the number of tasks for a stack. Long tasks restart their prefetch pipelines less often,
// but several tasks for each thread balance the load.
int64_t CountTasks(int64_t threads, int64_t size, int64_t segments) {
  return std::clamp<int64_t>(Max(size / 8192, Min(size / 1024, 8 * threads)), 1, segments);
}

void Raise(Fault fault) {
  if (fault != kNoFault) throw std::invalid_argument(Explain(fault));
}

uint64_t Dropped(const Table& table) {
  uint64_t total = 0;
  for (int32_t segment = 0; segment < table.segments; ++segment) {
    total += table.heads[segment].dropped;
  }
  return total;
}

class StackWriter {
 public:
  StackWriter(const WriteCall& call, int64_t threads)
      : call_(call),
        write_rows_(WriterOf(call)),
        partition_(RouterOf(call.table), call.batch, &call.table, call.trusts_hints, threads),
        dropped_(Dropped(call.table)) {
    // Zero asks for huge pages, but a restored or copied table was not made by it.
    const Table& table = call.table;
    const size_t rows = size_t{1} * table.segments * table.rows;
    AdviseHugePages(table.weights, rows * RowBytes(table));
    AdviseHugePages(table.slots, rows * sizeof(Slot));
    AdviseHugePages(table.index, sizeof(Bucket) * table.segments * table.buckets);
    AdviseHugePages(call.state, rows * call.state_width * sizeof(uint32_t));
  }

  const Partition& partition() const { return partition_; }

  void WriteSegments(int32_t first, int32_t end) const {
    Groups groups(partition_, first, end);
    const GroupSums gradients(call_.values, AppliesRule(call_) ? call_.table.width : 0);
    for (int32_t segment = first; segment < end; ++segment) {
      if (segment + 1 < end) PrefetchSegment(segment + 1);
      groups.Gather(segment);
      if (AssignRows(call_, segment, groups) && groups.size() > 0) {
        write_rows_(call_, Now(call_, call_.table.heads[segment]), groups, gradients);
      }
      if ((call_.control->phases & kFinish) != 0) RecordFinish(call_, segment);
    }
  }

  // Prints a line when an update brings the ids dropped on this device to 1, 10, 100 and so on.
  // Python warns only in a host call, and a training loop may make none for a long time.
  void ReportDrops() const {
    uint64_t mark = 1;
    while (mark <= dropped_ && mark < UINT64_MAX / 10) mark *= 10;
    const unsigned long long dropped = Dropped(call_.table);
    if (!IsUpdate(call_) || dropped < mark) return;
    fprintf(stderr,
            "jzch: a table of width %d is full, and has dropped the gradients of %llu ids. Give it "
            "more capacity; see jzch.stats.\n",
            call_.table.width, dropped);
  }

 private:
  // Prefetches the rows of a segment with few entries. Its own loops are too short for their
  // prefetches to arrive in time.
  void PrefetchSegment(int32_t segment) const {
    if (partition_.size(segment) > 2 * kPrefetchDistance) return;
    partition_.ForEachSlice(segment, [&](const Entry* entries, int32_t count) {
      for (int32_t i = 0; i < count; ++i) PrefetchRow(call_, Max(entries[i].row, 0));
    });
  }

  const WriteCall& call_;
  RowWriter write_rows_;
  Partition partition_;
  uint64_t dropped_;
};

void WriteAll(const Workers& workers, const std::deque<StackWriter>& stacks) {
  struct Task {
    const StackWriter* stack;
    int32_t first, end;
  };
  std::vector<const Partition*> partitions;
  std::vector<Task> tasks;
  int64_t work = 0;
  for (const StackWriter& stack : stacks) {
    partitions.push_back(&stack.partition());
    const int64_t size = stack.partition().batch().size;
    const int64_t segments = stack.partition().router().segments;
    const int64_t parts = CountTasks(workers.threads, size, segments);
    for (int64_t part = 0; part < parts; ++part) {
      tasks.push_back({&stack, static_cast<int32_t>(segments * part / parts),
                       static_cast<int32_t>(segments * (part + 1) / parts)});
    }
    work += size;
  }
  Partition::SortAll(workers, partitions);
  RunTasks(workers, static_cast<int64_t>(tasks.size()), work,
           [&](int64_t i) { tasks[i].stack->WriteSegments(tasks[i].first, tasks[i].end); });
}

}  // namespace

void Write(const Workers& workers, const std::vector<WriteCall>& calls) {
  for (const WriteCall& call : calls) {
    for (int32_t i = 0; i < call.table.segments; ++i) Raise(CheckSegment(call, i));
  }
  std::deque<StackWriter> stacks;
  for (const WriteCall& call : calls) {
    // A step with no phases is skipped, but not on a cache. An id that was not fetched reads NaN,
    // so a loop that skips steps with NaN would otherwise skip them all, and never see the fault.
    const bool is_skipped = (call.control->phases & ~kAudit) == 0 && !IsCache(call.table.heads[0]);
    if (!is_skipped && !call.is(Operation::kAudit)) stacks.emplace_back(call, workers.threads);
  }
  WriteAll(workers, stacks);
  for (const StackWriter& stack : stacks) stack.ReportDrops();
  for (const WriteCall& call : calls) {
    if ((call.control->phases & kAudit) == 0) continue;
    for (int32_t i = 0; i < call.table.segments; ++i) Raise(Audit(call.table.heads[i]));
  }
}

}  // namespace jzch::cpu
