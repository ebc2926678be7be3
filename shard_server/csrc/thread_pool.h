// The one thread pool that every kernel runs on.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace shardline {

// A parallel-for with work stealing. One call of run() is a job, and ends in a barrier.
//
// Each thread gets a range of consecutive tasks, so that it reads memory in one long stream. When
// it is done, it steals from the far end of other ranges. A job waits only for tasks that were
// claimed, so a thread that the OS has descheduled holds up one task at most.
class ThreadPool {
 public:
  // What the jobs of more than one task have added up to.
  struct Jobs {
    double count = 0, tasks = 0, seconds = 0;
  };

  // `nodes` is empty, or has the CPUs of each NUMA node. Equal runs of threads stay on them, so a
  // job's tasks go to the nodes in equal runs too.
  explicit ThreadPool(int threads, const std::vector<std::vector<int>>& nodes = {});
  ~ThreadPool();

  int nodes() const { return nodes_; }
  int size() const { return static_cast<int>(queues_.size()); }

  // Calls body(task) for each task in [0, tasks), and returns when all have finished. The calling
  // thread works too. Calls must not overlap or nest, and `body` must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1) return body(0);
    if (tasks)
      dispatch(tasks, [](const void* b, int task) { (*static_cast<const Body*>(b))(task); }, &body);
  }

  // Lets the workers sleep, unless a job comes very soon. The next job wakes them, and they spin
  // between jobs until this is called again.
  void sleep() { busy_ = false; }

  // Tells the workers what a coming job will read, so that they prefetch it whenever they wait.
  // Each node has `strips` consecutive strips, and divides every one among its threads.
  void expect(const uint8_t* data, size_t strip_bytes, int strips);

  std::optional<Jobs> jobs;  // set this to start counting

 private:
  using Call = void (*)(const void*, int);
  struct alignas(64) Queue {
    std::atomic<uint64_t> range{0};  // the next task in the low 32 bits, the end in the high
  };

  void dispatch(int tasks, Call call, const void* body);
  void drain(int queue, bool own);
  void work(int self);
  void prefetch(int self, size_t& offset) const;

  const int nodes_;
  std::vector<Queue> queues_;
  std::vector<std::thread> workers_;
  Call call_ = nullptr;
  const void* body_ = nullptr;
  alignas(64) std::atomic<uint32_t> job_{0};
  std::atomic<bool> busy_{false};
  // These may be read while they change. That can only waste a prefetch.
  std::atomic<const uint8_t*> expected_{nullptr};
  std::atomic<size_t> strip_bytes_{0}, strips_{0};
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
