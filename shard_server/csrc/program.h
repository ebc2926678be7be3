// Records kernel calls and replays them, as a CUDA graph does.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "work.h"

namespace shardline {

// What the calls of one operation took, and the least work that they had to do.
struct Cost {
  double seconds = 0;
  Work work;
  ThreadPool::Jobs jobs;
};

// One instruction set's kernels and the threads that run them. Only one thread may run programs on
// it at a time, but any thread may read `progress`.
struct Device {
  const Kernels& kernels;
  ThreadPool pool;
  std::atomic<uint64_t> progress{0};                 // kernel calls so far
  std::optional<std::map<std::string, Cost>> costs;  // by operation, while profiling

  Device(const Kernels& table, int threads, const std::vector<std::vector<int>>& nodes)
      : kernels(table), pool(threads, nodes) {}
};

// A list of kernel calls over fixed buffers. add() runs nothing. run(rows) makes every call in
// order on the first `rows` rows, and needs no GIL. The device and all buffers must outlive the
// program.
class Program {
 public:
  explicit Program(Device& device) : device_(device) {}

  template <class Op>
  void add(const std::string& name, void (*Kernels::*kernel)(ThreadPool&, const Op&, int), Op op) {
    const auto run = [call = device_.kernels.*kernel, &pool = device_.pool, op](int rows) {
      call(pool, op, rows);
    };
    add(name, run,
        [op, amx = device_.kernels.has_amx](int rows) { return work_of(op, rows, amx); });
    if constexpr (std::is_same_v<Op, AddNorm>) last_prologue_.norm = op;
    if constexpr (std::is_same_v<Op, Activate>) last_prologue_.activation = op;
    if constexpr (std::is_same_v<Op, Rope>) last_rope_ = op;
  }

  void add(const std::string& name, std::function<void(int)> run,
           std::function<Work(int)> work = nullptr) {
    calls_.push_back({name, std::move(run), std::move(work)});
    last_prologue_ = {}, last_rope_.reset();
  }

  // A matmul absorbs the norm or activation just before it, and attention absorbs the RoPE, if that
  // call writes their input. Each fusion saves one barrier between the threads.
  void add(Linear op) {
    if ((last_prologue_.norm && last_prologue_.norm->out == op.x) ||
        (last_prologue_.activation && last_prologue_.activation->out == op.x)) {
      op.prologue = last_prologue_;
      calls_.pop_back();
    }
    if (last_linear_) last_linear_->next = op.weight[0];
    const auto linear = last_linear_ = std::make_shared<Linear>(op);
    add(
        name_of(op),
        [linear, &device = device_](int rows) {
          device.kernels.linear(device.pool, *linear, rows);
        },
        [linear, amx = device_.kernels.has_amx](int rows) { return work_of(*linear, rows, amx); });
  }
  void add(Attention op) {
    if (last_rope_ && last_rope_->x == op.qkv) {
      op.rope = last_rope_;
      calls_.pop_back();
    }
    add("attention", &Kernels::attention, op);
  }

  void run(int rows) const {
    const struct SleepOnExit {  // a destructor, because a collective may throw
      ThreadPool& pool;
      ~SleepOnExit() { pool.sleep(); }
    } sleep_on_exit{device_.pool};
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
    Cost& cost = (*device_.costs)[call.name];
    device_.pool.jobs = cost.jobs;
    const auto start = Clock::now();
    call.run(rows);
    cost.seconds += std::chrono::duration<double>(Clock::now() - start).count();
    cost.jobs = *std::exchange(device_.pool.jobs, std::nullopt);
    const Work work = call.work ? call.work(rows) : Work{};
    cost.work.bytes += work.bytes, cost.work.integers += work.integers;
    cost.work.shorts += work.shorts, cost.work.floats += work.floats, cost.work.tiles += work.tiles;
  }

  Device& device_;
  std::vector<Call> calls_;
  // The last call, if the next one could absorb it.
  Prologue last_prologue_;
  std::optional<Rope> last_rope_;
  std::shared_ptr<Linear> last_linear_;
};

}  // namespace shardline
