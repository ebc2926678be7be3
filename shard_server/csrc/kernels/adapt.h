// Adds the adapters' changes to a matrix product. A task takes one module for a few consecutive
// rows of one sequence, through both of its thin matrices, so all adapters share one job.
#pragma once

#include "float_tile.h"

namespace shardline {
namespace {

// One module of one adapter.
struct Change {
  const Half *down, *up, *gain, *shift;  // each may be null
  int rank, each;
  float weight;
};

INLINE Change change_of(const Adapt& op, int slot, int term, int module) {
  const int32_t* own = op.terms + (size_t(slot) * kTerms + term) * 3;
  if (own[0] < 0 || op.layer < own[1] || op.layer > own[2]) return {};
  const int32_t* entry = op.table + (size_t(own[0]) * op.modules + module) * 6;
  const auto at = [&](int field) {
    return entry[field] < 0 ? nullptr
                            : static_cast<const Half*>(op.pool) + size_t(entry[field]) * 16;
  };
  return {at(0), at(1), at(2), at(3), entry[4], entry[5], op.weights[slot * kTerms + term]};
}

template <int Rows>
void shrink(const Adapt& op, const Change& change, size_t row, float (*thin)[kMostRank]) {
  constexpr int kVectors = 16 / kLanes;
  const size_t depth = op.inputs;
  for (int first = 0; first < change.rank; first += 16) {
    const Half* columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = change.down + first * depth + v * kLanes;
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
        store(thin[r] + first + v * kLanes, sums[r][v] * change.weight);
      }
    }
  }
}

template <int Rows>
void expand(const Change& change, const float (*thin)[kMostRank], float* y, size_t stride,
            int width) {
  constexpr int kVectors = std::min(32 / kLanes, tile_vectors(Rows));
  for (int column = 0; column < width; column += kVectors * kLanes) {
    const Half* columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = change.up + size_t(column / 32) * change.rank * 32 + column % 32 + v * kLanes;
    }
    F sums[Rows][kVectors] = {};
    float_tile(sums, thin[0], kMostRank, columns, 32, change.rank, 1024);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* at = y + r * stride + column + v * kLanes;
        const int left = width - column - v * kLanes;
        store_some(at, load_some(at, left) + sums[r][v], left);
      }
    }
  }
}

void adapt_rows(const Adapt& op, size_t row, int rows, int piece) {
  const int module = op.first_module + piece, width = op.edges[piece + 1] - op.edges[piece];
  float* y = op.y + row * op.stride + op.edges[piece];
  Change changes[kTerms];
  bool vectors = false;
  for (int term = 0; term < kTerms; ++term) {
    changes[term] = change_of(op, op.slots[row], term, module);
    vectors |= changes[term].gain || changes[term].shift;
  }
  for (int i = 0; vectors && i < width; i += kLanes) {
    F gain = splat(1), shift{};
    for (const Change& change : changes) {
      if (change.gain) gain += load(change.gain + i) * change.weight;
      if (change.shift) shift += load(change.shift + i) * change.weight;
    }
    for (int r = 0; r < rows; ++r) {
      float* at = y + size_t(r) * op.stride + i;
      store_some(at, fmadd(load_some(at, width - i), gain, shift), width - i);
    }
  }
  for (const Change& change : changes) {
    if (!change.rank) continue;
    alignas(64) float thin[kFloatRows][kMostRank];
    with_constant<kFloatRows>(rows, [&](auto height) { shrink<height()>(op, change, row, thin); });
    for (int r = 0; change.each && r < rows; ++r) {
      const float* scalings = op.scalings + ((row + r) * op.modules + module) * kMostExperts;
      for (int i = 0; i < std::min(change.rank, change.each * kMostExperts); ++i)
        thin[r][i] *= scalings[i / change.each];
    }
    with_constant<kFloatRows>(
        rows, [&](auto height) { expand<height()>(change, thin, y, op.stride, width); });
  }
}

void adapt(ThreadPool& pool, const Adapt& op, int rows) {
  struct Task {
    int row, rows, piece;
  };
  Task* tasks = static_cast<Task*>(scratch(Scratch::order, rows * op.pieces * sizeof(Task)));
  int count = 0;
  for (int row = 0, end; row < rows; row = end) {
    const int slot = op.slots[row];
    for (end = row + 1; end < rows && end - row < kFloatRows && op.slots[end] == slot;) ++end;
    for (int piece = 0; piece < op.pieces; ++piece)
      for (int term = 0; term < kTerms; ++term)
        if (const Change c = change_of(op, slot, term, op.first_module + piece);
            c.rank || c.shift) {
          tasks[count++] = {row, end - row, piece};
          break;
        }
  }
  if (count)
    pool.run(count, [&](int i) { adapt_rows(op, tasks[i].row, tasks[i].rows, tasks[i].piece); });
}

}  // namespace
}  // namespace shardline
