// Runs the NEON kernels and the portable ones on the same inputs, and prints their relative errors
// for test_neon.py. Both have panels of 8 outputs, so they can read the same packed bytes.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

#include "kernels.h"

using namespace shardline;
using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;

namespace {

std::mt19937 generator;
ThreadPool pool(3);

Floats normal(size_t count) {
  Floats x(count);
  for (float& value : x) value = std::normal_distribution<float>()(generator);
  return x;
}

// Appends random bytes. With bit 0x40 masked off, they are small finite numbers in every float
// type.
void append(Bytes& bytes, size_t count, int mask) {
  while (count--) bytes.push_back(generator() & mask);
}

template <class Run>
void compare(const std::string& name, const Run& run) {
  const auto sets = supported_kernels();
  const Floats neon = run(*sets.front()), portable = run(*sets.back());
  double error = 0, size = 0;
  for (size_t i = 0; i < neon.size(); ++i)
    error += std::pow(neon[i] - portable[i], 2), size += std::pow(portable[i], 2);
  std::printf("%s: %g\n", name.c_str(), std::sqrt(error / size));
}

void matmuls(Storage storage, int group, float zero_step) {
  constexpr int kOutputs = 45, kPadded = 48, kInputs = 1280, kRows = 23;
  const bool quantized = storage == Storage::u4 || storage == Storage::u8 || has_table(storage);
  Bytes data;
  for (int i = 0; quantized && i < kPadded / 8 * kInputs / group; ++i) {
    if (storage == Storage::mxfp4)
      for (int output = 0; output < 8; ++output) data.push_back(120 + generator() % 8);
    else
      append(data, storage == Storage::nvfp4 ? 8 : 16, 0x3f);
    if (!has_table(storage)) zero_step ? append(data, 8, 0xff) : append(data, 16, 0xbf);
    append(data, group * (storage == Storage::u8 ? 8 : 4), 0xff);
  }
  if (!quantized) append(data, 4 * kPadded * kInputs, 0xbf);
  const Floats x = normal(kRows * kInputs), bias = normal(kPadded),
               scales = normal(kPadded * kInputs);
  const Matrix m{data.data(),
                 storage,
                 kOutputs,
                 kInputs,
                 kInputs,
                 group,
                 quantized ? std::min(group, storage == Storage::u4 ? 128 : 32) : 0,
                 zero_step,
                 1,
                 nullptr,
                 bias.data(),
                 scales.data(),
                 group};
  const auto matmul = [&](const Kernels& kernels, int chunk) {
    Floats out(kRows * kOutputs);
    for (int row = 0; row < kRows; row += chunk)
      kernels.linear(pool, {{m}, &x[row * kInputs], &out[row * kOutputs], {}},
                     std::min(chunk, kRows - row));
    return out;
  };
  const std::string name =
      std::to_string(int(storage)) + "/" + std::to_string(group) + "/" + std::to_string(zero_step);
  compare("linear " + name, [&](const Kernels& kernels) {
    const Floats unchunked = matmul(kernels, kRows);
    for (int chunk : {1, 2, 3, 4, 5, 6})
      if (matmul(kernels, chunk) != unchunked)
        std::printf("linear %s changes in batches of %d: inf\n", name.c_str(), chunk);
    return unchunked;
  });
  compare("embed " + name, [&](const Kernels& kernels) {
    const int32_t ids[] = {0, 5, 13, 44};
    Floats out(4 * kInputs);
    kernels.embed(pool, {m, ids, 0, 1, out.data()}, 4);
    return out;
  });
}

// The order of the codes differs between the two sets, so they are all alike. The scales are not.
void super_blocks(Storage storage) {
  constexpr int kInputs = 2 * kSuperBlock, kRows = 7;
  const SuperBlockFormat format = super_block_format(storage);
  const int halves = 2 * (1 + format.has_mins);
  Bytes data;
  for (int block = 0; block < 2; ++block) {
    append(data, 8 * halves, 0x3f);
    append(data, 8 * (format.header_bytes() - halves), 0xff);
    data.insert(data.end(), kSuperBlock * format.bits, 0xff);
  }
  const Floats x = normal(kRows * kInputs);
  Matrix m{data.data(), storage, 8, kInputs, kInputs, kSuperBlock, kSuperBlock, 0, 1};
  m.first_group_size = kSuperBlock;
  compare("K-quant " + std::to_string(format.bits), [&](const Kernels& kernels) {
    Floats out(kRows * 8);
    kernels.linear(pool, {{m}, x.data(), out.data(), {}}, kRows);
    return out;
  });
}

void attention(KvType type) {
  constexpr int kTokens = 300, kSize = 64, kWidth = 10 * kSize;
  Floats qkv = normal(kTokens * kWidth);
  std::vector<int32_t> positions(kTokens), slots(kTokens);
  std::iota(positions.begin(), positions.end(), 0);
  const auto attend = [&](const Kernels& kernels, int chunk) {
    Floats out(kTokens * 6 * kSize), kv_cache(20 * kKvBlockSize * 4 * kSize);
    for (int row = 0; row < kTokens; row += chunk)
      kernels.attention(pool,
                        {.qkv = &qkv[row * kWidth],
                         .stride = kWidth,
                         .out = &out[row * 6 * kSize],
                         .kv_cache = kv_cache.data(),
                         .block_stride = kKvBlockSize * 4 * kSize * sizeof(float),
                         .kv_type = type,
                         .positions = &positions[row],
                         .slots = slots.data(),
                         .last_keys = &positions[row],
                         .block_tables = positions.data(),
                         .heads = 6,
                         .kv_heads = 2,
                         .head_size = kSize,
                         .queries_per_kv = 3,
                         .scale = 0.125f,
                         .stores = true},
                        chunk);
    return out;
  };
  const std::string name = "attention " + std::to_string(int(type));
  compare(name, [&](const Kernels& kernels) {
    const Floats unchunked = attend(kernels, kTokens);
    if (attend(kernels, 1) != unchunked)
      std::printf("%s changes with chunking: inf\n", name.c_str());
    return unchunked;
  });
}

void encoder_kernels() {
  constexpr int kRows = 300, kSize = 18, kInputs = kDenseBlock + 64;
  const Floats x = normal(kRows * kInputs), bias = normal(2 * 9);
  std::vector<int32_t> segments;
  for (int row = 0; row < kRows; ++row)
    segments.insert(segments.end(), {row < 7 ? 0 : 7, row < 7 ? 7 : kRows});
  compare("full_attention", [&](const Kernels& kernels) {
    Floats out(kRows * 2 * kSize);
    kernels.full_attention(pool,
                           {x.data(), kInputs, out.data(), segments.data(), 2, 1, kSize, 2, 0,
                            0.25f, bias.data(), 4, true},
                           kRows);
    return out;
  });
  Bytes data;
  for (int panel = 0; panel < 2; ++panel)
    for (int block : {kDenseBlock, 64}) {
      append(data, 8 * block, 0xff);
      const Floats scales = normal(8);
      const auto* bytes = reinterpret_cast<const uint8_t*>(scales.data());
      data.insert(data.end(), bytes, bytes + 8 * sizeof(float));
    }
  Matrix m{data.data(), Storage::dense_i8, 13, kInputs, kInputs, kDenseBlock, kDenseBlock, 0, 1};
  m.gain = x.data();
  compare("dense int8", [&](const Kernels& kernels) {
    Floats out(23 * 13);
    kernels.linear(pool, {{m}, x.data(), out.data(), {}}, 23);
    return out;
  });
}

void row_kernels() {
  const Floats x = normal(8 * 200), weight = normal(200);
  for (int kind = 0; kind <= int(Activation::clamped_silu); ++kind)
    compare("activate " + std::to_string(kind), [&](const Kernels& kernels) {
      Floats out(8 * 100);
      kernels.activate(pool, {x.data(), &x[100], 200, 200, out.data(), 100, Activation(kind)}, 8);
      return out;
    });
  compare("add_norm", [&](const Kernels& kernels) {
    Floats residual = x, out(x.size());
    kernels.add_norm(
        pool, {residual.data(), x.data(), weight.data(), nullptr, out.data(), 200, 1e-5f, true}, 8);
    return out;
  });
  compare("short_conv", [&](const Kernels& kernels) {
    constexpr int kChannels = 66;
    const int32_t state_in[] = {kZeroState, -1, -1, -1, 0, -1, -1, -1},
                  state_out[] = {-1, -1, -1, 0, -1, -1, -1, -1};
    Floats out(8 * kChannels), state(2 * kChannels);
    kernels.short_conv(pool,
                       {x.data(), out.data(), weight.data(), nullptr, state.data(), state_in,
                        state_out, 3 * kChannels, kChannels, 3, true},
                       8);
    return out;
  });
  compare("quantize", [&](const Kernels& kernels) {
    const Floats smoothing(64, 1);
    Floats scales(25), weights(x.size());
    std::vector<uint32_t> codes(x.size() / 8);
    std::vector<int8_t> sub_scales(x.size() / 16);
    kernels.quantize(
        pool, {x.data(), smoothing.data(), 64, codes.data(), sub_scales.data(), scales.data()}, 25);
    for (size_t i = 0; i < x.size(); ++i) {
      const int code = codes[i / 8] >> (i % 4 * 8 + i / 4 % 2 * 4) & 15;
      weights[i] = scales[i / 64] * sub_scales[i / 16] * (code - 8);
    }
    return weights;
  });
  // The layout differs between the two sets, so all sub-scales are alike and all words are too.
  compare("rotated matmul", [&](const Kernels& kernels) {
    const int block = 16 * kernels.sums_per_lane, header = 8 * kernels.sums_per_lane;
    Bytes data(64 / block * (header + 4 * block));
    for (size_t i = 0; i < data.size(); ++i)
      data[i] = int(i % (header + 4 * block)) < header ? -77 : 0x3e;
    Floats out(25 * 8);
    const Matrix m{data.data(), Storage::rotated, 8,        64, 64,      block,   block,   0, 1,
                   nullptr,     nullptr,          x.data(), 0,  nullptr, nullptr, x.data()};
    kernels.linear(pool, {{m}, x.data(), out.data(), {}}, 25);
    return out;
  });
  compare("sample", [&](const Kernels& kernels) {
    const Sampling settings{7, 0.8f, 0.9f, 0, 1, 1};
    const int32_t none[9] = {}, positions[] = {0, 1, 2, 3, 4, 5, 6, 7},
                  masks[] = {-1, -1, -1, -1, -1, -1, -1, -1};
    int32_t tokens[8];
    Floats logprobs(8);
    kernels.sample(pool,
                   {x.data(), 200, 200, none, positions, &settings, none, 0, none, nullptr, nullptr,
                    masks, nullptr, tokens, logprobs.data()},
                   8);
    return logprobs;
  });
}

}  // namespace

int main(int count, char**) {
  for (const Kernels* kernels : supported_kernels()) std::printf("%s ", kernels->name);
  std::puts("");
  if (count > 1) return 0;
  for (Storage storage : {Storage::f32, Storage::f16, Storage::bf16, Storage::e4m3})
    matmuls(storage, 128, 0);
  for (Storage storage : {Storage::u4, Storage::u8})
    for (int group : {16, 32, 128})
      for (float zero_step : {0.f, 1.f / 16}) matmuls(storage, group, zero_step);
  for (Storage storage : {Storage::mxfp4, Storage::nvfp4, Storage::iq4})
    matmuls(storage, table_block(storage), 0);
  for (KvType type : {KvType::float32, KvType::float16, KvType::fp8_e4m3fn, KvType::fp8_e5m2,
                      KvType::int8, KvType::int4})
    attention(type);
  for (Storage storage :
       {Storage::q2_k, Storage::q3_k, Storage::q4_k, Storage::q5_k, Storage::q6_k})
    super_blocks(storage);
  row_kernels();
  encoder_kernels();
}
