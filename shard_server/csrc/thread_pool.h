// The one thread pool that every kernel runs on.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace shardline {

// Each thread gets a run of consecutive tasks, which keeps memory streams long, and steals from the
// far end of the others' when done. A job waits only for tasks that were taken, so a thread that
// lost its core to another process holds up one task at most.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(queues_.size()); }

  // Calls body(task) for each task in [0, tasks). The caller works too; one caller at a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1 || size() == 1) {
      for (int task = 0; task < tasks; ++task) body(task);
      return;
    }
    dispatch(tasks, [](const void* b, int task) { (*static_cast<const Body*>(b))(task); }, &body);
  }

  // Workers wake for the first job that needs them, and then spin between jobs until this.
  void rest() { awake_ = false; }

 private:
  using Call = void (*)(const void*, int);
  struct alignas(64) Queue {
    std::atomic<uint64_t> range{0};  // next task in the low half, end in the high
  };

  void dispatch(int tasks, Call call, const void* body);
  void drain(int self);
  void work(int self);

  std::vector<Queue> queues_;
  std::vector<std::thread> workers_;
  Call call_ = nullptr;
  const void* body_ = nullptr;
  alignas(64) std::atomic<uint32_t> job_{0};
  std::atomic<bool> awake_{false};
  alignas(64) std::atomic<int> unfinished_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
};

// One turn of a spin loop. Gives up the core now and then, for when threads outnumber cores.
void relax(unsigned turn);

// A buffer of this thread's, aligned to a cache line. `shared` is for what a kernel prepares for
// all its tasks, `task` for within one task; the rest hold a kernel's lists.
enum class Scratch { shared, task, order, products, cuts, count };
void* scratch(Scratch which, size_t bytes);

}  // namespace shardline
