// What the CPU kernels take. kernels/ implements this table once per instruction set.
//
// Every kernel gives a row the same bits whatever other rows it runs with and however many threads
// there are: each output is summed by one thread, in one fixed order.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "thread_pool.h"

namespace shardline {

constexpr int kPageTokens = 16;

enum class Storage { f32, f16, bf16, u4, u8 };
enum class Activation { silu, gelu, gelu_tanh, relu };

// A weight [outputs, inputs], cut into panels of Kernels::panel outputs; ops/cpu/packing.py
// describes the bytes.
struct Matrix {
  const uint8_t* data;
  Storage storage;
  int outputs, inputs;
  int depth;              // inputs, with every group padded to whole blocks
  int group, block;       // inputs that share a weight scale, and an activation scale
  float zero_step;        // what one unit of a stored zero point is worth
  const int32_t* gather;  // [depth]: the input at each place, or -1; null if they are in order
  const float* bias;      // padded to whole panels, or null
};

struct Linear {
  Matrix weight;
  const float* x;  // [rows, weight.inputs]
  float* out;      // [rows, out_stride]
  int out_stride;
};

// Ids outside [first, first + table.outputs) give zeros: another shard holds them.
struct Embed {
  Matrix table;
  const int32_t* ids;
  int first;
  float* out;
};

// residual += delta; out = norm(residual). Delta and bias may be null.
struct AddNorm {
  float* residual;
  const float *delta, *weight, *bias;
  float* out;
  int width;
  float eps;
  bool centered;
};

struct Activate {
  const float* x;  // [rows, width], or [rows, 2 * width] as gate then up
  float* out;
  int width;
  Activation kind;
  bool gated;
};

// Rotates the first `heads` heads of each row in place, pairing i with i + half.
struct Rope {
  float* x;
  int stride, heads, head_size, half;
  const int32_t* positions;
  const float* table;  // [position, cos | sin]
};

// Stores each row's key and value, then attends to everything up to its position.
struct Attention {
  const float* qkv;  // [rows, (heads + 2 * kv_heads) * head_size]
  float* out;
  // [block, kv head] of keys [padded head size, kPageTokens], then values transposed to that.
  void* pages;
  Storage storage;
  const int32_t *positions, *seats, *block_tables;
  int table_stride;
  int heads, kv_heads, head_size;
  int group, skipped;  // query head h reads KV head (h + skipped) / group
  float scale;
};

// Mirrors SAMPLING in sampling.py.
struct Sampling {
  uint64_t seed;
  float temperature, top_p, min_p, typical_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, top_logprobs, prompt_length;
};

// Row i chooses the token at positions[i] of seat seats[i]; inside the prompt it only scores it.
struct Sample {
  const float* logits;  // [rows, width], of which ids under `vocab` can be chosen
  int width, vocab;
  const int32_t *seats, *positions;
  const Sampling* settings;  // by seat
  const int32_t* history;    // [seat, history_stride]
  int history_stride;
  const int32_t *bias_starts, *bias_ids;  // row i owns [bias_starts[i], bias_starts[i + 1])
  const float* bias_values;
  int32_t* tokens;  // -1 where the logits are not finite
  float* logprobs;
  int32_t* top_ids;  // [rows, top_stride]
  float* top_logprobs;
  int top_stride;
};

// weight ~ scale * (code - zero * zero_step), for consecutive groups.
struct Quantize {
  const float* weights;     // [groups, group]
  const float* importance;  // [period, group], repeating: what an error in each place costs
  int period, group, bits;
  float zero_step;
  uint8_t *codes, *zeros;
  float* scales;  // exact in half precision
};

struct Kernels {
  const char* name;
  int panel;
  void (*linear)(ThreadPool&, const Linear&, int rows);
  void (*embed)(ThreadPool&, const Embed&, int rows);
  void (*add_norm)(ThreadPool&, const AddNorm&, int rows);
  void (*activate)(ThreadPool&, const Activate&, int rows);
  void (*rope)(ThreadPool&, const Rope&, int rows);
  void (*attention)(ThreadPool&, const Attention&, int rows);
  void (*sample)(ThreadPool&, const Sample&, int rows);
  void (*quantize)(ThreadPool&, const Quantize&, int groups);
  void (*write_part)(const float* x, int count, Storage, void* part);
  void (*add_part)(const void* part, int count, Storage, bool first, float* sum);
};

// Those that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace shardline
