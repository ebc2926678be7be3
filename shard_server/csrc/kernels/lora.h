// Multi-LoRA: applies each row's adapters to a matmul's output, as Punica's shrink and expand
// kernels do. It also applies the gains and shifts of DoRA and control vectors. ops/adapters.py
// gives the formula and the layouts.
//
// A task takes one module for a few consecutive rows of one sequence, through both low-rank
// matrices. So one job serves all the adapters of a batch.
#pragma once

#include "float_tile.h"

namespace shardline {
namespace {

// One adapter's tensors for one module.
struct LoraModule {
  const Half *down, *up, *gain, *shift;  // LoRA's A and B, and two vectors; each may be null
  int rank, expert_rank;                 // expert_rank is 0 unless it is an X-LoRA
  float weight;                          // the adapter weight that the request gave
};

// Looks up the slot's adapter number `index`. The result is empty if there is none, or if it does
// not apply to this layer.
INLINE LoraModule find_module(const Lora& op, int slot, int index, int module) {
  const int32_t* assigned = op.slot_adapters + (size_t(slot) * kMaxAdaptersPerSequence + index) * 3;
  if (assigned[0] < 0 || op.layer < assigned[1] || op.layer > assigned[2]) return {};
  const int32_t* entry = op.table + (size_t(assigned[0]) * op.num_modules + module) * 6;
  // An entry is four offsets into the pool, in units of 16 values or -1, and then the two ranks.
  const auto at = [&](int field) {
    return entry[field] < 0 ? nullptr
                            : static_cast<const Half*>(op.pool) + size_t(entry[field]) * 16;
  };
  return {at(0),
          at(1),
          at(2),
          at(3),
          entry[4],
          entry[5],
          op.adapter_weights[slot * kMaxAdaptersPerSequence + index]};
}

// low_rank = adapter.weight * x @ A.T. The embedding's x is one-hot, so it reads a column of A.
template <int Rows>
void shrink(const Lora& op, const LoraModule& adapter, size_t row, float (*low_rank)[kMaxRank]) {
  constexpr int kVectors = 16 / kLanes;
  const size_t depth = op.inputs;
  for (int first = 0; first < adapter.rank; first += 16) {
    const Half* columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) columns[v] =
        adapter.down + first * depth + v * kLanes;
    F sums[Rows][kVectors] = {};
    if (op.x) {
      float_tile(sums, op.x + row * depth, depth, columns, 16, depth, 1024);
    } else {
      for (int r = 0; r < Rows; ++r)
        if (const size_t id = op.ids[row + r] - op.first_id; id < depth)
          for (int v = 0; v < kVectors; ++v) sums[r][v] = load(columns[v] + id * 16);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store(low_rank[r] + first + v * kLanes, sums[r][v] * adapter.weight);
      }
    }
  }
}

// y += low_rank @ B.T
template <int Rows>
void expand(const LoraModule& adapter, const float (*low_rank)[kMaxRank], float* y, size_t stride,
            int width) {
  constexpr int kVectors = std::min(32 / kLanes, tile_vectors(Rows));
  for (int column = 0; column < width; column += kVectors * kLanes) {
    const Half* columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = adapter.up + size_t(column / 32) * adapter.rank * 32 + column % 32 + v * kLanes;
    }
    F sums[Rows][kVectors] = {};
    float_tile(sums, low_rank[0], kMaxRank, columns, 32, adapter.rank, 1024);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* at = y + r * stride + column + v * kLanes;
        const int left = width - column - v * kLanes;
        store_n(at, load_n(at, left) + sums[r][v], left);
      }
    }
  }
}

void lora_rows(const Lora& op, size_t row, int rows, int slice) {
  const int module = op.first_module + slice, width = op.edges[slice + 1] - op.edges[slice];
  float* y = op.y + row * op.stride + op.edges[slice];
  LoraModule adapters[kMaxAdaptersPerSequence];
  bool has_gain_or_shift = false;
  for (int index = 0; index < kMaxAdaptersPerSequence; ++index) {
    adapters[index] = find_module(op, op.slots[row], index, module);
    has_gain_or_shift |= adapters[index].gain || adapters[index].shift;
  }
  for (int i = 0; has_gain_or_shift && i < width; i += kLanes) {
    F gain = splat(1), shift{};
    for (const LoraModule& adapter : adapters) {
      if (adapter.gain) gain += load(adapter.gain + i) * adapter.weight;
      if (adapter.shift) shift += load(adapter.shift + i) * adapter.weight;
    }
    for (int r = 0; r < rows; ++r) {
      float* at = y + size_t(r) * op.stride + i;
      store_n(at, fmadd(load_n(at, width - i), gain, shift), width - i);
    }
  }
  for (const LoraModule& adapter : adapters) {
    if (!adapter.rank) continue;
    alignas(64) float low_rank[kFloatRows][kMaxRank];
    with_constant<kFloatRows>(
        rows, [&](auto tile_rows) { shrink<tile_rows()>(op, adapter, row, low_rank); });
    // X-LoRA scales each expert's part of the rank by that token's scaling.
    for (int r = 0; adapter.expert_rank && r < rows; ++r) {
      const float* scalings =
          op.scalings + ((row + r) * op.num_modules + module) * kMaxXloraExperts;
      for (int i = 0; i < std::min(adapter.rank, adapter.expert_rank * kMaxXloraExperts); ++i)
        low_rank[r][i] *= scalings[i / adapter.expert_rank];
    }
    with_constant<kFloatRows>(
        rows, [&](auto tile_rows) { expand<tile_rows()>(adapter, low_rank, y, op.stride, width); });
  }
}

void lora(ThreadPool& pool, const Lora& op, int rows) {
  struct Task {
    int row, rows, slice;
  };
  Task* tasks = static_cast<Task*>(scratch(Scratch::lists, rows * op.num_slices * sizeof(Task)));
  int count = 0;
  for (int row = 0, end; row < rows; row = end) {
    const int slot = op.slots[row];
    for (end = row + 1; end < rows && end - row < kFloatRows && op.slots[end] == slot;) ++end;
    for (int slice = 0; slice < op.num_slices; ++slice)
      for (int index = 0; index < kMaxAdaptersPerSequence; ++index)
        if (const LoraModule found = find_module(op, slot, index, op.first_module + slice);
            found.rank || found.shift) {
          tasks[count++] = {row, end - row, slice};
          break;
        }
  }
  if (count)
    pool.run(count, [&](int i) { lora_rows(op, tasks[i].row, tasks[i].rows, tasks[i].slice); });
}

}  // namespace
}  // namespace shardline
