// Collectives between the shards of one host, through memory that they all map.
#pragma once

#include <atomic>
#include <stdexcept>

#include "kernels.h"

namespace shardline {

struct GroupAborted : std::runtime_error {
  GroupAborted() : std::runtime_error("the group was given up") {}
};

// One rank's handle on the group. All ranks must make the same calls in the same order. A call
// blocks until all have made it, with no timeout; only abort() ends the wait.
//
// In an exchange, each rank writes to its buffer, increments its counter, and waits for the other
// counters. A rank alternates between two buffers. No rank can be two exchanges ahead, so one wait
// for each exchange is enough.
class SharedGroup {
 public:
  static size_t bytes_for(int size) { return size * sizeof(Member); }

  // `memory` has bytes_for(size) bytes, and starts zeroed. Partial sums are sent as
  // `partial_storage`, which is f32, f16 or bf16.
  SharedGroup(void* memory, int rank, int size, Storage partial_storage);

  // Sums x in place and in rank order, so every rank gets the same bits. With `exact`, the partial
  // sums are sent as float32.
  void all_reduce(float* x, size_t count, bool exact);
  // Rank r gives x [rows, widths[r]]. Rank 0 gets them in `out`, concatenated along the columns.
  void gather(const float* x, int rows, const std::vector<int>& widths, float* out);
  // Copies rank 0's data to all ranks.
  void broadcast(void* data, size_t bytes);
  // Makes this rank's waits throw GroupAborted, from now on. Any thread may call it.
  void abort() { aborted_ = true; }

 private:
  // A buffer is small enough to stay in the processor's cache until the other ranks read it.
  static constexpr size_t kBufferBytes = 256 << 10;
  struct Member {
    alignas(128) std::atomic<uint64_t> exchanges;
    alignas(128) char buffers[2][kBufferBytes];
  };

  void* outgoing() { return members_[rank_].buffers[(exchanges_ + 1) % 2]; }
  const void* incoming(int rank) const { return members_[rank].buffers[exchanges_ % 2]; }
  void exchange();

  const Kernels& kernels_;
  Member* members_;
  int rank_, size_;
  Storage partial_storage_;
  uint64_t exchanges_ = 0;
  std::atomic<bool> aborted_{false};
};

}  // namespace shardline
