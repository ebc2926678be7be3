"""Sampling on the device, by the rules of ops/reference/sample.py.

The vocabulary is cut into fixed chunks, so a row's result has the same bits in any batch. First
`_scan_logits` runs one program for each chunk. It turns logits into *scores*, by applying the bias,
the penalties and the grammar's mask. The kernels of sample_filters.py follow, and return at once
for a greedy row. Then `_sample` runs one program for each row, which reads the chunks' statistics
and only the chunks that hold its results. No launch reads an address that it writes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.cuda.kernels.sample_filters import (
    _list_candidates,
    _narrow_cutoff,
    kept_weights,
    weigh,
)
from shardline_shard.ops.cuda.kernels.sample_tables import (
    BANNED_UNTIL,
    BEST,
    BEST_ID,
    BIASED,
    DRAWN,
    EXP_SUM,
    FREQUENCY,
    PRESENCE,
    PROCESSED,
    PROMPT_LENGTH,
    RAW_BEST,
    RAW_BEST_ID,
    RAW_EXP_SUM,
    RAW_MAX,
    RELATIVE,
    REPETITION,
    ROUNDS,
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_LOGPROBS,
    WORDS,
    WORST,
    float_setting,
    per_chunk,
)
from shardline_shard.ops.cuda.sampler_state import SamplerState

_CHUNK, _CHUNK_WARPS = 4096, 4  # the logits of one program, and its warps
_ROUNDS, _WAYS = 2, 16  # each round narrows the cutoff's bracket to one part in _WAYS
_TILE, _ROW_WARPS = 64, 8  # `_sample` reads this many candidates of every chunk at a time
_NO_ID = tl.constexpr(1 << 24)


def sample(
    logits: Tensor, state: SamplerState, slots: Tensor, positions: Tensor, out: Tensor
) -> None:
    """Row i chooses the token after positions[i], or scores it if it is in the prompt.

    A row of `out` gets (id, logprob bits) pairs: the chosen token, then the top logprobs. The id is
    -1 if the logits are not finite.
    """
    rows, width = logits.shape
    chunks = triton.cdiv(width, _CHUNK)
    rounds = _ROUNDS if chunks > 1 else 0  # one program can search a single chunk by itself
    fields, columns = ROUNDS.value + (rounds + 1) * (2 + _WAYS), triton.next_power_of_2(chunks)
    scores = logits.new_empty((rows, chunks, _CHUNK), dtype=torch.float32)
    candidates, stats = torch.empty_like(scores), scores.new_empty((rows, fields, columns))
    shape = {"FIELDS": fields, "CHUNK": _CHUNK, "CHUNKS": chunks, "COLUMNS": columns}
    grid, common = (chunks, rows), (scores, stats, slots, state.settings, state.vocab)
    launch(
        _scan_logits, grid, *common, logits, positions, state.bias, state.banned, state.counts,
        state.forbidden, WIDTH=width, **shape, num_warps=_CHUNK_WARPS,
    )  # fmt: skip
    shape["WAYS"] = _WAYS
    for round in range(rounds):
        launch(_narrow_cutoff, grid, *common, round, **shape, num_warps=_CHUNK_WARPS)
    launch(_list_candidates, grid, *common, rounds, candidates, **shape, num_warps=_CHUNK_WARPS)
    launch(
        _sample, (rows,), *common, rounds, candidates, logits, positions, state.tokens, out,
        state.tokens.stride(0), out.stride(0), WIDTH=width, **shape, TILE=_TILE,
        num_warps=_ROW_WARPS,
    )  # fmt: skip


def commit(out: Tensor, state: SamplerState, slots: Tensor, positions: Tensor) -> None:
    """Appends the sampled tokens to their slots, where the next step finds them."""
    launch(
        _commit, (len(slots),), out, slots, positions, state.settings, state.tokens, state.counts,
        state.tokens.stride(0), out.stride(0), WIDTH=state.counts.shape[1], num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["history_stride", "out_stride"])
def _commit(
    out: tl.tensor, slots: tl.tensor, positions: tl.tensor, settings: tl.tensor, history: tl.tensor,
    counts: tl.tensor, history_stride: tl.tensor, out_stride: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    if position >= tl.load(settings + slot * WORDS + PROMPT_LENGTH):
        # An aborted broadcast may have left anything there.
        token = tl.minimum(tl.maximum(tl.load(out + row * out_stride), 0), WIDTH - 1)
        tl.store(history + slot * history_stride + position, token)
        tl.atomic_add(counts + slot * WIDTH + token, 2)


@triton.jit
def _best(values: tl.tensor, ids: tl.tensor, among: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives the highest value and its lowest id, or (-inf, _NO_ID) if `among` is all false."""
    best = tl.max(tl.where(among, values, float("-inf")))
    return best, tl.min(tl.where(among & (values == best), ids, _NO_ID))


@triton.jit
def _exp_sum(x: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.sum(tl.exp(x - tl.where(highest == float("-inf"), 0.0, highest)))


@triton.jit
def _penalized(
    x: tl.tensor, counts: tl.tensor, inside: tl.tensor, settings: tl.tensor, position: tl.tensor
) -> tl.tensor:
    repetition = float_setting(settings, REPETITION)
    presence, frequency = float_setting(settings, PRESENCE), float_setting(settings, FREQUENCY)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        frequency /= tl.where(tl.load(settings + RELATIVE) != 0, position, 1).to(tl.float32)
        count = tl.load(counts, inside, 0)
        x = tl.where(count > 0, tl.where(x < 0, x * repetition, x / repetition), x)
        x -= tl.where(count > 1, presence + frequency * (count >> 1).to(tl.float32), 0.0)
    return x


@triton.jit(do_not_specialize=["vocab"])
def _scan_logits(
    scores: tl.tensor, stats: tl.tensor, slots: tl.tensor, settings: tl.tensor, vocab: tl.tensor,
    logits: tl.tensor, positions: tl.tensor, bias: tl.tensor, banned: tl.tensor, counts: tl.tensor,
    forbidden: tl.tensor, WIDTH: tl.constexpr, FIELDS: tl.constexpr, CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    chunk, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    # Without the hint, the bytes of `banned` give each thread runs of 16 ids, which are too long
    # for the float32 loads to coalesce.
    ids = tl.max_contiguous(chunk * CHUNK + tl.arange(0, CHUNK), 4)
    inside = ids < WIDTH
    x = tl.load(logits + row * WIDTH + ids, inside, float("-inf")).to(tl.float32)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    settings += slot * WORDS
    stats += row * FIELDS * COLUMNS + chunk
    words, num_words = chunk * (CHUNK // 32) + tl.arange(0, CHUNK // 32), (vocab + 31) // 32
    forbidden += slot * num_words
    mask = tl.load(forbidden + words, words < num_words, 0)
    processed, top_logprobs = tl.load(settings + PROCESSED) != 0, tl.load(settings + TOP_LOGPROBS)
    drawn = (float_setting(settings, TEMPERATURE) > 0) & (tl.load(settings + TOP_K) != 1)
    drawn &= position >= tl.load(settings + PROMPT_LENGTH)

    raw_max = tl.max(x)
    tl.store(stats + RAW_MAX * COLUMNS, raw_max)
    tl.store(stats + RAW_EXP_SUM * COLUMNS, _exp_sum(x, raw_max))
    if top_logprobs > 0:
        raw_best, raw_best_id = _best(x, ids, ids < vocab)
        tl.store(stats + RAW_BEST * COLUMNS, raw_best)
        tl.store(stats + RAW_BEST_ID * COLUMNS, raw_best_id.to(tl.float32))

    # A table that the slot does not use may be stale.
    if tl.load(settings + BIASED) != 0:
        x += tl.load(bias + slot * WIDTH + ids, inside, 0.0)
    if position < tl.load(settings + BANNED_UNTIL):
        x = tl.where(tl.load(banned + slot * WIDTH + ids, inside, 0) != 0, float("-inf"), x)
    x = _penalized(x, counts + slot * WIDTH + ids, inside, settings, position)
    if tl.max((mask != 0).to(tl.int32)) != 0:
        bits = tl.reshape((mask[:, None] >> tl.arange(0, 32)[None, :]) & 1, [CHUNK])
        x = tl.where(bits != 0, float("-inf"), x)
    x = tl.where(ids < vocab, x, float("-inf"))

    best, best_id = _best(x, ids, True)
    tl.store(stats + BEST * COLUMNS, best)
    tl.store(stats + BEST_ID * COLUMNS, best_id.to(tl.float32))
    tl.store(stats + DRAWN * COLUMNS, drawn.to(tl.float32))
    if drawn | processed:
        tl.store(scores + row * CHUNKS * CHUNK + ids, x)
        tl.store(stats + WORST * COLUMNS, tl.min(tl.where(x == float("-inf"), float("inf"), x)))
    if processed:
        tl.store(stats + EXP_SUM * COLUMNS, _exp_sum(x, best))


@triton.jit
def _splitmix(z: tl.tensor) -> tl.tensor:
    z = (z ^ z >> 30) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ z >> 27) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return z ^ z >> 31


@triton.jit
def _uniform(settings: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The number that `uniform` in ops/reference/sample.py gives."""
    low = tl.load(settings + SEED).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(settings + SEED + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    step = tl.full([], 0x9E3779B97F4A7C15, tl.uint64) * (position + 1).to(tl.uint64)
    return (_splitmix(_splitmix(low | high << 32) + step) >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def _draw(
    scores: tl.tensor, settings: tl.tensor, position: tl.tensor, best: tl.tensor, floor: tl.tensor,
    ceiling: tl.tensor, sums: tl.tensor, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Inverts the CDF, first over the chunks' `sums` and then within a chunk.

    Each time it takes the last kept entry whose predecessors sum to at most the draw.
    """
    point, chunks = _uniform(settings, position) * tl.sum(sums), tl.arange(0, sums.shape[0])
    before = tl.sum(tl.where(chunks[None, :] < chunks[:, None], sums[None, :], 0.0), 1)
    chunk = tl.max(tl.where((sums > 0) & (before <= point), chunks, 0))
    rest = tl.maximum((point - tl.sum(tl.where(chunks < chunk, sums, 0.0))).to(tl.float32), 0.0)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    weights = weigh(tl.load(scores + ids), best, settings)
    weights = tl.where((weights >= floor) & (weights <= ceiling), weights, 0.0)
    return tl.max(tl.where((weights > 0) & (tl.cumsum(weights, 0) - weights <= rest), ids, 0))


@triton.jit
def _log_exp_sum(maxima: tl.tensor, exp_sums: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """Joins the chunks' sums into the log of the sum of exp(x - highest)."""
    return tl.log(tl.sum(exp_sums * tl.exp(maxima - highest)))


@triton.jit
def _reported(source: tl.tuple, ids: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The logits that logprobs come from: raw, or `processed` by the temperature and filters."""
    logits, scores, processed, best, temperature, floor, ceiling, token = source
    if processed:
        x = (tl.load(scores + ids) - best) / tl.where(temperature > 0, temperature, 1.0)
        kept = (tl.exp(x) >= floor) & (tl.exp(x) <= ceiling)
        x = tl.where(kept | (ids == token), x, float("-inf"))
    else:
        x = tl.load(logits + ids, ids < WIDTH, float("-inf")).to(tl.float32)
    return x


@triton.jit
def _write_top_logprobs(
    out: tl.tensor, count: tl.tensor, source: tl.tuple, processed: tl.tensor,
    log_sum_exp: tl.tensor, stats: tl.tensor, vocab: tl.tensor, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the chunks. Each has a *head*, its best token that is not yet written."""
    chunks = tl.arange(0, COLUMNS)
    heads = per_chunk(stats, RAW_BEST, float("-inf"), CHUNKS, COLUMNS)
    head_ids = per_chunk(stats, RAW_BEST_ID, _NO_ID, CHUNKS, COLUMNS).to(tl.int32)
    for chunk in range(tl.where(processed, CHUNKS, 0)):
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        head, head_id = _best(_reported(source, ids, WIDTH), ids, ids < vocab)
        heads = tl.where(chunks == chunk, head, heads)
        head_ids = tl.where(chunks == chunk, head_id, head_ids)
    for rank in range(tl.minimum(count, vocab)):
        value, id = _best(heads, head_ids, True)
        tl.store(out + 2 * rank, id)
        tl.store(out + 2 * rank + 1, (value - log_sum_exp).to(tl.int32, bitcast=True))
        ids = id // CHUNK * CHUNK + tl.arange(0, CHUNK)
        x = _reported(source, ids, WIDTH)
        head, head_id = _best(x, ids, (ids < vocab) & ((x < value) | ((x == value) & (ids > id))))
        heads = tl.where(chunks == id // CHUNK, head, heads)
        head_ids = tl.where(chunks == id // CHUNK, head_id, head_ids)


@triton.jit(do_not_specialize=["vocab", "rounds", "history_stride", "out_stride"])
def _sample(
    scores: tl.tensor, stats: tl.tensor, slots: tl.tensor, settings: tl.tensor, vocab: tl.tensor,
    rounds: tl.tensor, candidates: tl.tensor, logits: tl.tensor, positions: tl.tensor,
    history: tl.tensor, out: tl.tensor, history_stride: tl.tensor, out_stride: tl.tensor,
    WIDTH: tl.constexpr, FIELDS: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr, WAYS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    logits += row * WIDTH
    scores += row * CHUNKS * CHUNK
    candidates += row * CHUNKS * CHUNK
    stats += row * FIELDS * COLUMNS
    settings += slot * WORDS
    out += row * out_stride

    raw_maxima = per_chunk(stats, RAW_MAX, float("-inf"), CHUNKS, COLUMNS)
    raw_sums = per_chunk(stats, RAW_EXP_SUM, 0.0, CHUNKS, COLUMNS)
    maxima = per_chunk(stats, BEST, float("-inf"), CHUNKS, COLUMNS)
    best_ids = per_chunk(stats, BEST_ID, _NO_ID, CHUNKS, COLUMNS).to(tl.int32)
    drawn = tl.load(stats + DRAWN * COLUMNS) != 0
    generated = position >= tl.load(settings + PROMPT_LENGTH)
    processed = generated & (tl.load(settings + PROCESSED) != 0)
    temperature, count = float_setting(settings, TEMPERATURE), tl.load(settings + TOP_LOGPROBS)
    raw_max = tl.max(raw_maxima)
    log_sum_exp = raw_max + _log_exp_sum(raw_maxima, raw_sums, raw_max)
    best, token = _best(maxima, best_ids, True)
    finite = (tl.abs(log_sum_exp) < float("inf")) & (~generated | (tl.abs(best) < float("inf")))
    if ~finite:
        tl.store(out, -1)
        return

    floor, ceiling = tl.zeros([], tl.float32), tl.full([], 1, tl.float32)
    if ~generated:
        token = tl.load(history + slot * history_stride + position)
    elif drawn:
        floor, ceiling, sums = kept_weights(
            candidates, stats, settings, vocab, rounds, CHUNK, CHUNKS, COLUMNS, WAYS, TILE
        )
        token = _draw(scores, settings, position, best, floor, ceiling, sums, CHUNK)
        log_sum_exp = tl.where(processed, tl.log(tl.sum(sums).to(tl.float32)), log_sum_exp)
    elif processed:
        # Greedy sampling drops no token, but a top_k of 1 drops all but the chosen one.
        exp_sums = per_chunk(stats, EXP_SUM, 0.0, CHUNKS, COLUMNS)
        log_sum_exp = tl.where(temperature > 0, 0.0, _log_exp_sum(maxima, exp_sums, best))
        floor = tl.where(temperature > 0, float("inf"), floor)

    source = (logits, scores, processed, best, temperature, floor, ceiling, token)
    logprob = _reported(source, token, WIDTH) - log_sum_exp
    tl.store(out, token)
    tl.store(out + 1, logprob.to(tl.int32, bitcast=True))
    if count > 0:
        _write_top_logprobs(
            out + 2, count, source, processed, log_sum_exp, stats, vocab,
            WIDTH, CHUNK, CHUNKS, COLUMNS,
        )  # fmt: skip
