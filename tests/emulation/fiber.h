// A stack that runs a task until the task pauses or ends. Switching makes no system call.
#pragma once

#include <cstddef>

namespace emulation {

class Fiber {
 public:
  Fiber();
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Sets what an idle fiber does when it is next resumed.
  void Assign(void (*task)()) { task_ = task; }
  bool idle() const { return task_ == nullptr; }

  void Resume();
  void Pause();  // Called by the task.

 private:
  [[noreturn]] static void Main(Fiber* fiber);

  void (*task_)() = nullptr;
  char* stack_;
  void* own_pointer_;
  void* caller_pointer_ = nullptr;
  [[maybe_unused]] const void* caller_stack_ = nullptr;  // For ASan.
  [[maybe_unused]] size_t caller_size_ = 0;
};

}  // namespace emulation
