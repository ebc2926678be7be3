// The queries of one attention task, and their softmax over parts of the context.
#pragma once

#include "attention_span.h"

namespace shardline {
namespace {

constexpr int kPart =
    2 * kSpan;  // keys whose softmax starts afresh, so that any thread can take them
constexpr float kNoPeak = -1e30f;  // finite, so that keys which a query cannot see make no NaN

constexpr int kColdRows = 4;  // in a tile that reads the stored pages

// Values weighted by a softmax that is not yet divided by its mass.
struct Sums {
  float* values;  // [queries, width]
  Query* queries;

  Sums(void* room, int count, int width)
      : values(static_cast<float*>(room)),
        queries(reinterpret_cast<Query*>(values + count * width)) {}
  static size_t bytes(int count, int width) {
    return round_up(count * (width * sizeof(float) + sizeof(Query)), 64);
  }
};

// The queries of one KV head, for consecutive rows.
template <class T>
class Queries {
 public:
  Queries(const Attention& op, size_t row, int tokens, int kv_head)
      : op_(op),
        pages_(op, op.slots[row], kv_head),
        row_(row),
        kv_head_(kv_head),
        first_head_(std::max(0, kv_head * op.group - op.skipped)),
        heads_(std::min(op.heads, (kv_head + 1) * op.group - op.skipped) - first_head_),
        count_(tokens * heads_),
        width_(pages_.width),
        bytes_(Sums::bytes(count_, width_)),
        room_(static_cast<char*>(scratch(
            Scratch::task,
            3 * bytes_ + kSpan / kPageTokens * WidePages::page_floats(width_) * sizeof(float)))),
        total_(room_ + bytes_, count_, width_) {
    const float scale = op.scale * pages_.key_scale * kLog2e;
    float* q = reinterpret_cast<float*>(room_);
    std::fill_n(total_.values, count_ * width_, 0.f);
    for (int i = 0; i < count_; ++i) {
      const size_t token = row + i / heads_, head = first_head_ + i % heads_;
      const float* from = op.qkv + (token * (op.heads + 2 * op.kv_heads) + head) * op.head_size;
      for (int d = 0; d < op.head_size; ++d) q[i * width_ + d] = from[d] * scale;
      // A sink is a key without a value.
      total_.queries[i] = {op.positions[token], earliest_key(op, token),
                           op.sinks ? op.sinks[head] * kLog2e : kNoPeak, op.sinks ? 1.f : 0.f,
                           op.slopes ? op.slopes[head] * kLog2e : 0};
    }
  }

  // The tokens [from, to) attend to one part. They must all have the same pages there.
  OUTLINE void attend(int part, int from, int to, void* room) const {
    const Sums sums(room, count_, width_);
    const int begin = from * heads_, end = to * heads_;
    std::fill(sums.values + begin * width_, sums.values + end * width_, 0.f);
    for (int i = begin; i < end; ++i) {
      sums.queries[i] = total_.queries[i];
      sums.queries[i].peak = kNoPeak, sums.queries[i].mass = 0;
    }
    const auto tiles = [&]<class P>(const P& pages, int first) {
      constexpr int kRows = P::kCold ? kColdRows : kFloatRows;
      for (int i = begin; i < end; i += kRows)
        with_constant<kRows>(end - i, [&](auto height) {
          attend_span<height()>(op_, pages, sums.queries + i,
                                reinterpret_cast<float*>(room_) + i * width_,
                                sums.values + i * width_, first);
        });
    };
    const Pages<T> pages(op_, op_.slots[row_ + from], kv_head_);
    const int stop = std::min((part + 1) * kPart, sums.queries[end - 1].position + 1);
    // Pages before the window's may belong to another sequence by now.
    int first = std::max(part * kPart, sums.queries[begin].earliest / kPageTokens * kPageTokens);
    for (int next; first < stop; first = next) {
      next = std::min(stop, first + kSpan - first % kSpan);
      if (end - begin <= 2 * kColdRows)
        tiles(pages, first);
      else
        tiles(WidePages(pages, first, next, reinterpret_cast<float*>(room_ + 3 * bytes_)), first);
    }
  }

  // Takes what attend() left there. Parts must come in order.
  OUTLINE void add(int from, int to, void* room) {
    const Sums part(room, count_, width_);
    for (int i = from * heads_; i < to * heads_; ++i) {
      Query& query = total_.queries[i];
      const float peak = std::max(query.peak, part.queries[i].peak);
      const F shrink = exp2_below_zero(F{query.peak, part.queries[i].peak} - peak);
      query.peak = peak;
      query.mass = query.mass * shrink[0] + part.queries[i].mass * shrink[1];
      for (int d = i * width_; d < (i + 1) * width_; d += kLanes)
        store(total_.values + d,
              fmadd(load(part.values + d), splat(shrink[1]), load(total_.values + d) * shrink[0]));
    }
  }

  void attend_and_add(int part, int from, int to) {
    attend(part, from, to, room_ + 2 * bytes_);
    add(from, to, room_ + 2 * bytes_);
  }

  void finish() const {
    for (int i = 0; i < count_; ++i) {
      float* to =
          op_.out + ((row_ + i / heads_) * op_.heads + first_head_ + i % heads_) * op_.head_size;
      const float scale = pages_.value_scale / total_.queries[i].mass;
      for (int d = 0; d < op_.head_size; ++d) to[d] = total_.values[i * width_ + d] * scale;
    }
  }

 private:
  const Attention& op_;
  const Pages<T> pages_;
  const size_t row_;
  const int kv_head_, first_head_, heads_, count_, width_;
  const size_t bytes_;
  char* const room_;  // the queries, their total, a part, and a span of wide pages
  const Sums total_;
};

}  // namespace
}  // namespace shardline
