"""Finds the tokens that pass top-k, top-p, min-p and typical-p, without sorting.

A token's *weight* is its probability relative to the likeliest token's. Together, the filters keep
an interval of weights. Its lower end, the *cutoff*, is found in three stages:

1. Each round of `_narrow_cutoff` cuts a *bracket* around the cutoff into WAYS parts, and tallies
   the tokens above each. The next launch adds up the chunks' tallies, and keeps one part.
2. `_list_candidates` lists each chunk's weights that are in the last bracket, usually a few dozen.
3. `kept_weights` bisects over those lists, in one program.

Brackets are ranges of a weight's bits, which rise with the weight and roughly with its logarithm.
"""

import triton
import triton.language as tl

from shardline_shard.ops.cuda.kernels.sample_tables import (
    BEST,
    CERTAIN,
    DRAWN,
    LISTED,
    MIN_P,
    ROUNDS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    TOTAL,
    TYPICAL_P,
    WORDS,
    WORST,
    float_setting,
    per_chunk,
)

_ABOVE_ONE = tl.constexpr(0x3F800001)  # the bits of the first float that is above every weight
_WIDEST_RADIUS = tl.constexpr(0x43000000)  # the bits of 128.0; no two log weights differ by more


@triton.jit
def weigh(scores: tl.tensor, best: tl.tensor, settings: tl.tensor) -> tl.tensor:
    return tl.exp((scores - best) / float_setting(settings, TEMPERATURE))


@triton.jit
def _bits(weight: tl.tensor) -> tl.tensor:
    return weight.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _has_top_k(settings: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    top_k = tl.load(settings + TOP_K)
    return (top_k > 0) & (top_k < vocab)


@triton.jit
def _round_fields(
    stats: tl.tensor, round: tl.tensor, COLUMNS: tl.constexpr, WAYS: tl.constexpr
) -> tl.tensor:
    """A round's fields are the two ends of its bracket, and then its tallies."""
    return stats + (ROUNDS + round * (2 + WAYS)) * COLUMNS


@triton.jit
def _bracket(
    stats: tl.tensor, settings: tl.tensor, vocab: tl.tensor, best: tl.tensor, round: tl.tensor,
    CHUNKS: tl.constexpr, COLUMNS: tl.constexpr, WAYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Gives low <= cutoff < high for top-k or, if that is off, for top-p."""
    by_count, top_p = _has_top_k(settings, vocab), float_setting(settings, TOP_P)
    if round == 0:
        worst = tl.min(per_chunk(stats, WORST, float("inf"), CHUNKS, COLUMNS))
        # All the tokens that are lighter than this weigh less than what top-p drops.
        negligible = tl.where(by_count, 0.0, 0.5 * (1 - top_p) / vocab)
        lightest = tl.maximum(weigh(worst, best, settings), negligible)
        low = tl.maximum(_bits(lightest) - 8, 1)  # with room for the exponential's rounding
        high = tl.full([], _ABOVE_ONE, tl.int32)
    else:
        fields = _round_fields(stats, round - 1, COLUMNS, WAYS)
        low, high = _bits(tl.load(fields)), _bits(tl.load(fields + COLUMNS))
        ways, chunks = tl.arange(0, WAYS), tl.arange(0, COLUMNS)[None, :]
        tallies = tl.load(fields + (2 + ways[:, None]) * COLUMNS + chunks, chunks < CHUNKS, 0.0)
        reached = tl.sum(tallies, 1)
        top_k = tl.load(settings + TOP_K).to(tl.float32)
        target = tl.where(by_count, top_k, top_p * tl.max(reached))
        step = (high - low + WAYS - 1) // WAYS
        trials = low + ways * step
        low = tl.max(tl.where((reached >= target) & (trials < high), trials, low))
        high = tl.minimum(low + step, high)
    return low, high


@triton.jit(do_not_specialize=["vocab", "round"])
def _narrow_cutoff(
    scores: tl.tensor, stats: tl.tensor, slots: tl.tensor, settings: tl.tensor, vocab: tl.tensor,
    round: tl.tensor, FIELDS: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr, WAYS: tl.constexpr,
) -> None:  # fmt: skip
    chunk, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    stats += row * FIELDS * COLUMNS
    settings += tl.load(slots + row) * WORDS
    if tl.load(stats + DRAWN * COLUMNS) == 0:
        return
    by_count = _has_top_k(settings, vocab)
    if by_count | (float_setting(settings, TOP_P) < 1):
        x = tl.load(scores + (row * CHUNKS + chunk) * CHUNK + tl.arange(0, CHUNK))
        best = tl.max(per_chunk(stats, BEST, float("-inf"), CHUNKS, COLUMNS))
        low, high = _bracket(stats, settings, vocab, best, round, CHUNKS, COLUMNS, WAYS)
        fields = _round_fields(stats, round, COLUMNS, WAYS) + chunk
        tl.store(fields, _float(low))
        tl.store(fields + COLUMNS, _float(high))
        weights, step = weigh(x, best, settings), (high - low + WAYS - 1) // WAYS
        amounts = tl.where(by_count, 1.0, weights)
        for way in range(WAYS):
            # The bracket's low end needs no trial, so the first tally is of all tokens.
            trial = _float(tl.where(way == 0, 0, low + way * step))
            tally = tl.sum((weights >= trial).to(tl.float32) * amounts)
            tl.store(fields + (2 + way) * COLUMNS, tally)


@triton.jit(do_not_specialize=["vocab", "round"])
def _list_candidates(
    scores: tl.tensor, stats: tl.tensor, slots: tl.tensor, settings: tl.tensor, vocab: tl.tensor,
    round: tl.tensor, candidates: tl.tensor, FIELDS: tl.constexpr, CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr, COLUMNS: tl.constexpr, WAYS: tl.constexpr,
) -> None:  # fmt: skip
    chunk, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    stats += row * FIELDS * COLUMNS
    settings += tl.load(slots + row) * WORDS
    if tl.load(stats + DRAWN * COLUMNS) == 0:
        return
    start = (row * CHUNKS + chunk) * CHUNK
    x = tl.load(scores + start + tl.arange(0, CHUNK))
    best = tl.max(per_chunk(stats, BEST, float("-inf"), CHUNKS, COLUMNS))
    by_count = _has_top_k(settings, vocab)
    low, high = tl.full([], 1, tl.int32), tl.full([], 1, tl.int32)
    if by_count | (float_setting(settings, TOP_P) < 1):
        low, high = _bracket(stats, settings, vocab, best, round, CHUNKS, COLUMNS, WAYS)
    # After top-k, top-p needs the weight of all k tokens, even of those that min-p drops.
    low = tl.where(by_count, low, tl.maximum(low, tl.load(settings + MIN_P)))
    high = tl.maximum(high, low)
    fields = _round_fields(stats, round, COLUMNS, WAYS) + chunk
    tl.store(fields, _float(low))
    tl.store(fields + COLUMNS, _float(high))

    # The tokens above the bracket are listed too if a later filter may drop them.
    lists_all = by_count | (float_setting(settings, TYPICAL_P) < 1)
    limit, weights = _float(tl.where(lists_all, _ABOVE_ONE, high)), weigh(x, best, settings)
    listed = (weights >= _float(low)) & (weights < limit)
    count = tl.sum(listed.to(tl.int32))
    tl.store(stats + TOTAL * COLUMNS + chunk, tl.sum(weights))
    tl.store(stats + CERTAIN * COLUMNS + chunk, tl.sum(tl.where(weights >= limit, weights, 0.0)))
    tl.store(stats + LISTED * COLUMNS + chunk, count.to(tl.float32))
    if count > 0:
        tl.store(candidates + start + (tl.cumsum(listed.to(tl.int32), 0) - 1), weights, listed)


@triton.jit
def _sum_between(
    lists: tl.tensor, lengths: tl.tensor, longest: tl.tensor, floor: tl.tensor, ceiling: tl.tensor,
    OF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sums over the candidates with floor <= weight <= ceiling.

    `lists` points to the first few candidates of each chunk, and the result has its shape.
    """
    sums = tl.zeros(lists.shape, tl.float32)
    for base in range(0, longest, lists.shape[1]):
        places = base + tl.arange(0, lists.shape[1])
        weights = tl.load(lists + base, places[None, :] < lengths[:, None], 0.0)
        if OF == "count":
            amounts = tl.full(lists.shape, 1, tl.float32)
        elif OF == "weight":
            amounts = weights
        else:
            amounts = weights * tl.log(tl.maximum(weights, 1e-37))
        sums += tl.where((weights >= floor) & (weights <= ceiling), amounts, 0.0)
    return sums


@triton.jit
def _cutoff(
    lists: tl.tensor, lengths: tl.tensor, longest: tl.tensor, low: tl.tensor, high: tl.tensor,
    target: tl.tensor, OF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives the highest cutoff in [low, high) at which the candidates reach `target`, or `low`."""
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.sum(_sum_between(lists, lengths, longest, _float(middle), 1.0, OF)) >= target
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def _typical_interval(
    lists: tl.tensor, lengths: tl.tensor, longest: tl.tensor, cutoff: tl.tensor,
    typical_p: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Bisects for the least radius around the mean log weight that holds `typical_p`."""
    floor, ceiling = cutoff, tl.full([], 1, tl.float32)
    total = tl.sum(_sum_between(lists, lengths, longest, floor, ceiling, "weight"))
    mean = tl.sum(_sum_between(lists, lengths, longest, floor, ceiling, "weighted log")) / total
    low, high = tl.full([], -1, tl.int32), tl.full([], _WIDEST_RADIUS, tl.int32)
    while high - low > 1:
        middle = low + (high - low) // 2
        lightest = tl.maximum(tl.exp(mean - _float(middle)), cutoff)
        heaviest = tl.exp(mean + _float(middle))
        held = tl.sum(_sum_between(lists, lengths, longest, lightest, heaviest, "weight"))
        reached = (held >= typical_p * total) & (held > 0)
        low, high = tl.where(reached, low, middle), tl.where(reached, middle, high)
        floor, ceiling = tl.where(reached, lightest, floor), tl.where(reached, heaviest, ceiling)
    return floor, ceiling


@triton.jit
def kept_weights(
    candidates: tl.tensor, stats: tl.tensor, settings: tl.tensor, vocab: tl.tensor,
    rounds: tl.tensor, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, COLUMNS: tl.constexpr,
    WAYS: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Gives the lightest and the heaviest weight to keep, and each chunk's sum of kept weights.

    Sums across chunks are float64, as one token may hold only a millionth of the weight.
    """
    lists = candidates + tl.arange(0, COLUMNS)[:, None] * CHUNK + tl.arange(0, TILE)[None, :]
    lengths = per_chunk(stats, LISTED, 0.0, CHUNKS, COLUMNS).to(tl.int32)
    certain = per_chunk(stats, CERTAIN, 0.0, CHUNKS, COLUMNS).to(tl.float64)
    total = tl.sum(per_chunk(stats, TOTAL, 0.0, CHUNKS, COLUMNS).to(tl.float64))
    fields = _round_fields(stats, rounds, COLUMNS, WAYS)
    low, high = _bits(tl.load(fields)), _bits(tl.load(fields + COLUMNS))
    longest, ceiling = tl.max(lengths), tl.full([], 1, tl.float32)

    if _has_top_k(settings, vocab):
        top_k = tl.load(settings + TOP_K).to(tl.float32)
        low = _cutoff(lists, lengths, longest, low, high, top_k, "count")
        high = tl.full([], _ABOVE_ONE, tl.int32)
        kept = _sum_between(lists, lengths, longest, _float(low), ceiling, "weight")
        total = tl.sum(kept).to(tl.float64)
    top_p = float_setting(settings, TOP_P)
    if top_p < 1:
        missing = (top_p.to(tl.float64) * total - tl.sum(certain)).to(tl.float32)
        low = _cutoff(lists, lengths, longest, low, high, missing, "weight")
    floor = _float(tl.maximum(low, tl.load(settings + MIN_P)))
    typical_p = float_setting(settings, TYPICAL_P)
    if typical_p < 1:
        floor, ceiling = _typical_interval(lists, lengths, longest, floor, typical_p)
    listed = tl.sum(_sum_between(lists, lengths, longest, floor, ceiling, "weight"), 1)
    return floor, ceiling, certain + listed.to(tl.float64)
