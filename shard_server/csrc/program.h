// A list of kernel calls over fixed buffers, replayed for any number of rows.
#pragma once

#include <chrono>
#include <functional>
#include <map>

#include "work.h"

namespace shardline {

struct Cost {
  double seconds = 0;
  Work work;
};

struct Device {
  const Kernels& kernels;
  ThreadPool pool;
  std::atomic<uint64_t> progress{0};                 // kernel calls so far
  std::optional<std::map<std::string, Cost>> costs;  // by operation, while profiling

  Device(const Kernels& set, int threads) : kernels(set), pool(threads) {}
};

class Program {
 public:
  explicit Program(Device& device) : device_(device) {}

  template <class Op>
  void add(const std::string& name, void (*Kernels::*kernel)(ThreadPool&, const Op&, int), Op op) {
    const auto run = [call = device_.kernels.*kernel, &pool = device_.pool, op](int rows) {
      call(pool, op, rows);
    };
    add(name, run, [op](int rows) { return work_of(op, rows); });
    if constexpr (std::is_same_v<Op, AddNorm>) last_.norm = op;
    if constexpr (std::is_same_v<Op, Activate>) last_.activation = op;
    if constexpr (std::is_same_v<Op, Rope>) last_rope_ = op;
  }

  void add(const std::string& name, std::function<void(int)> run,
           std::function<Work(int)> work = nullptr) {
    calls_.push_back({name, std::move(run), std::move(work)});
    last_ = {}, last_rope_.reset();
  }

  // These two take in the call before them, if it is the one that writes their input.
  void add(Linear op) {
    if ((last_.norm && last_.norm->out == op.x) ||
        (last_.activation && last_.activation->out == op.x)) {
      op.source = last_;
      calls_.pop_back();
    }
    add(name_of(op), &Kernels::linear, op);
  }
  void add(Attention op) {
    if (last_rope_ && last_rope_->x == op.qkv) {
      op.rope = last_rope_;
      calls_.pop_back();
    }
    add("attention", &Kernels::attention, op);
  }

  void run(int rows) const {
    const struct Rest {  // also when a collective throws
      ThreadPool& pool;
      ~Rest() { pool.rest(); }
    } rest{device_.pool};
    for (const Call& call : calls_) {
      device_.costs ? profile(call, rows) : call.run(rows);
      device_.progress.fetch_add(1, std::memory_order_relaxed);
    }
  }

 private:
  struct Call {
    std::string name;
    std::function<void(int)> run;
    std::function<Work(int)> work;
  };

  void profile(const Call& call, int rows) const {
    using Clock = std::chrono::steady_clock;
    const auto start = Clock::now();
    call.run(rows);
    const auto end = Clock::now();
    const Work work = call.work ? call.work(rows) : Work{};
    Cost& cost = (*device_.costs)[call.name];
    cost.seconds += std::chrono::duration<double>(end - start).count();
    cost.work.bytes += work.bytes, cost.work.integers += work.integers;
    cost.work.shorts += work.shorts, cost.work.floats += work.floats;
  }

  Device& device_;
  std::vector<Call> calls_;
  Source last_;
  std::optional<Rope> last_rope_;
};

}  // namespace shardline
