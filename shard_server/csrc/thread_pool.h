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

// A parallel-for with work stealing. One call of run() is a job, and ends in a barrier.
//
// Each thread gets a range of consecutive tasks, so that it reads memory in one long stream. When
// it is done, it steals from the far end of the other ranges. A job waits only for tasks that were
// claimed, so a thread that the OS has descheduled holds up one task at most.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(queues_.size()); }

  // Calls body(task) for each task in [0, tasks), and returns when all have finished. The calling
  // thread works too. Calls must not overlap or nest, and `body` must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1 || size() == 1) {
      for (int task = 0; task < tasks; ++task) body(task);
      return;
    }
    dispatch(tasks, [](const void* b, int task) { (*static_cast<const Body*>(b))(task); }, &body);
  }

  // Lets the workers sleep. The next job wakes them, and they spin between jobs until this is
  // called again.
  void sleep() { awake_ = false; }

 private:
  using Call = void (*)(const void*, int);
  struct alignas(64) Queue {
    std::atomic<uint64_t> range{0};  // the next task in the low 32 bits, the end in the high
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

// One iteration of a spin loop. It yields now and then, in case threads outnumber cores.
void spin_wait(unsigned spins);

// Gives the calling thread's buffer of that kind, aligned to a cache line and not initialized. The
// next call for the same kind may move it. `shared` holds what a kernel prepares for all its tasks,
// and `task` what one task needs. The other kinds hold a kernel's lists of work.
enum class Scratch { shared, task, lists, matmuls, splits, count };
void* scratch(Scratch kind, size_t bytes);

}  // namespace shardline
