#include "shared_group.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>

namespace shardline {

SharedGroup::SharedGroup(void* memory, int rank, int size, Storage parts)
    : kernels_(*supported_kernels().front()),
      members_(static_cast<Member*>(memory)),
      rank_(rank),
      size_(size),
      parts_(parts) {}

void SharedGroup::exchange() {
  // Far longer than ranks drift apart within a step; after that a peer is probably gone.
  constexpr unsigned kSpins = 1 << 20;
  members_[rank_].turn.store(++turn_, std::memory_order_release);
  unsigned spins = 0;
  for (int rank = 0; rank < size_; ++rank)
    while (members_[rank].turn.load(std::memory_order_acquire) < turn_) {
      if (aborted_.load(std::memory_order_relaxed)) throw GroupAborted();
      if (spins < kSpins)
        relax(++spins);
      else
        std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
}

void SharedGroup::all_reduce(float* x, size_t count, bool exact) {
  const Storage parts = exact ? Storage::f32 : parts_;
  constexpr size_t kPiece = kBufferBytes / sizeof(float);
  for (size_t first = 0; first < count; first += kPiece) {
    const int piece = static_cast<int>(std::min(kPiece, count - first));
    kernels_.write_part(x + first, piece, parts, outgoing());
    exchange();
    for (int rank = 0; rank < size_; ++rank)
      kernels_.add_part(incoming(rank), piece, parts, rank == 0, x + first);
  }
}

void SharedGroup::gather(const float* x, int rows, const std::vector<int>& widths, float* out) {
  constexpr int kPiece = kBufferBytes / sizeof(float);
  const size_t total = std::accumulate(widths.begin(), widths.end(), 0);
  const int widest = *std::max_element(widths.begin(), widths.end());
  for (size_t row = 0; row < size_t(rows); ++row)
    for (int first = 0; first < widest; first += kPiece) {
      const auto bytes = [&](int rank) {
        return std::clamp(widths[rank] - first, 0, kPiece) * sizeof(float);
      };
      const float* own = x + row * widths[rank_] + first;
      if (rank_) std::memcpy(outgoing(), own, bytes(rank_));
      exchange();
      if (rank_) continue;
      float* to = out + row * total + first;
      for (int rank = 0; rank < size_; to += widths[rank++])
        std::memcpy(to, rank ? incoming(rank) : own, bytes(rank));
    }
}

void SharedGroup::broadcast(void* data, size_t bytes) {
  for (size_t first = 0; first < bytes; first += kBufferBytes) {
    char* at = static_cast<char*>(data) + first;
    const size_t piece = std::min(kBufferBytes, bytes - first);
    if (!rank_) std::memcpy(outgoing(), at, piece);
    exchange();
    if (rank_) std::memcpy(at, incoming(0), piece);
  }
}

}  // namespace shardline
