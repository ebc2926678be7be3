// Paged attention for any mix of prefill and decode. A task takes one KV head with all its query
// heads, for a few consecutive tokens. Keys come from the cache even for the current chunk, in
// spans and parts fixed by absolute position, so neither how a prompt was chunked nor which threads
// took its parts can change a result.
#pragma once

#include "attention_queries.h"

namespace shardline {
namespace {

constexpr int kTaskQueries = 48;
constexpr int kMostSplitRows = 32;  // more would need much room for their parts

// Consecutive tokens of one sequence.
struct Run {
  int row, tokens, first_part, parts;
  int before;  // the parts of the runs before it
};

// Each part is a task, and the thread that ends a head's last one adds them all up.
template <class T>
void attend_in_parts(ThreadPool& pool, const Attention& op, const Run* runs, int count) {
  const int parts = runs[count - 1].before + runs[count - 1].parts;
  const int tokens = std::ranges::max_element(runs, runs + count, {}, &Run::tokens)->tokens;
  const size_t bytes = Sums::bytes(tokens * op.group, round_up(op.head_size, 16));
  char* rooms = static_cast<char*>(
      scratch(Scratch::shared, op.kv_heads * (parts * bytes + count * sizeof(int))));
  int* ended = reinterpret_cast<int*>(rooms + op.kv_heads * parts * bytes);
  std::fill_n(ended, op.kv_heads * count, 0);
  pool.run(op.kv_heads * parts, [&](int task) {
    const int kv_head = task / parts;
    const Run* run =
        std::ranges::upper_bound(runs, runs + count, task % parts, {}, &Run::before) - 1;
    const int own = task % parts - run->before;
    Queries<T> queries(op, run->row, run->tokens, kv_head);
    queries.attend(run->first_part + own, 0, run->tokens, rooms + task * bytes);
    if (__atomic_add_fetch(ended + kv_head * count + (run - runs), 1, __ATOMIC_ACQ_REL) <
        run->parts)
      return;
    for (int part = 0; part < run->parts; ++part)
      queries.add(0, run->tokens, rooms + (task - own + part) * bytes);
    queries.finish();
  });
}

// How many whole parts two runs begin with that lie in the same pages.
int common_parts(const Attention& op, const Run& a, const Run& b) {
  if (op.window) return 0;
  const int32_t* first = op.block_tables + size_t(op.slots[a.row]) * op.table_stride;
  const int32_t* second = op.block_tables + size_t(op.slots[b.row]) * op.table_stride;
  const int pages = std::min(op.positions[a.row], op.positions[b.row]) / kPageTokens;
  return (std::mismatch(first, first + pages, second).first - first) / (kPart / kPageTokens);
}

// Neighbouring runs with a common prefix, of `most` tokens together, read that prefix once.
template <class T>
void attend_in_teams(ThreadPool& pool, const Attention& op, const Run* runs, int count, int most) {
  struct Team {
    const Run *begin, *end;
    int tokens, common;
  };
  Team* teams = static_cast<Team*>(scratch(Scratch::shared, count * sizeof(Team)));
  int size = 0;
  for (const Run* run = runs; run < runs + count; run = teams[size++].end) {
    Team& team = teams[size] = {run, run + 1, run->tokens, run->parts};
    for (; team.end < runs + count && team.tokens + team.end->tokens <= most; ++team.end) {
      const int common = std::min(team.common, common_parts(op, *run, *team.end));
      if (2 * common < std::max(team.common, team.end->parts)) break;
      team.tokens += team.end->tokens, team.common = common;
    }
  }
  // Neighbouring tasks share a KV head, so that what else they have in common is in the cache.
  pool.run(size * op.kv_heads, [&](int task) {
    const auto [begin, end, tokens, common] = teams[task % size];
    Queries<T> queries(op, begin->row, tokens, task / size);
    for (int part = 0; part < common; ++part)
      queries.attend_and_add(begin->first_part + part, 0, tokens);
    for (const Run* run = begin; run < end; ++run)
      for (int part = common, from = run->row - begin->row; part < run->parts; ++part)
        queries.attend_and_add(part, from, from + run->tokens);
    queries.finish();
  });
}

template <class T>
void paged_attention(ThreadPool& pool, const Attention& op, int rows) {
  // All keys first: a sequence may read a shared page that another fills in this very step.
  store_pages<T>(pool, op, rows);

  Run* runs = static_cast<Run*>(scratch(Scratch::order, rows * sizeof(Run)));
  const int most = std::max(1, kTaskQueries / op.group);
  int count = 0, parts = 0;
  for (int row = 0; row < rows; ++count) {
    int end = row + 1;
    while (end < std::min(rows, row + most) && op.slots[end] == op.slots[row]) ++end;
    const int first = earliest_key(op, row) / kPart;
    runs[count] = {row, end - row, first, op.positions[end - 1] / kPart + 1 - first, parts};
    parts += runs[count].parts, row = end;
  }
  if (rows <= kMostSplitRows && parts > count) {
    // Whole heads would leave threads idle if they are few, or one is much longer than the rest.
    const int longest = std::ranges::max_element(runs, runs + count, {}, &Run::parts)->parts;
    if (pool.size() > 1 && 8 * longest * pool.size() > parts * op.kv_heads)
      return attend_in_parts<T>(pool, op, runs, count);
  }

  attend_in_teams<T>(pool, op, runs, count,
                     std::min(most, ceil_div(rows * op.kv_heads, 4 * pool.size())));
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
