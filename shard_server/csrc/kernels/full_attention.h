// Flash attention with no causal mask and no cache, for encoders and vision towers. One job packs
// the long segments' keys and values, and in a second one each task takes some queries of one head.
//
// Each SIMD lane holds a query, so the softmax never sums across a vector, and a head may have any
// size. Blocks of keys count from their segment's first row. So a row's result depends neither on
// the other segments nor on the queries in the other lanes.
#pragma once

#include "attention_span.h"
#include "full_attention_pack.h"

namespace shardline {
namespace {

constexpr int kQueryVectors = kRegisters / 8, kTaskQueries = kQueryVectors * kLanes;

// Calls emit(i, v, the sum over k < depth of a[k][i] * b[k][v]) for every i under `count`, and for
// up to 7 more.
template <bool Int16, int Vectors>
INLINE void multiply_words(const float* a, int a_stride, int count, const F* b, int depth,
                           const auto& emit) {
  constexpr int kRows = 16 * Vectors <= kRegisters ? 8 : 4;
  for (int first = 0; first < count; first += kRows) {
    std::conditional_t<Int16, I, F> sums[kRows][Vectors] = {};
    const float* left = a + first;
    for (const F* right = b; right < b + depth * Vectors; right += Vectors, left += a_stride) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          if constexpr (Int16)
            sums[r][v] = dot_int16(sums[r][v], (I)right[v], I{} + read<int32_t>(left + r));
          else
            sums[r][v] = fmadd(splat(left[r]), right[v], sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        emit(first + r, v, __builtin_convertvector(sums[r][v], F));
      }
    }
  }
}

// Up to Vectors * kLanes consecutive rows of one head. Call attend() for each block of their
// segment, and then finish().
template <bool Int16, int Vectors>
class FullQueries {
 public:
  // The next queries are `ahead` floats on.
  FullQueries(const FullAttention& op, size_t row, int count, int head, size_t ahead, F* workspace)
      : op_(op), row_(row), count_(count), head_(head), scores_(workspace) {
    const int size = op.head_size, width = round_up(size, 16);
    out_ = scores_ + kFullBlock * Vectors, queries_ = out_ + width * Vectors;
    for (int i = 0; i < count; ++i)
      for (int d = 0; d < size; d += 16)
        __builtin_prefetch(op.out + ((row + i) * op.heads + head) * size + d, 0, 2);
    for (int v = 0; v < Vectors; ++v) {
      const float* from = op.qkv + (row + v * kLanes) * op.stride + head * size;
      scales_[v] = op.scale * kLog2e *
                   pack_across<Int16>(from, op.stride, ahead, count - v * kLanes, size, out_,
                                      reinterpret_cast<float*>(queries_ + v), Vectors * kLanes);
      running_max_[v] = splat(-kInfinity), exp_sum_[v] = F{};
    }
    std::fill_n(out_, width * Vectors, F{});
  }

  void attend(const FullBlock<Int16>& block, int first_row) {
    score(block);
    if (op_.bias) add_bias(first_row - int(row_), block.count);
    F rescale[Vectors], share[Vectors];
    weigh(block.count, rescale, share);
    accumulate(block, rescale, share);
  }

  void finish() const {
    const int size = op_.head_size;
    for (int v = 0; v < Vectors; ++v) {
      const F inverse = 1.f / exp_sum_[v];
      float* to = op_.out + ((row_ + v * kLanes) * op_.heads + head_) * size;
      for (int d = 0; d < size; d += kLanes) {
        F square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = out_[(d + i) * Vectors + v] * inverse;
        transpose(square);
        for (int i = 0; i < std::min(kLanes, count_ - v * kLanes); ++i)
          store_n(to + i * op_.heads * size + d, square[i], size - d);
      }
    }
  }

 private:
  OUTLINE void score(const FullBlock<Int16> block) const {
    F* const scores = scores_;
    multiply_words<Int16, Vectors>(block.keys, block.padded_count, block.count, queries_,
                                   words_for<Int16>(op_.head_size), [&](int key, int v, F dot) {
                                     if (Int16) dot *= block.key_scales[key];
                                     scores[key * Vectors + v] = dot * scales_[v];
                                   });
  }

  // `distance` is from the first query to the first key. The bias is the same along a diagonal.
  void add_bias(int distance, int keys) const {
    const float* bias = op_.bias + head_ * (2 * op_.reach + 1) + op_.reach;
    float diagonals[kFullBlock + Vectors * kLanes];
    for (int i = 0; i < keys + Vectors * kLanes; ++i)
      diagonals[i] = bias[std::clamp(distance + keys - i, -op_.reach, op_.reach)] * kLog2e;
    for (int key = 0; key < keys; ++key) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        scores_[key * Vectors + v] += load(diagonals + keys - key, v);
      }
    }
  }

  // Replaces the scores by words of softmax weights. Those are relative to the block's own greatest
  // score, so that as integers they keep their precision beside a much greater score elsewhere.
  // `share` gets their factor, and `rescale` that of the blocks before.
  OUTLINE void weigh(int keys, F* rescale, F* share) {
    F* const scores = scores_;
    F maxima[Vectors], sums[Vectors] = {};
    UNROLL for (int v = 0; v < Vectors; ++v) maxima[v] = scores[v];
    for (int key = 1; key < keys; ++key) {
      UNROLL for (int v = 0; v < Vectors; ++v) maxima[v] =
          max(maxima[v], scores[key * Vectors + v]);
    }
    if (keys % 2) std::fill_n(scores + keys * Vectors, Vectors, splat(-kInfinity));
    const auto weight = [&](int key, int v) {
      const F exact = exp2_below_zero(scores[key * Vectors + v] - maxima[v]);
      const F rounded = Int16 ? fmadd(exact, splat(kTopWeight), splat(kRounder)) : exact;
      sums[v] += Int16 ? rounded - kRounder : exact;
      return rounded;
    };
    for (int word = 0; word < words_for<Int16>(keys); ++word) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const F first = weight(Int16 ? 2 * word : word, v);
        scores[word * Vectors + v] = Int16 ? int16_pairs(first, weight(2 * word + 1, v)) : first;
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const F greatest = max(running_max_[v], maxima[v]);
      rescale[v] = exp2_below_zero(running_max_[v] - greatest);
      share[v] = exp2_below_zero(maxima[v] - greatest);
      running_max_[v] = greatest;
      exp_sum_[v] = fmadd(sums[v], share[v], exp_sum_[v] * rescale[v]);
    }
  }

  OUTLINE void accumulate(const FullBlock<Int16> block, const F* rescale, const F* share) const {
    F* const out = out_;
    multiply_words<Int16, Vectors>(block.values, block.width, op_.head_size, scores_,
                                   words_for<Int16>(block.count), [&](int d, int v, F sum) {
                                     if (Int16) sum *= block.value_scales[d];
                                     F& total = out[d * Vectors + v];
                                     total = fmadd(sum, share[v], total * rescale[v]);
                                   });
  }

  const FullAttention& op_;
  const size_t row_;
  const int count_, head_;
  F *scores_, *out_, *queries_;  // [key, Vectors], [dimension, Vectors] and [word, Vectors]
  F scales_[Vectors], running_max_[Vectors], exp_sum_[Vectors];
};

// One task takes a whole head of a segment up to this long, and packs its own keys and values. They
// then never leave the core's cache.
constexpr int kShortSegment = 256;

struct Segment {
  int row, count;
  int blocks_before, tasks_before;  // of the two jobs, for one head of the earlier segments
  size_t offset;                    // of its packed keys and values, unless it is short

  bool is_short() const { return count <= kShortSegment; }
  int task_rows() const { return is_short() ? count : kTaskQueries; }
};

// The packed keys and values of one KV head of a segment.
template <bool Int16>
struct FullHead {
  using Block = FullBlock<Int16>;
  const FullAttention& op;
  const Segment& segment;
  float* memory;

  static size_t words(int count, int size) {
    return count / kFullBlock * Block::words(kFullBlock, size) +
           Block::words(count % kFullBlock, size);
  }
  Block block(int first) const {
    return Block(memory + words(first, op.head_size), std::min(kFullBlock, segment.count - first),
                 op.head_size);
  }

  void pack(int first, int kv_head, F* workspace) const {
    const int size = op.head_size;
    const float* key =
        op.qkv + size_t(segment.row + first) * op.stride + (op.heads + kv_head) * size;
    block(first).pack(key, key + op.kv_heads * size, op.stride, size, workspace);
  }

  // For up to kTaskQueries rows of the segment, from `start`.
  void attend(int start, int head, F* workspace) const {
    const int count = std::min(kTaskQueries, segment.count - start);
    const size_t ahead = segment.is_short() ? op.head_size : size_t(kTaskQueries) * op.stride;
    with_constant<kQueryVectors>(ceil_div(count, kLanes), [&](auto vectors) {
      FullQueries<Int16, vectors()> queries(op, segment.row + start, count, head, ahead, workspace);
      for (int first = 0; first < segment.count; first += kFullBlock)
        queries.attend(block(first), segment.row + first);
      queries.finish();
    });
  }
};

template <bool Int16>
void attend_segments(ThreadPool& pool, const FullAttention& op, int rows) {
  using Head = FullHead<Int16>;
  const int size = op.head_size;
  Segment* segments = static_cast<Segment*>(scratch(Scratch::lists, rows * sizeof(Segment)));
  int num_segments = 0, blocks = 0, tasks = 0;
  size_t words = 0;
  for (int row = 0, count; row < rows; row += count) {
    count = std::clamp(op.segments[2 * row + 1], row + 1, rows) - row;
    const Segment& segment = segments[num_segments++] = {row, count, blocks, tasks, words};
    tasks += ceil_div(count, segment.task_rows());
    if (!segment.is_short())
      blocks += ceil_div(count, kFullBlock), words += op.kv_heads * Head::words(count, size);
  }
  float* packed = static_cast<float*>(scratch(Scratch::shared, words * sizeof(float)));
  const auto segment_of = [&](int index, int Segment::* before) {
    return std::ranges::upper_bound(segments, segments + num_segments, index, {}, before)[-1];
  };
  const auto shared_head = [&](const Segment& segment, int kv_head) {
    return packed + segment.offset + kv_head * Head::words(segment.count, size);
  };
  // A task's memory is the workspace of FullQueries, and then room for a short segment's head.
  const size_t vectors = (kFullBlock + 2 * round_up(size, 16)) * kQueryVectors;
  const size_t task_bytes = vectors * sizeof(F) + Head::words(kShortSegment, size) * sizeof(float);

  pool.run(blocks * op.kv_heads, [&](int task) {
    const int index = task / op.kv_heads, kv_head = task % op.kv_heads;
    const Segment segment = segment_of(index, &Segment::blocks_before);
    const Head keys{op, segment, shared_head(segment, kv_head)};
    keys.pack((index - segment.blocks_before) * kFullBlock, kv_head,
              static_cast<F*>(scratch(Scratch::task, task_bytes)));
  });
  // Adjacent tasks have the same head, whose keys and values then stay in the processor's cache.
  pool.run(tasks * op.heads, [&](int task) {
    const Segment segment = segment_of(task / op.heads, &Segment::tasks_before);
    const int index = task - segment.tasks_before * op.heads, task_rows = segment.task_rows();
    const int head_tasks = ceil_div(segment.count, task_rows), head = index / head_tasks;
    const int kv_head = (head + op.skipped) / op.queries_per_kv;
    F* workspace = static_cast<F*>(scratch(Scratch::task, task_bytes));
    float* own = reinterpret_cast<float*>(workspace + vectors);
    const Head keys{op, segment, segment.is_short() ? own : shared_head(segment, kv_head)};
    if (segment.is_short())
      for (int first = 0; first < segment.count; first += kFullBlock)
        keys.pack(first, kv_head, workspace);
    for (int done = 0; done < task_rows; done += kTaskQueries)
      keys.attend(index % head_tasks * task_rows + done, head, workspace);
  });
}

void full_attention(ThreadPool& pool, const FullAttention& op, int rows) {
  if (op.exact) return attend_segments<false>(pool, op, rows);
  attend_segments<kHasInt16Dot>(pool, op, rows);
}

}  // namespace
}  // namespace shardline
