// The state of one attention task: its queries attend to one partition of the context at a time,
// and the partitions' results are merged in order.
#pragma once

#include "attention_integer.h"
#include "kv_store.h"

namespace shardline {
namespace {

// The context is divided into partitions of this many keys. Each has a separate softmax, so any
// thread can compute it, as in vLLM's paged attention v2.
constexpr int kPartitionSize = 2 * kSpanSize;
// This is finite, because with -infinity a wholly masked span would give NaN.
constexpr float kInitialMax = -1e30f;

constexpr int kCacheTileRows = 4;  // queries in a tile that reads the KV cache directly

// The keys of a partition that `tokens` rows from `row` read. Blocks before the sliding window must
// not be read: another sequence may have them by now.
INLINE KvRange partition_keys(const Attention& op, int row, int tokens, int kv_head,
                              int partition) {
  return {op.slots[row], kv_head,
          std::max(partition * kPartitionSize, window_start(op, row) / kKvBlockSize * kKvBlockSize),
          std::min((partition + 1) * kPartitionSize, op.last_keys[row + tokens - 1] + 1)};
}

// Attention over some of the keys: the weighted sum of values, not yet divided by the exp sum.
struct PartialAttention {
  float* values;  // [queries, width]
  Query* queries;

  PartialAttention(void* buffer, int count, int width)
      : values(static_cast<float*>(buffer)),
        queries(reinterpret_cast<Query*>(values + count * width)) {}
  static size_t bytes(int count, int width) {
    return round_up(count * (width * sizeof(float) + sizeof(Query)), 64);
  }
};

// All query heads of one KV head, for `tokens` consecutive rows. Call attend() and merge() for each
// partition, and then finish(). It lives in the task's scratch memory, so a thread can have only
// one at a time.
template <class T>
class Queries {
 public:
  Queries(const Attention& op, size_t row, int tokens, int kv_head)
      : op_(op),
        blocks_(op, op.slots[row], kv_head),
        row_(row),
        kv_head_(kv_head),
        first_head_(std::max(0, kv_head * op.queries_per_kv - op.skipped)),
        heads_(std::min(op.heads, (kv_head + 1) * op.queries_per_kv - op.skipped) - first_head_),
        count_(tokens * heads_),
        width_(blocks_.width),
        bytes_(PartialAttention::bytes(count_, width_)),
        workspace_(static_cast<char*>(scratch(
            Scratch::task, 3 * bytes_ + kSpanSize / kKvBlockSize *
                                            FloatKvBlocks::block_floats(width_) * sizeof(float)))),
        total_(workspace_ + bytes_, count_, width_) {
    std::fill_n(total_.values, count_ * width_, 0.f);
    for (int i = 0; i < count_; ++i) {
      const size_t token = row + i / heads_, head = first_head_ + i % heads_;
      const float* from = op.qkv + token * op.stride + head * op.head_size;
      float scale = op.scale * blocks_.key_scale * kLog2e;
      if (op.boost)
        scale *= 1 + op.boost * std::log1p(float(op.positions[token] / op.boost_period));
      float* q = reinterpret_cast<float*>(workspace_) + i * width_;
      for (int d = 0; d < width_; d += kLanes)
        store(q + d, load_n(from + d, op.head_size - d) * scale);
      if (op.rope) rope_head(*op.rope, token, q);
      // A sink counts in the softmax like a key whose value is zero.
      total_.queries[i] = {op.positions[token],  window_start(op, token),
                           op.last_keys[token],  op.sinks ? op.sinks[head] * kLog2e : kInitialMax,
                           op.sinks ? 1.f : 0.f, op.slopes ? op.slopes[head] * kLog2e : 0};
      if constexpr (kPaired<T>) {  // The integers take the place of floats that were read.
        const float unit = total_.queries[i].scale = norm_scale_of(q, width_);
        for (int d = 0; d < width_; d += kLanes)
          write(scaled_queries() + i * width_ + d, to_int16(load(q + d), 1 / unit));
      }
    }
  }

  // The tokens [from, to) attend to one partition, and leave a PartialAttention in `buffer`. Their
  // block tables must agree within that partition. `next` is what this thread should read after it.
  OUTLINE void attend(int partition, int from, int to, KvRange next, void* buffer) const {
    const PartialAttention sums(buffer, count_, width_);
    const int begin = from * heads_, end = to * heads_;
    std::fill(sums.values + begin * width_, sums.values + end * width_, 0.f);
    for (int i = begin; i < end; ++i) {
      sums.queries[i] = total_.queries[i];
      sums.queries[i].running_max = kInitialMax, sums.queries[i].exp_sum = 0;
    }
    const auto tiles = [&]<int Rows>(auto&& keys, int first) {
      for (int i = begin; i < end; i += Rows)
        with_constant<Rows>(end - i, [&](auto tile_rows) {
          attend_span<tile_rows()>(op_, keys, sums.queries + i, scaled_queries() + i * width_,
                                   sums.values + i * width_, first);
        });
    };
    const KvRange keys = partition_keys(op_, row_ + from, to - from, kv_head_, partition);
    float* converted = reinterpret_cast<float*>(workspace_ + 3 * bytes_);
    for (KvRange span = keys; span.first < keys.end; span.first = span.end) {
      span.end = std::min(keys.end, span.first + kSpanSize - span.first % kSpanSize);
      if constexpr (kPaired<T>) {
        const KvRange rest{keys.slot, kv_head_, span.end, keys.end};
        IntegerSpan<T> integers(op_, span, span.end < keys.end ? rest : next,
                                ceil_div(end - begin, kFloatRows), reinterpret_cast<T*>(converted));
        tiles.template operator()<kFloatRows>(integers, span.first);
      } else if (const KvBlocks<T> blocks(op_, keys.slot, kv_head_);
                 !op_.latent && end - begin <= 2 * kCacheTileRows) {
        tiles.template operator()<kCacheTileRows>(blocks, span.first);
      } else {
        tiles.template operator()<kFloatRows>(
            FloatKvBlocks(blocks, span.first, span.end, op_.latent, converted), span.first);
      }
    }
  }

  // Merges the result that attend() left in `buffer` into the total. Partitions must be merged in
  // order, so that the rounding is always the same.
  OUTLINE void merge(int from, int to, void* buffer) {
    const PartialAttention partial(buffer, count_, width_);
    for (int i = from * heads_; i < to * heads_; ++i) {
      Query& query = total_.queries[i];
      const float running_max = std::max(query.running_max, partial.queries[i].running_max);
      const F rescale =
          exp2_below_zero(F{query.running_max, partial.queries[i].running_max} - running_max);
      query.running_max = running_max;
      query.exp_sum = query.exp_sum * rescale[0] + partial.queries[i].exp_sum * rescale[1];
      for (int d = i * width_; d < (i + 1) * width_; d += kLanes)
        store(total_.values + d, fmadd(load(partial.values + d), splat(rescale[1]),
                                       load(total_.values + d) * rescale[0]));
    }
  }

  void attend_and_merge(int partition, int from, int to, KvRange next) {
    attend(partition, from, to, next, workspace_ + 2 * bytes_);
    merge(from, to, workspace_ + 2 * bytes_);
  }

  // Divides by the exp sums, and writes the output rows.
  void finish() const {
    const int size = op_.value_size();
    for (int i = 0; i < count_; ++i) {
      float* to = op_.out + ((row_ + i / heads_) * op_.heads + first_head_ + i % heads_) * size;
      const float scale = blocks_.value_scale / total_.queries[i].exp_sum;
      for (int d = 0; d < size; ++d) to[d] = total_.values[i * width_ + d] * scale;
    }
  }

 private:
  auto* scaled_queries() const {
    return reinterpret_cast<std::conditional_t<kPaired<T>, int16_t, float>*>(workspace_);
  }

  const Attention& op_;
  const KvBlocks<T> blocks_;
  const size_t row_;
  const int kv_head_, first_head_, heads_, count_, width_;
  const size_t bytes_;
  // This holds the scaled queries, the total, one partition's result, and a span of FloatKvBlocks.
  char* const workspace_;
  const PartialAttention total_;
};

}  // namespace
}  // namespace shardline
