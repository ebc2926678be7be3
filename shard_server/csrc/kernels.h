// What the CPU kernels take. kernels/ implements this table once per instruction set.
//
// Every kernel gives a row the same bits whatever other rows it runs with and however many threads
// there are: each output is summed by one thread, in one fixed order.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "thread_pool.h"

namespace shardline {

constexpr int kPageTokens = 16;
constexpr int kTerms = 4, kMostRank = 512, kMostExperts = 16;  // as in ops/adapters.py

enum class Storage { f32, f16, bf16, bf16_blocks, u4, u8, e2m1, e4m3, e5m2 };
enum class Activation { silu, gelu, gelu_tanh, relu, clamped_silu };

// A weight [outputs, inputs], cut into panels of Kernels::panel outputs; ops/cpu/packing.py
// describes the bytes.
struct Matrix {
  const uint8_t* data;
  Storage storage;
  int outputs, inputs;
  int depth;              // inputs, with every group padded to whole blocks
  int group, block;       // inputs that share a weight scale, and an activation scale
  float zero_step;        // what one unit of a stored zero point is worth; 0 for offsets
  float unit;             // what all scales are in units of
  const int32_t* gather;  // [depth]: the input at each place, or -1; null if they are in order
  const float* bias;      // padded to whole panels, or null
  const float* scales;    // for FP8: [group, outputs padded to two panels]
  int first_group;        // for FP8: inputs in the first group, which a split may have cut
};

// Matrices that share their input, and whose outputs lie side by side.
using Parts = std::vector<Matrix>;

// Each row goes through its `chosen` best experts, whose results are weighted and summed.
struct Experts {
  std::vector<Parts> up, down;  // by expert; `up` is the gate, then what it multiplies
  const float* x;               // [rows, hidden]
  float *logits, *out;          // the router's [rows, experts], which are overwritten
  int hidden, width, chosen;
  Activation activation;
  bool sigmoid, normalized;  // not softmax; whether the chosen weights sum to 1
  const float* preference;   // [experts], added to the scores only to choose; or null
  // Room to work in, for [rows * chosen] of 1, 1, hidden, 2 * width and width.
  int32_t* ids;
  float *weights, *sorted, *raised, *active;
};

// Adds each row's adapters to y. ops/adapters.py describes the arrays; the pool is half precision.
struct Adapt {
  float* y;
  const float* x;  // [rows, inputs]; or null, to look `ids` up, or where there is no matrix
  const int32_t* ids;
  int stride, inputs, first_id;
  int layer, first_module, modules, pieces, edges[4];
  const void* pool;
  const int32_t *table, *terms, *slots;
  const float *weights, *scalings;
};

// Ids outside [first, first + table.outputs) give zeros: another shard holds them.
struct Embed {
  Matrix table;
  const int32_t* ids;
  int first;
  float scale;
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

// x += y
struct Add {
  float* x;
  const float* y;
  int width;
};

struct Activate {
  const float* x;  // [rows, width], or [rows, 2 * width] as gate then up
  float* out;
  int width;
  Activation kind;
  bool gated;
  const float* gain;  // [width], or null
};

// At most one of these writes a product's input, as part of that product.
struct Source {
  std::optional<AddNorm> norm;
  std::optional<Activate> activation;
};

struct Linear {
  Parts weight;
  const float* x;
  float* out;
  Source source;
};

// x = cap * tanh(x / cap)
struct SoftCap {
  float* x;
  int width;
  float cap;
};

// This shard's part of the mean squares [rows, 2] of all queries, and of all keys.
struct Squares {
  const float* qkv;
  float* out;
  int stride, queries, first_key, keys;
  float query_share, key_share;
};

// RMS-normalizes the first `heads` heads in place, each alone unless `means` [rows, 2] are given.
struct HeadNorm {
  float* qkv;
  const float *weight, *means;
  int stride, heads, query_heads, head_size;
  float eps;
};

// Multiplies each run of `size` values, at least 16, by the orthonormal Hadamard matrix.
struct Hadamard {
  float* x;
  int width, size;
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
  void* pages;  // kernels/pages.h describes the bytes
  Storage storage;
  const int32_t *positions, *slots, *block_tables;
  int table_stride;
  int heads, kv_heads, head_size;
  int group, skipped;           // query head h reads KV head (h + skipped) / group
  float scale, cap;             // of scores; a cap of 0 is none
  int window;                   // keys that a query sees, its own included; 0 is all
  const float *sinks, *slopes;  // by query head, or null
  const float* kv_scales;       // for FP8: [keys | values, KV head], or null
  std::optional<Rope> rope;     // applied first
};

inline int earliest_key(const Attention& op, int row) {
  return op.window && op.positions[row] >= op.window ? op.positions[row] + 1 - op.window : 0;
}

// Values of ShortConv::state_in that are not blocks, as in ops/interface.py.
constexpr int kContinueState = -1, kZeroState = -2;

// out = C * conv(B * u), where conv is a causal depthwise convolution over a sequence's rows.
struct ShortConv {
  const float* x;       // [rows, 3 * channels], as B | C | u
  float* out;           // [rows, channels]
  const float* weight;  // [kernel_size, channels]; the last tap is for the current token
  const float* bias;    // [channels], or null
  float* states;        // [blocks, kernel_size - 1, channels]: the latest B * u, oldest first
  // [rows]: the block with the state before the row, kContinueState to follow the row before it,
  // or kZeroState at the start of a sequence.
  const int32_t* state_in;
  const int32_t* state_out;  // [rows]: the block that gets the state after the row, or -1
  int channels, kernel_size;
};

// Mirrors SAMPLING in sampling.py.
struct Sampling {
  uint64_t seed;
  float temperature, top_p, min_p, typical_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, top_logprobs, prompt_length, relative_frequency, processed_logprobs;
};

// Row i chooses the token at positions[i] of slot slots[i]; inside the prompt it only scores it.
struct Sample {
  const float* logits;  // [rows, width], of which ids under `vocab` can be chosen
  int width, vocab;
  const int32_t *slots, *positions;
  const Sampling* settings;  // by slot
  const int32_t* history;    // [slot, history_stride]
  int history_stride;
  const int32_t *bias_starts, *bias_ids;  // row i owns [bias_starts[i], bias_starts[i + 1])
  const float* bias_values;
  const int32_t* mask_of;  // by row: which of `masks`, or -1
  const uint32_t* masks;   // [any, vocab / 32 rounded up]: a bit for each id that may be chosen
  int32_t* tokens;         // -1 where the logits are not finite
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

// Loops that do nothing but what limits the kernels. A task reads kProbeSize bytes of `memory`, as
// `streams` streams, or does as many multiply-adds.
constexpr size_t kProbeSize = 3 << 20;
struct Probe {
  enum Kind { read, integers, shorts, floats } kind;
  const uint8_t* memory;
  int streams;
};

struct Kernels {
  const char* name;
  int panel;
  bool shorts;  // whether it takes Storage::bf16_blocks
  void (*linear)(ThreadPool&, const Linear&, int rows);
  void (*experts)(ThreadPool&, const Experts&, int rows);
  void (*adapt)(ThreadPool&, const Adapt&, int rows);
  void (*embed)(ThreadPool&, const Embed&, int rows);
  void (*add_norm)(ThreadPool&, const AddNorm&, int rows);
  void (*add)(ThreadPool&, const Add&, int rows);
  void (*activate)(ThreadPool&, const Activate&, int rows);
  void (*soft_cap)(ThreadPool&, const SoftCap&, int rows);
  void (*squares)(ThreadPool&, const Squares&, int rows);
  void (*head_norm)(ThreadPool&, const HeadNorm&, int rows);
  void (*rope)(ThreadPool&, const Rope&, int rows);
  void (*hadamard)(ThreadPool&, const Hadamard&, int rows);
  void (*attention)(ThreadPool&, const Attention&, int rows);
  void (*short_conv)(ThreadPool&, const ShortConv&, int rows);
  void (*sample)(ThreadPool&, const Sample&, int rows);
  void (*quantize)(ThreadPool&, const Quantize&, int groups);
  void (*probe)(ThreadPool&, const Probe&, int tasks);
  void (*write_part)(const float* x, int count, Storage, void* part);
  void (*add_part)(const void* part, int count, Storage, bool first, float* sum);
};

// Those that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace shardline
