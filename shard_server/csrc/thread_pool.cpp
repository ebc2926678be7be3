#include "thread_pool.h"

#include <memory>

namespace shardline {

ThreadPool::ThreadPool(int threads) : queues_(threads) {
  for (int self = 1; self < threads; ++self) workers_.emplace_back([this, self] { work(self); });
}

ThreadPool::~ThreadPool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    awake_ = false;  // A spinning worker does not look at stopping_.
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int tasks, Call call, const void* body) {
  call_ = call;
  body_ = body;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int i = 0; i < size(); ++i) {
    const uint64_t begin = int64_t{tasks} * i / size(), end = int64_t{tasks} * (i + 1) / size();
    queues_[i].range.store(begin | end << 32, std::memory_order_release);
  }
  job_.fetch_add(1, std::memory_order_release);
  if (!awake_.load(std::memory_order_relaxed)) {
    std::unique_lock lock(mutex_);
    awake_ = true;
    lock.unlock();
    wake_.notify_all();
  }
  drain(0);
  for (unsigned spins = 1; unfinished_.load(std::memory_order_acquire); ++spins) spin_wait(spins);
}

// Runs this thread's tasks, then steals the others'. A late thread may claim a task of a newer job
// than the one it woke for. That is safe: it reads call_ and body_ only after the claim, and the
// job cannot end before this thread has counted the task as done.
void ThreadPool::drain(int self) {
  int done = 0;
  for (int i = 0; i < size(); ++i) {
    auto& range = queues_[(self + i) % size()].range;
    uint64_t seen = range.load(std::memory_order_relaxed);
    while (static_cast<uint32_t>(seen) < seen >> 32) {
      const uint64_t remaining = i == 0 ? seen + 1 : seen - (uint64_t{1} << 32);
      if (!range.compare_exchange_weak(seen, remaining, std::memory_order_acquire)) continue;
      call_(body_, static_cast<int>(i == 0 ? seen : remaining >> 32));
      ++done;
      seen = range.load(std::memory_order_relaxed);
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::work(int self) {
  uint32_t last = 0;
  for (unsigned spins = 1;; ++spins) {
    if (const uint32_t job = job_.load(std::memory_order_acquire); job != last) {
      last = job;
      drain(self);
      spins = 0;
    } else if (awake_.load(std::memory_order_relaxed)) {
      spin_wait(spins);
    } else {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return awake_ || stopping_; });
      if (stopping_) return;
    }
  }
}

void spin_wait(unsigned spins) {
  if (spins % 512 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void* scratch(Scratch kind, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  struct Buffer {
    std::unique_ptr<Line[]> lines;
    size_t count = 0;
  };
  thread_local Buffer buffers[static_cast<int>(Scratch::count)];
  Buffer& buffer = buffers[static_cast<int>(kind)];
  if (const size_t count = bytes / sizeof(Line) + 1; count > buffer.count)
    buffer = {std::unique_ptr<Line[]>(new Line[count]), count};
  return buffer.lines.get();
}

}  // namespace shardline
