#include "shared_group.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>

namespace shardline {

SharedGroup::SharedGroup(void* memory, int rank, int size, Storage partial_storage)
    : kernels_(*supported_kernels().front()),
      members_(static_cast<Member*>(memory)),
      rank_(rank),
      size_(size),
      partial_storage_(partial_storage) {}

// Publishes this rank's outgoing buffer, and waits until every rank has published its buffer.
void SharedGroup::exchange() {
  // Spinning this long covers any normal skew between ranks. After it a peer has probably died, so
  // the wait sleeps until abort() ends it.
  constexpr unsigned kSpins = 1 << 20;
  members_[rank_].exchanges.store(++exchanges_, std::memory_order_release);
  unsigned spins = 0;
  for (int rank = 0; rank < size_; ++rank)
    while (members_[rank].exchanges.load(std::memory_order_acquire) < exchanges_) {
      if (aborted_.load(std::memory_order_relaxed)) throw GroupAborted();
      if (spins < kSpins)
        spin_wait(++spins);
      else
        std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
}

void SharedGroup::all_reduce(float* x, size_t count, bool exact) {
  const Storage storage = exact ? Storage::f32 : partial_storage_;
  constexpr size_t kChunkFloats = kBufferBytes / sizeof(float);
  for (size_t first = 0; first < count; first += kChunkFloats) {
    const int chunk = static_cast<int>(std::min(kChunkFloats, count - first));
    kernels_.write_partial(x + first, chunk, storage, outgoing());
    exchange();
    for (int rank = 0; rank < size_; ++rank)
      kernels_.add_partial(incoming(rank), chunk, storage, rank == 0, x + first);
  }
}

void SharedGroup::gather(const float* x, int rows, const std::vector<int>& widths, float* out) {
  constexpr int kChunkFloats = kBufferBytes / sizeof(float);
  const size_t total = std::accumulate(widths.begin(), widths.end(), 0);
  const int widest = *std::max_element(widths.begin(), widths.end());
  for (size_t row = 0; row < size_t(rows); ++row)
    for (int first = 0; first < widest; first += kChunkFloats) {
      const auto bytes = [&](int rank) {
        return std::clamp(widths[rank] - first, 0, kChunkFloats) * sizeof(float);
      };
      const float* local = x + row * widths[rank_] + first;
      if (rank_) std::memcpy(outgoing(), local, bytes(rank_));
      exchange();
      if (rank_) continue;
      float* to = out + row * total + first;
      for (int rank = 0; rank < size_; to += widths[rank++])
        std::memcpy(to, rank ? incoming(rank) : local, bytes(rank));
    }
}

void SharedGroup::broadcast(void* data, size_t bytes) {
  for (size_t first = 0; first < bytes; first += kBufferBytes) {
    char* at = static_cast<char*>(data) + first;
    const size_t chunk = std::min(kBufferBytes, bytes - first);
    if (!rank_) std::memcpy(outgoing(), at, chunk);
    exchange();
    if (rank_) std::memcpy(at, incoming(0), chunk);
  }
}

}  // namespace shardline
