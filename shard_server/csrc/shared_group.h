// Collectives between the shards of one host, through memory that they all map.
#pragma once

#include <atomic>
#include <stdexcept>

#include "kernels.h"

namespace shardline {

struct GroupAborted : std::runtime_error {
  GroupAborted() : std::runtime_error("the group was given up") {}
};

// Each rank writes to its own buffer, counts up, and waits for the others' counts. It alternates
// between two buffers, so one wait per exchange is enough: nobody can be two exchanges ahead.
class SharedGroup {
 public:
  static size_t bytes_for(int size) { return size * sizeof(Member); }

  // `memory` starts zeroed. Parts of a sum travel as `parts`.
  SharedGroup(void* memory, int rank, int size, Storage parts);

  // Every rank ends with the same sum, taken in rank order. `exact` parts travel as float32.
  void all_reduce(float* x, size_t count, bool exact);
  // Rank r has x [rows, widths[r]]; rank 0 gets them side by side in `out`.
  void gather(const float* x, int rows, const std::vector<int>& widths, float* out);
  void broadcast(void* data, size_t bytes);
  // From any thread: makes this rank's waits throw GroupAborted.
  void abort() { aborted_ = true; }

 private:
  static constexpr size_t kBufferBytes = 256 << 10;  // stays in cache between writer and readers
  struct Member {
    alignas(128) std::atomic<uint64_t> turn;
    alignas(128) char buffers[2][kBufferBytes];
  };

  void* outgoing() { return members_[rank_].buffers[(turn_ + 1) % 2]; }
  const void* incoming(int rank) const { return members_[rank].buffers[turn_ % 2]; }
  void exchange();

  const Kernels& kernels_;
  Member* members_;
  int rank_, size_;
  Storage parts_;
  uint64_t turn_ = 0;
  std::atomic<bool> aborted_{false};
};

}  // namespace shardline
