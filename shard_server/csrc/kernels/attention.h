// Paged attention for any mix of prefill and decode. This file divides the work into tasks. A task
// takes one KV head with all its query heads, for a few consecutive tokens.
//
// Keys are always read from the cache, even those of the current chunk, in spans and partitions
// that are fixed by absolute position. So neither the chunking of a prompt nor the division among
// threads can change a result.
#pragma once

#include <cstdlib>
#include <span>
#include <tuple>

#include "attention_queries.h"

namespace shardline {
namespace {

constexpr int kMaxTaskQueries = 48;
// Split-KV is used only up to this many rows, because it stores every partition's result.
constexpr int kMaxSplitKvRows = 32;

// Consecutive rows of one sequence, few enough for one task, and the partitions that they read.
struct QueryRun {
  int row, tokens, first_partition, partitions;
  int partitions_before;  // the sum of `partitions` over the earlier runs
  bool stores_late;       // its own tasks store its keys and values; see store_early

  // The keys of its partition number `index`.
  KvRange keys(const Attention& op, int kv_head, int index) const {
    return partition_keys(op, row, tokens, kv_head, first_partition + index);
  }
};

// Stores the keys and values that another run may read: those of a chunk with several runs, and
// those that fill a block, which a sequence in this same step may have as a prefix hit. A decode
// step has few of either, so it needs no job for this.
template <class T>
void store_early(ThreadPool& pool, const Attention& op, std::span<QueryRun> runs, int rows) {
  const auto continues = [&](int row) {
    return row > 0 && row < rows && op.slots[row] == op.slots[row - 1];
  };
  struct BlockRows {
    int first, count;
  };
  BlockRows* blocks = static_cast<BlockRows*>(scratch(Scratch::shared, rows * sizeof(BlockRows)));
  int num_blocks = 0, num_rows = 0;
  for (QueryRun& run : runs) {
    run.stores_late = !continues(run.row) && !continues(run.row + run.tokens) &&
                      op.positions[run.row] % kKvBlockSize + run.tokens < kKvBlockSize;
    if (run.stores_late) continue;
    for (int row = run.row; row < run.row + run.tokens; ++row, ++num_rows) {
      if (!continues(row) || op.positions[row] % kKvBlockSize == 0) blocks[num_blocks++] = {row, 0};
      ++blocks[num_blocks - 1].count;
    }
  }
  if (!num_blocks) return;
  for_rows(pool, num_blocks * op.kv_heads, 4 * op.head_size * (num_rows / num_blocks), [&](int i) {
    store_kv<T>(op, blocks[i / op.kv_heads].first, blocks[i / op.kv_heads].count, i % op.kv_heads);
  });
}

// Split-KV, as in flash decoding: each partition of each run and KV head is a task. The thread that
// finishes the last of a run's partitions merges them all, so no second barrier is needed.
template <class T>
void attend_split_kv(ThreadPool& pool, const Attention& op, const QueryRun* runs, int num_runs) {
  const int partitions = runs[num_runs - 1].partitions_before + runs[num_runs - 1].partitions;
  const int tokens = std::ranges::max_element(runs, runs + num_runs, {}, &QueryRun::tokens)->tokens;
  const size_t bytes =
      PartialAttention::bytes(tokens * op.queries_per_kv, round_up(op.head_size, 16));
  char* partials = static_cast<char*>(
      scratch(Scratch::shared, op.kv_heads * (partitions * bytes + num_runs * sizeof(int))));
  int* finished = reinterpret_cast<int*>(partials + op.kv_heads * partitions * bytes);
  std::fill_n(finished, op.kv_heads * num_runs, 0);
  const int tasks = op.kv_heads * partitions;
  // The heads of a partition are adjacent tasks, as their bytes are adjacent in each block.
  const auto locate = [&](int task) {
    const int partition = task / op.kv_heads;
    const QueryRun* run = std::ranges::upper_bound(runs, runs + num_runs, partition, {},
                                                   &QueryRun::partitions_before) -
                          1;
    return std::tuple(run, task % op.kv_heads, partition - run->partitions_before);
  };
  pool.run(tasks, [&](int task) {
    const auto [run, kv_head, index] = locate(task);
    const auto [next_run, next_head, next_index] = locate(std::min(task + 1, tasks - 1));
    if (run->stores_late && index == run->partitions - 1)
      store_kv<T>(op, run->row, run->tokens, kv_head);
    char* results = partials + (kv_head * partitions + run->partitions_before) * bytes;
    Queries<T> queries(op, run->row, run->tokens, kv_head);
    queries.attend(run->first_partition + index, 0, run->tokens,
                   next_run->keys(op, next_head, next_index), results + index * bytes);
    if (__atomic_add_fetch(finished + kv_head * num_runs + (run - runs), 1, __ATOMIC_ACQ_REL) <
        run->partitions)
      return;
    for (int partition = 0; partition < run->partitions; ++partition)
      queries.merge(0, run->tokens, results + partition * bytes);
    queries.finish();
  });
}

// Counts the whole partitions at the start of two runs' contexts that are in the same KV blocks.
int shared_partitions(const Attention& op, const QueryRun& a, const QueryRun& b) {
  if (op.window) return 0;
  const int32_t* first = op.block_tables + size_t(op.slots[a.row]) * op.table_stride;
  const int32_t* second = op.block_tables + size_t(op.slots[b.row]) * op.table_stride;
  const int blocks = std::min(op.positions[a.row], op.positions[b.row]) / kKvBlockSize;
  return (std::mismatch(first, first + blocks, second).first - first) /
         (kPartitionSize / kKvBlockSize);
}

// A task takes a group of runs through their whole contexts. Adjacent runs with a shared prefix
// form a group of up to `max_tokens` tokens, and read that prefix once, as in cascade attention.
template <class T>
void attend_shared_prefix(ThreadPool& pool, const Attention& op, const QueryRun* runs, int num_runs,
                          int max_tokens) {
  struct PrefixGroup {
    const QueryRun *begin, *end;
    int tokens;
    int shared;  // the partitions that all its runs have in common
  };
  PrefixGroup* groups =
      static_cast<PrefixGroup*>(scratch(Scratch::shared, num_runs * sizeof(PrefixGroup)));
  int num_groups = 0;
  for (const QueryRun* run = runs; run < runs + num_runs; run = groups[num_groups++].end) {
    PrefixGroup& group = groups[num_groups] = {run, run + 1, run->tokens, run->partitions};
    for (; group.end < runs + num_runs && group.tokens + group.end->tokens <= max_tokens;
         ++group.end) {
      const int shared = std::min(group.shared, shared_partitions(op, *run, *group.end));
      // A run joins only if the shared prefix is at least half of its context, and at least half of
      // what the group shared before.
      if (2 * shared < std::max(group.shared, group.end->partitions)) break;
      group.tokens += group.end->tokens, group.shared = shared;
    }
  }
  // Adjacent tasks have the same KV head, so any other blocks that they share are likely still in
  // the processor's cache.
  const int tasks = num_groups * op.kv_heads;
  pool.run(tasks, [&](int task) {
    const PrefixGroup& group = groups[task % num_groups];
    const QueryRun *begin = group.begin, *end = group.end;
    const int tokens = group.tokens, shared = group.shared;
    const int kv_head = task / num_groups, next_task = std::min(task + 1, tasks - 1);
    // What the thread reads once `run` has done `done` partitions.
    const auto after = [&](const QueryRun* run, int done) {
      for (; run < end; ++run, done = shared)
        if (done < run->partitions) return run->keys(op, kv_head, done);
      return groups[next_task % num_groups].begin->keys(op, next_task / num_groups, 0);
    };
    for (const QueryRun* run = begin; run < end; ++run)
      if (run->stores_late) store_kv<T>(op, run->row, run->tokens, kv_head);
    Queries<T> queries(op, begin->row, tokens, kv_head);
    for (int index = 0; index < shared; ++index)
      queries.attend_and_merge(begin->first_partition + index, 0, tokens, after(begin, index + 1));
    // Only a group of several runs has partitions left. Those have no window, so they start at 0.
    for (const QueryRun* run = begin; run < end; ++run)
      for (int partition = shared, from = run->row - begin->row; partition < run->partitions;
           ++partition)
        queries.attend_and_merge(partition, from, from + run->tokens, after(run, partition + 1));
    queries.finish();
  });
}

template <class T>
void paged_attention(ThreadPool& pool, const Attention& op, int rows) {
  QueryRun* runs = static_cast<QueryRun*>(scratch(Scratch::lists, rows * sizeof(QueryRun)));
  const int max_tokens = std::max(1, kMaxTaskQueries / op.queries_per_kv);
  int num_runs = 0, partitions = 0;
  for (int row = 0; row < rows; ++num_runs) {
    int end = row + 1;
    while (end < std::min(rows, row + max_tokens) && op.slots[end] == op.slots[row]) ++end;
    const int first = window_start(op, row) / kPartitionSize;
    runs[num_runs] = {row, end - row, first, op.last_keys[end - 1] / kPartitionSize + 1 - first,
                      partitions};
    partitions += runs[num_runs].partitions, row = end;
  }
  if (op.stores) store_early<T>(pool, op, {runs, runs + num_runs}, rows);
  if (rows <= kMaxSplitKvRows && partitions > num_runs) {
    // Without split-KV, threads would idle if there are few tasks, or one context is much longer
    // than the rest.
    const int longest =
        std::ranges::max_element(runs, runs + num_runs, {}, &QueryRun::partitions)->partitions;
    if (pool.size() > 1 && 8 * longest * pool.size() > partitions * op.kv_heads)
      return attend_split_kv<T>(pool, op, runs, num_runs);
  }

  attend_shared_prefix<T>(pool, op, runs, num_runs,
                          std::min(max_tokens, ceil_div(rows * op.kv_heads, 4 * pool.size())));
}

void attention(ThreadPool& pool, const Attention& op, int rows) {
  switch (op.kv_type) {
    case KvType::float32:
      return paged_attention<float>(pool, op, rows);
    case KvType::float16:
      return paged_attention<Half>(pool, op, rows);
    case KvType::fp8_e4m3fn:
      return paged_attention<E4m3>(pool, op, rows);
    case KvType::fp8_e5m2:
      return paged_attention<E5m2>(pool, op, rows);
    case KvType::int16:
      if constexpr (kHasInt16Dot) return paged_attention<PairedShort>(pool, op, rows);
      std::abort();
    case KvType::int8:
      return paged_attention<std::conditional_t<kHasInt16Dot, PairedByte, Byte>>(pool, op, rows);
    case KvType::int4:
      return paged_attention<LowNibble>(pool, op, rows);
  }
}

}  // namespace
}  // namespace shardline
