// Samples one token from each row of logits, and gives its logprobs. The draw walks the tokens that
// the filters leave in the order of their ids. ops/reference/sample.py has the same rules in plain
// torch.
#pragma once

#include <bit>

#include "sample_nucleus.h"

namespace shardline {
namespace {

// A random number in [0, 1) that depends only on the seed and the position. It is output number
// `position` of SplitMix64, started from the hashed seed.
double uniform(uint64_t seed, int position) {
  const auto mix = [](uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  };
  return (mix(mix(seed) + 0x9e3779b97f4a7c15 * (position + 1)) >> 11) * 0x1p-53;
}

bool has_penalties(const Sampling& params) {
  return params.repetition_penalty != 1 || params.presence_penalty || params.frequency_penalty;
}

// Applies the repetition, presence and frequency penalties to the logits x. `counts` is workspace
// with an entry for every token id. With relative_frequency, as in TGI, the prompt counts too, and
// counts are divided by the length.
void apply_penalties(const Sampling& params, const int32_t* history, int length, float* x,
                     int32_t* counts) {
  if (!has_penalties(params)) return;
  for (int i = 0; i < length; ++i) counts[history[i]] = 0;
  for (int i = params.relative_frequency ? 0 : params.prompt_length; i < length; ++i)
    ++counts[history[i]];
  const float frequency_penalty =
      params.relative_frequency ? params.frequency_penalty / length : params.frequency_penalty;
  for (int i = 0; i < length; ++i) {
    const int id = history[i], count = counts[id];
    if (count < 0) continue;
    counts[id] = -1;
    x[id] = x[id] < 0 ? x[id] * params.repetition_penalty : x[id] / params.repetition_penalty;
    if (count) x[id] -= params.presence_penalty + frequency_penalty * count;
  }
}

// Sets the logits of the tokens that a grammar does not allow to -infinity.
void apply_mask(const uint32_t* allowed, int vocab, float* x) {
  for (int first = 0; first < vocab; first += 32) {
    const int count = std::min(32, vocab - first);
    uint32_t banned = ~allowed[first / 32];
    if (banned == ~0u) std::fill_n(x + first, count, -kInfinity), banned = 0;
    for (int i; banned && (i = std::countr_zero(banned)) < count; banned &= banned - 1)
      x[first + i] = -kInfinity;
  }
}

bool is_greedy(const Sampling& params) { return params.temperature == 0 || params.top_k == 1; }

// Comparing logits is cheaper than comparing weights. The margin is for the rounding of those.
float least_logit(const Softmax& softmax, float floor) {
  return softmax.max_logit + (std::log(double(floor)) - 1e-3) / softmax.scale;
}

// Puts the tokens that weigh at least `floor` into `kept`.
void collect(const Softmax& softmax, float floor, Candidates& kept) {
  const float least = least_logit(softmax, floor);
  for (int chunk = 0; chunk < softmax.num_chunks(); ++chunk) {
    if (softmax.chunks[chunk].max < least) continue;
    const int first = chunk * kLogitChunk;
    for_at_least(softmax.x + first, softmax.end_of(chunk) - first, least,
                 [&](int i) { kept.list[kept.count++] = {softmax.x[first + i], 0, first + i}; });
  }
  for (int first = 0; first < kept.count; first += kLanes) {
    Candidate* some = kept.list + first;
    const int lanes = std::min(kLanes, kept.count - first);
    F logits{};
    for (int lane = 0; lane < lanes; ++lane) logits[lane] = some[lane].key;
    const F weights = softmax.weights(logits);
    for (int lane = 0; lane < lanes; ++lane) some[lane].key = some[lane].weight = weights[lane];
  }
  kept.keep_at_least(floor);
}

// Applies top-k, top-p, min-p and typical-p in that order, and draws a token. `kept` gets the
// tokens that were left, if the logprobs need them.
int sample_token(const Sampling& params, const Softmax& softmax, int position, Candidates& kept) {
  if (is_greedy(params)) {  // even among ties
    kept.list[kept.count++] = {1, 1, softmax.argmax()};
    return kept.list[0].id;
  }
  const double point = uniform(params.seed, position);
  const bool top_k = params.top_k > 0 && params.top_k < softmax.count;
  float floor = 1e-37f;
  if (!top_k && params.top_p >= 1 && params.min_p <= 0 && params.typical_p >= 1) {
    if (params.processed_logprobs) collect(softmax, floor, kept);
    return softmax.draw(point);
  }
  if (top_k) {
    select_top_k(softmax.x, softmax.count, params.top_k, kept.spare);
    floor = std::max(floor, softmax.weight(kept.spare[params.top_k - 1].key));
  } else {
    // All the tokens under this floor together weigh less than 1 - top_p, so none of them is in the
    // nucleus.
    floor = std::max(
        {floor, params.min_p, float(0.99 * (1 - params.top_p) * softmax.exp_sum / softmax.count)});
    if (params.typical_p >= 1 && !params.processed_logprobs &&
        is_flat(softmax, least_logit(softmax, floor)))
      return draw_from_nucleus(softmax, floor, params.top_p, point, kept);
  }
  collect(softmax, floor, kept);
  if (params.top_p < 1)
    kept.keep_top_weight(params.top_p * (top_k ? kept.total_weight() : softmax.exp_sum));
  if (params.min_p > 0) kept.keep_at_least(params.min_p);
  if (params.typical_p < 1) kept.keep_typical(params.typical_p);
  return kept.draw(point);
}

// Samples one row. Any threads summarize its chunks, and then one finishes it.
class RowSampler {
 public:
  // `chunks` has room for the row twice.
  RowSampler(const Sample& op, size_t row, Softmax::Chunk* chunks)
      : op_(op),
        row_(row),
        params_(op.settings[op.slots[row]]),
        is_prompt_(op.positions[row] < params_.prompt_length),
        edits_logits_(op.bias_starts[row] < op.bias_starts[row + 1] || op.mask_of[row] >= 0 ||
                      has_penalties(params_)),
        raw_{op.logits + row * op.width, op.width, 1, chunks},
        sampled_{raw_.x, op.vocab,
                 is_greedy(params_) ? 0 : std::min(1 / params_.temperature, FLT_MAX),
                 chunks + raw_.num_chunks()} {}

  void summarize(int chunk) const {
    raw_.summarize(chunk);
    if (is_prompt_ || edits_logits_ || chunk >= sampled_.num_chunks()) return;
    if ((sampled_.scale == 0 || sampled_.scale == 1) &&
        sampled_.end_of(chunk) == raw_.end_of(chunk))
      sampled_.chunks[chunk] = raw_.chunks[chunk];
    else
      sampled_.summarize(chunk);
  }

  void finish() {
    const int32_t* history = op_.history + size_t(op_.slots[row_]) * op_.history_stride;
    const int position = op_.positions[row_], padded = round_up(op_.width, 16);
    float* x = static_cast<float*>(
        scratch(Scratch::task, padded * (sizeof(float) + 2 * sizeof(Candidate))));
    Candidate* candidates = reinterpret_cast<Candidate*>(x + padded);
    op_.tokens[row_] = -1;
    if (!std::isfinite(std::log(raw_.combine().exp_sum))) return;
    if (is_prompt_) return report(history[position], raw_, candidates);

    if (edits_logits_ || params_.processed_logprobs)
      sampled_.x = x, std::copy_n(raw_.x, op_.vocab, x);
    if (edits_logits_) {
      for (int i = op_.bias_starts[row_]; i < op_.bias_starts[row_ + 1]; ++i)
        x[op_.bias_ids[i]] += op_.bias_values[i];
      apply_penalties(params_, history, position, x, reinterpret_cast<int32_t*>(candidates));
      if (op_.mask_of[row_] >= 0)
        apply_mask(op_.masks + size_t(op_.mask_of[row_]) * ((op_.vocab + 31) / 32), op_.vocab, x);
    }
    if (!std::isfinite((edits_logits_ ? sampled_.compute() : sampled_.combine()).max_logit)) return;
    Candidates kept{candidates, candidates + padded};
    const int token = sample_token(params_, sampled_, position, kept);
    if (!params_.processed_logprobs) return report(token, raw_, candidates);
    if (params_.temperature != 0) kept.write_log_weights(x, op_.vocab);
    report(token, Softmax{x, op_.vocab, 1, sampled_.chunks}.compute(), candidates);
  }

 private:
  // Writes the token, and the logprobs of `scores`.
  void report(int token, const Softmax& scores, Candidate* best) const {
    const float log_exp_sum = std::log(scores.exp_sum);
    op_.tokens[row_] = token;
    op_.logprobs[row_] = scores.x[token] - scores.max_logit - log_exp_sum;
    if (params_.top_logprobs) select_top_k(scores.x, op_.vocab, params_.top_logprobs, best);
    for (int i = 0; i < params_.top_logprobs; ++i) {
      op_.top_ids[row_ * op_.top_stride + i] = best[i].id;
      op_.top_logprobs[row_ * op_.top_stride + i] = best[i].key - scores.max_logit - log_exp_sum;
    }
  }

  const Sample& op_;
  const size_t row_;
  const Sampling& params_;
  const bool is_prompt_, edits_logits_;
  Softmax raw_, sampled_;
};

// The thread that summarizes the last of a row's chunks finishes the row.
void sample(ThreadPool& pool, const Sample& op, int rows) {
  const int chunks = ceil_div(op.width, kLogitChunk);
  const int row_tasks = std::min(chunks, ceil_div(2 * pool.size(), rows));
  auto* summaries = static_cast<Softmax::Chunk*>(
      scratch(Scratch::shared, rows * (2 * chunks * sizeof(Softmax::Chunk) + sizeof(int))));
  int* finished = reinterpret_cast<int*>(summaries + rows * 2 * chunks);
  std::fill_n(finished, rows, 0);
  pool.run(rows * row_tasks, [&](int task) {
    const int row = task / row_tasks, part = task % row_tasks;
    RowSampler sampler(op, row, summaries + row * 2 * chunks);
    for (int chunk = chunks * part / row_tasks; chunk < chunks * (part + 1) / row_tasks; ++chunk)
      sampler.summarize(chunk);
    if (__atomic_add_fetch(finished + row, 1, __ATOMIC_ACQ_REL) == row_tasks) sampler.finish();
  });
}

}  // namespace
}  // namespace shardline
