// The arguments of every CPU kernel, and the table of kernels that kernels/ fills in once for each
// instruction set.
//
// Activations are row-major float32, with one row for each token of the step. The rows of one
// sequence are consecutive and in order. The structs only point at memory; the caller keeps it
// alive.
//
// Every kernel is batch invariant: a row gets the same bits whatever rows it runs with and however
// many threads there are, because each output is summed in one fixed order.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "matrix.h"
#include "thread_pool.h"

namespace shardline {

constexpr int kKvBlockSize = 16;  // tokens in a KV block; BLOCK_SIZE in ops/interface.py
// These mirror the limits in ops/adapters.py.
constexpr int kMaxAdaptersPerSequence = 4, kMaxRank = 512, kMaxXloraExperts = 16, kMaxSlices = 5;

enum class Activation { silu, gelu, gelu_tanh, relu, clamped_silu, relu2, sigmoid };

// Fills panels of Storage::bf16_blocks, whose exponents are already there.
struct PackInt16 {
  const uint16_t* weights;  // bfloat16 [panel, depth / 2, output, 2]
  uint8_t* panels;
  int depth;
};

// Matrices that share their input and whose outputs are concatenated, such as Q, K and V. Each may
// have a different storage.
using FusedMatrix = std::vector<Matrix>;

// A mixture of experts: each row goes through its top_k experts, and their results are summed by
// the routing weights.
struct Moe {
  std::vector<FusedMatrix> up, down;  // by expert; `up` gives the gate, then the up projection
  const float* x;                     // [rows, hidden_size]
  float* logits;                      // the router's [rows, experts]; overwritten with its scores
  float* out;                         // [rows, hidden_size]
  int hidden_size, intermediate_size, top_k;
  Activation activation;
  bool sigmoid;      // the scores are the logits' sigmoid, not their softmax
  bool renormalize;  // the top_k routing weights are scaled to sum to 1
  // [experts], or null. It is added to the scores to select experts, but not to weight them.
  const float* score_correction_bias;
  const float* scales;     // [experts], or null. It multiplies the routing weights.
  int groups, top_groups;  // experts come only from the top_groups best of these equal groups
  bool gated;              // if not, `up` has no gate
  // Workspace, with one row for each of the rows * top_k selections.
  int32_t* ids;
  float* weights;
  float* sorted_rows;  // [.., hidden_size]
  float* gate_up;      // [.., 2 * intermediate_size]
  float* activated;    // [.., intermediate_size]
};

// Applies each row's adapters to y, the base model's result for x. ops/adapters.py gives the
// formula and the layout of the tables.
struct Lora {
  float* y;
  const float* x;      // [rows, inputs]; null for the embedding, or where there is no matrix
  const int32_t* ids;  // [rows]: the embedding's token ids, in place of x
  int stride, inputs;  // floats in a row of y, and of x
  int first_id;        // where this shard's part of the vocabulary starts
  int layer;
  // y is made of num_slices modules, such as Q, K and V. Slice i is module first_module + i of the
  // model's num_modules, and has the columns [edges[i], edges[i + 1]).
  int first_module, num_modules, num_slices, edges[kMaxSlices + 1];
  const void* pool;      // all loaded adapters' tensors, in float16
  const int32_t* table;  // [adapters, num_modules, 6]: each module's rank and offsets in the pool
  // [slots, kMaxAdaptersPerSequence, (adapter or -1, first layer, last layer)]
  const int32_t* slot_adapters;
  const int32_t* slots;          // [rows]
  const float* adapter_weights;  // [slots, kMaxAdaptersPerSequence]
  const float* scalings;         // X-LoRA's [rows, num_modules, kMaxXloraExperts]
};

// out = table[ids - first_id] * scale. An id outside the table is on another shard and gives zeros.
struct Embed {
  Matrix table;
  const int32_t* ids;
  int first_id;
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
  bool layer_norm;  // LayerNorm, not RMSNorm
};

// x *= factor
struct Scale {
  float* x;
  int width;
  float factor;
};

// x += y
struct Add {
  float* x;
  const float* y;
  int width;
};

// Keeps each column of x between its own bounds.
struct Clamp {
  float* x;
  const float *low, *high;
  int width;
};

// x[row] = source[index[row]], or += if `add`, for the rows whose index is not negative.
struct PutRows {
  float* x;
  const float* source;
  const int32_t* index;
  int width, source_stride;
  bool add;
};

// out = activation(x) * up * gain. `up` and `gain` may be null.
struct Activate {
  const float *x, *up;
  int stride, up_stride;
  float* out;  // [rows, width]
  int width;
  Activation kind;
  const float* gain;  // [width]
  bool broadcast;     // x has one value for each row
};

// A matmul for each head, with that head's own matrix. A head of x is `kept` values, which are
// copied, and then the matrix's inputs. `appended` is copied after the last head.
struct HeadLinear {
  std::vector<FusedMatrix> weights;  // by head
  const float *x, *appended;         // the second may be null
  float* out;
  float* by_head;  // workspace: [heads, rows, inputs]
  int kept, appended_width;
};

// The operation that writes a matmul's input, fused into that matmul. At most one is set.
struct Prologue {
  std::optional<AddNorm> norm;
  std::optional<Activate> activation;
};

// out = x @ weight.T + bias
struct Linear {
  FusedMatrix weight;
  const float* x;
  float* out;
  Prologue prologue;
  std::optional<Matrix> next;  // of the following Linear, for idle threads to prefetch
};

// x = cap * tanh(x / cap)
struct SoftCap {
  float* x;
  int width;
  float cap;
};

// For a QK norm that spans all heads: this shard's contribution to the mean square of each row's
// queries and of its keys. An all-reduce completes it.
struct MeanSquares {
  const float* qkv;  // [rows, stride]
  float* out;        // [rows, 2]
  int stride;
  int query_width, key_start, key_width;  // the columns to sum; the queries start at 0
  float query_scale, key_scale;           // 1 / the width over all shards
};

// RMSNorm of a row's first heads, in place.
struct QkNorm {
  float* qkv;           // [rows, stride]
  const float* weight;  // [heads * head_size]
  const float* means;   // [rows, 2] from MeanSquares; null to normalize each head by itself
  int stride;
  int heads, query_heads, head_size;
  float eps;
};

// Multiplies every `size` consecutive values of a row's first `width` by the orthonormal Hadamard
// matrix, in place. `size` is a power of two, at least 16.
struct Hadamard {
  float* x;
  int stride, width, size;
};

// Applies NeoX-style RoPE to the first `heads` heads of each row, in place. Dimension i pairs with
// i + half, and the dimensions from 2 * half on stay as they are.
struct Rope {
  float* x;
  int stride, heads, head_size, half;
  const int32_t* positions;
  const float* table;  // [position, cos | sin]
};

// These have the names of KvFormat in ops/interface.py. int16 needs Kernels::has_int16_dot.
enum class KvType { float32, float16, fp8_e4m3fn, fp8_e5m2, int16, int8, int4 };

// Writes each row's key and value to the paged KV cache, then computes attention over it.
struct Attention {
  float* qkv;  // [rows, stride]: the query heads, the key heads, then the value heads
  int stride;
  float* out;           // [rows, heads * value_size]
  void* kv_cache;       // kernels/kv_cache.h describes the bytes
  size_t block_stride;  // bytes from one block of the cache to the next
  KvType kv_type;
  const int32_t *positions, *slots;  // [rows]
  const int32_t* last_keys;          // [rows]: Batch.last_keys in ops/interface.py
  const int32_t* block_tables;       // [slots, table_stride]
  int table_stride;
  int heads, kv_heads, head_size;
  // Query head h reads KV head (h + skipped) / queries_per_kv. `skipped` counts the query heads of
  // the first KV head that are on another shard.
  int queries_per_kv, skipped;
  float scale, cap;        // the scores' scale and soft cap; a cap of 0 is none
  int window;              // keys that a query sees, including its token's; 0 is all
  const float* sinks;      // [heads]: attention sink logits, or null
  const float* slopes;     // [heads]: ALiBi slopes, or null
  const float* kv_scales;  // FP8 only: [keys | values, kv_heads], or null
  int latent;              // if not 0, there are no values: a key's last `latent` serve as one
  bool stores;             // if not, there are only queries, and another layer fills the cache
  // A query is multiplied by 1 + boost * ln(1 + position / boost_period).
  float boost;
  int boost_period;
  std::optional<Rope> rope;  // fused; it changes only the keys in place

  int value_size() const { return latent ? latent : head_size; }
};

// The position of the first key that a row attends to.
inline int window_start(const Attention& op, int row) {
  return op.window && op.positions[row] >= op.window ? op.positions[row] + 1 - op.window : 0;
}

// Each row attends to all rows of its segment. Ops.full_attention in ops/interface.py has more.
struct FullAttention {
  const float* qkv;  // as in Attention, like the heads
  int stride;
  float* out;
  const int32_t* segments;  // [rows, (first row, end row)]
  int heads, kv_heads, head_size, queries_per_kv, skipped;
  float scale;
  const float* bias;  // [heads, 2 * reach + 1], or null
  int reach;
  bool exact;  // if not, it multiplies in int16, which needs Kernels::has_int16_dot
};

// Values of ShortConv::state_in that are not blocks, as in ops/interface.py.
constexpr int kContinueState = -1, kZeroState = -2;

// out = C * conv(B * u) if gated, or else silu(conv(x)), where conv is a causal depthwise
// convolution over a sequence's rows.
struct ShortConv {
  const float* x;       // [rows, stride]; if gated, B | C | u
  float* out;           // [rows, channels]
  const float* weight;  // [kernel_size, channels]; the last tap is for the current token
  const float* bias;    // [channels], or null
  float* states;        // [blocks, kernel_size - 1, channels]: the latest inputs, oldest first
  // [rows]: the block with the state before the row, kContinueState to follow the row before it,
  // or kZeroState at the start of a sequence.
  const int32_t* state_in;
  const int32_t* state_out;  // [rows]: the block that gets the state after the row, or -1
  int stride, channels, kernel_size;
  bool gated;
};

constexpr int kScanStrip = 32;  // the columns of a state that one task takes

// The recurrence of a gated delta net or of Mamba2. ScanParams in ops/interface.py has the formula.
struct Scan {
  const float* qkv;    // [rows, queries | keys | values]
  const float* gates;  // [rows, gate_stride]: for the delta rule b | a, and otherwise a
  int gate_stride;
  float* out;                           // [rows, heads * value_size]
  float* states;                        // kernels/scan.h describes a block
  const int32_t *state_in, *state_out;  // as in ShortConv
  int heads, key_heads, key_size, value_size;
  const float *decay_rates, *step_bias;  // [heads]
  const float* skip;                     // [heads] for Mamba2, and null for the delta rule
  float min_step, max_step;

  size_t qkv_width() const { return 2 * key_heads * key_size + heads * value_size; }
};

// One request's sampling parameters. The layout mirrors SAMPLING in ops/sampling.py.
struct Sampling {
  uint64_t seed;
  float temperature, top_p, min_p, typical_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, top_logprobs, prompt_length, relative_frequency, processed_logprobs;
};

// Row i samples the token at positions[i] of the sequence in slots[i]. At a position inside the
// prompt, it only gives the logprobs of the token that is there.
struct Sample {
  const float* logits;  // [rows, width]; only ids under `vocab` can be sampled
  int width, vocab;
  const int32_t *slots, *positions;
  const Sampling* settings;  // by slot
  const int32_t* history;    // [slots, history_stride]: each sequence's tokens so far
  int history_stride;
  // Logit biases. Those of row i are at [bias_starts[i], bias_starts[i + 1]).
  const int32_t *bias_starts, *bias_ids;
  const float* bias_values;
  const int32_t* mask_of;  // [rows]: an index into `masks`, or -1
  // Grammar bitmasks [masks, ceil(vocab / 32)]. A set bit allows that token.
  const uint32_t* masks;
  int32_t* tokens;  // -1 where the logits are not finite
  float* logprobs;
  int32_t* top_ids;  // [rows, top_stride]
  float* top_logprobs;
  int top_stride;
};

// Multiplies rows of weights by `smoothing`, rotates them, and fills the fields of a RotatedWeight.
struct Quantize {
  const float* weights;    // [rows, inputs]
  const float* smoothing;  // [inputs]
  int inputs;
  uint32_t* codes;
  int8_t* sub_scales;
  float* scales;
};

// A microbenchmark for the roofline that `shardline profile` reports. Each task either reads
// kProbeSize bytes of `memory` as `streams` interleaved streams, or does kProbeSize multiply-adds
// in int8 (`integers`), int16 (`shorts`) or float32 (`floats`), or on AMX (`tiles`).
constexpr size_t kProbeSize = 3 << 20;
struct Probe {
  enum Kind { read, integers, shorts, floats, tiles } kind;
  const uint8_t* memory;
  int streams;
};

// One instruction set's kernels. Each returns when its work is done, and allocates only scratch().
struct Kernels {
  const char* name;
  int panel_width;     // outputs in a panel of packed weights
  bool has_int16_dot;  // whether it can multiply Storage::bf16_blocks
  bool has_amx;
  int sums_per_lane;  // see kernels/isa.h
  void (*linear)(ThreadPool&, const Linear&, int rows);
  void (*head_linear)(ThreadPool&, const HeadLinear&, int rows);
  void (*moe)(ThreadPool&, const Moe&, int rows);
  void (*lora)(ThreadPool&, const Lora&, int rows);
  void (*embed)(ThreadPool&, const Embed&, int rows);
  void (*add_norm)(ThreadPool&, const AddNorm&, int rows);
  void (*add)(ThreadPool&, const Add&, int rows);
  void (*put_rows)(ThreadPool&, const PutRows&, int rows);
  void (*clamp)(ThreadPool&, const Clamp&, int rows);
  void (*scale)(ThreadPool&, const Scale&, int rows);
  void (*activate)(ThreadPool&, const Activate&, int rows);
  void (*soft_cap)(ThreadPool&, const SoftCap&, int rows);
  void (*mean_squares)(ThreadPool&, const MeanSquares&, int rows);
  void (*qk_norm)(ThreadPool&, const QkNorm&, int rows);
  void (*rope)(ThreadPool&, const Rope&, int rows);
  void (*hadamard)(ThreadPool&, const Hadamard&, int rows);
  void (*attention)(ThreadPool&, const Attention&, int rows);
  void (*full_attention)(ThreadPool&, const FullAttention&, int rows);
  void (*short_conv)(ThreadPool&, const ShortConv&, int rows);
  void (*scan)(ThreadPool&, const Scan&, int rows);
  void (*sample)(ThreadPool&, const Sample&, int rows);
  void (*quantize)(ThreadPool&, const Quantize&, int rows);
  void (*pack_int16)(ThreadPool&, const PackInt16&, int panels);
  void (*probe)(ThreadPool&, const Probe&, int tasks);
  // The two halves of a shared-memory all-reduce; see kernels/all_reduce.h.
  void (*write_partial)(const float* x, int count, Storage, void* partial);
  void (*add_partial)(const void* partial, int count, Storage, bool first, float* sum);
};

// The instruction sets that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace shardline
