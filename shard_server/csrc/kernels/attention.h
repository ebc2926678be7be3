// Paged attention for any mix of prefill and decode. This file divides the work into tasks. A task
// takes one KV head with all its query heads, for a few consecutive tokens.
//
// Keys are always read from the cache, even those of the current chunk, in spans and partitions
// that are fixed by absolute position. So neither the chunking of a prompt nor the division among
// threads can change a result.
#pragma once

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
};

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
  pool.run(op.kv_heads * partitions, [&](int task) {
    const int kv_head = task / partitions;
    const QueryRun* run = std::ranges::upper_bound(runs, runs + num_runs, task % partitions, {},
                                                   &QueryRun::partitions_before) -
                          1;
    const int index = task % partitions - run->partitions_before;
    Queries<T> queries(op, run->row, run->tokens, kv_head);
    queries.attend(run->first_partition + index, 0, run->tokens, partials + task * bytes);
    if (__atomic_add_fetch(finished + kv_head * num_runs + (run - runs), 1, __ATOMIC_ACQ_REL) <
        run->partitions)
      return;
    for (int partition = 0; partition < run->partitions; ++partition)
      queries.merge(0, run->tokens, partials + (task - index + partition) * bytes);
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
  pool.run(num_groups * op.kv_heads, [&](int task) {
    const auto [begin, end, tokens, shared] = groups[task % num_groups];
    Queries<T> queries(op, begin->row, tokens, task / num_groups);
    for (int partition = 0; partition < shared; ++partition)
      queries.attend_and_merge(begin->first_partition + partition, 0, tokens);
    // Only a group of several runs has partitions left. Those have no window, so they start at 0.
    for (const QueryRun* run = begin; run < end; ++run)
      for (int partition = shared, from = run->row - begin->row; partition < run->partitions;
           ++partition)
        queries.attend_and_merge(partition, from, from + run->tokens);
    queries.finish();
  });
}

template <class T>
void paged_attention(ThreadPool& pool, const Attention& op, int rows) {
  // Store all keys before any is read: a sequence may read a shared block that another one fills in
  // this same step.
  store_all_kv<T>(pool, op, rows);

  QueryRun* runs = static_cast<QueryRun*>(scratch(Scratch::lists, rows * sizeof(QueryRun)));
  const int max_tokens = std::max(1, kMaxTaskQueries / op.queries_per_kv);
  int num_runs = 0, partitions = 0;
  for (int row = 0; row < rows; ++num_runs) {
    int end = row + 1;
    while (end < std::min(rows, row + max_tokens) && op.slots[end] == op.slots[row]) ++end;
    const int first = window_start(op, row) / kPartitionSize;
    runs[num_runs] = {row, end - row, first, op.positions[end - 1] / kPartitionSize + 1 - first,
                      partitions};
    partitions += runs[num_runs].partitions, row = end;
  }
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
  switch (op.storage) {
    case Storage::f32:
      return paged_attention<float>(pool, op, rows);
    case Storage::e4m3:
      return paged_attention<E4m3>(pool, op, rows);
    case Storage::e5m2:
      return paged_attention<E5m2>(pool, op, rows);
    case Storage::u8:
      return paged_attention<Byte>(pool, op, rows);
    case Storage::u4:
      return paged_attention<LowNibble>(pool, op, rows);
    default:
      return paged_attention<Half>(pool, op, rows);
  }
}

}  // namespace
}  // namespace shardline
