#include "thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>

namespace shardline {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than Python takes between the native calls of a step, so that those need not wake threads.
constexpr auto kLinger = std::chrono::microseconds(500);
constexpr size_t kMaxPrefetchBytes = 256 << 10;  // for one thread; its L2 cache holds this much

void keep_on([[maybe_unused]] std::thread& thread, [[maybe_unused]] const std::vector<int>& cpus) {
#if defined(__linux__)
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  pthread_setaffinity_np(thread.native_handle(), sizeof set, &set);  // a failure only costs time
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads, const std::vector<std::vector<int>>& nodes)
    : nodes_(std::max<int>(1, nodes.size())), queues_(threads) {
  for (int self = 1; self < threads; ++self) {
    workers_.emplace_back([this, self] { work(self); });
    if (nodes_ > 1) keep_on(workers_.back(), nodes[self * nodes_ / threads]);
  }
}

ThreadPool::~ThreadPool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    busy_ = false;  // A spinning worker does not look at stopping_.
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int tasks, Call call, const void* body) {
  const auto start = jobs ? Clock::now() : Clock::time_point{};
  call_ = call;
  body_ = body;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int i = 0; i < size(); ++i) {
    const uint64_t begin = int64_t{tasks} * i / size(), end = int64_t{tasks} * (i + 1) / size();
    queues_[i].range.store(begin | end << 32, std::memory_order_release);
  }
  job_.fetch_add(1, std::memory_order_release);
  if (!busy_.load(std::memory_order_relaxed)) {
    std::unique_lock lock(mutex_);
    busy_ = true;
    lock.unlock();
    wake_.notify_all();
  }
  // This thread looks at every queue, so the job ends even if no worker wakes.
  for (int queue = 0; queue < size(); ++queue) drain(queue, queue == 0);
  for (unsigned spins = 1; unfinished_.load(std::memory_order_acquire); ++spins) spin_wait(spins);
  if (jobs) {
    jobs->count += 1, jobs->tasks += tasks;
    jobs->seconds += std::chrono::duration<double>(Clock::now() - start).count();
  }
}

// Runs the tasks that are left in one queue. A late thread may claim a task of a newer job than the
// one it woke for. That is safe: it reads call_ and body_ only after the claim, and the job cannot
// end before this thread has counted the task as done.
void ThreadPool::drain(int queue, bool own) {
  int done = 0;
  auto& range = queues_[queue].range;
  uint64_t seen = range.load(std::memory_order_relaxed);
  while (static_cast<uint32_t>(seen) < seen >> 32) {
    const uint64_t remaining = own ? seen + 1 : seen - (uint64_t{1} << 32);
    if (!range.compare_exchange_weak(seen, remaining, std::memory_order_acquire)) continue;
    call_(body_, static_cast<int>(own ? seen : remaining >> 32));
    ++done;
    seen = range.load(std::memory_order_relaxed);
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::expect(const uint8_t* data, size_t strip_bytes, int strips) {
  expected_.store(data, std::memory_order_relaxed);
  strip_bytes_.store(strip_bytes, std::memory_order_relaxed);
  strips_.store(strips, std::memory_order_relaxed);
}

// Prefetches a few lines, from `offset` on in this thread's part of each strip.
void ThreadPool::prefetch(int self, size_t& offset) const {
  const size_t strips = strips_, strip_bytes = strip_bytes_, threads = size() / nodes_;
  if (offset >= strip_bytes / threads || offset * strips >= kMaxPrefetchBytes) return;
  const uintptr_t start = uintptr_t(expected_.load()) + self / threads * strips * strip_bytes +
                          strip_bytes * (self % threads) / threads;
  for (size_t lines = 0; strips && lines < 16; lines += strips, offset += 64)
    for (size_t strip = 0; strip < strips; ++strip)
      __builtin_prefetch(reinterpret_cast<const void*>(start + strip * strip_bytes + offset), 0, 2);
}

void ThreadPool::work(int self) {
  const uint8_t* expected = nullptr;
  size_t prefetched = 0;
  uint32_t last = 0;
  Clock::time_point sleep_at{};
  for (unsigned spins = 1;; ++spins) {
    if (const uint32_t job = job_.load(std::memory_order_acquire); job != last) {
      last = job, spins = 0, sleep_at = {};
      drain(self, true);
      // If all threads looked at all queues, the cost of a job would grow with their square.
      for (int step = 1; step < size(); step *= 2) drain((self + step) % size(), false);
      if (std::exchange(expected, expected_) != expected_) prefetched = 0;
      continue;
    }
    prefetch(self, prefetched);
    if (!busy_.load(std::memory_order_relaxed)) {
      if (sleep_at == Clock::time_point{}) sleep_at = Clock::now() + kLinger;
      if (Clock::now() > sleep_at) {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [this] { return busy_ || stopping_; });
        if (stopping_) return;
      }
    }
    spin_wait(spins);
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
