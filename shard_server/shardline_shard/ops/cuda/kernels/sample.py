"""Sampling on the device, one program per row, by the rules of ops/reference/sample.py.

There is no sort: each filter finds its threshold four bits at a time, in passes over the row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.cuda.sampler_state import FIELDS, SamplerState

_BLOCK = 4096
# Where each setting is in a slot's row of 32-bit words.
_SEED, _TEMPERATURE, _TOP_P, _MIN_P, _TYPICAL_P, _REPETITION, _PRESENCE, _FREQUENCY = (
    tl.constexpr(FIELDS[name])
    for name in (
        "seed", "temperature", "top_p", "min_p", "typical_p",
        "repetition_penalty", "presence_penalty", "frequency_penalty",
    )
)  # fmt: skip
_TOP_K, _TOP_LOGPROBS, _PROMPT_LENGTH, _RELATIVE, _PROCESSED, _BIASED, _BANNED_UNTIL = (
    tl.constexpr(FIELDS[name])
    for name in (
        "top_k", "top_logprobs", "prompt_length", "relative_frequency", "processed_logprobs",
        "biased", "banned_until",
    )
)  # fmt: skip
_WORDS = tl.constexpr(len(FIELDS) + 1)


def sample(
    logits: Tensor, table: SamplerState, slots: Tensor, positions: Tensor, out: Tensor
) -> None:
    """Row i follows positions[i]. Its `out` is pairs of id and logprob: chosen, then likeliest."""
    scratch, width = logits.new_empty(logits.shape, dtype=torch.float32), logits.shape[1]
    launch(
        _sample, (len(logits),), logits, scratch, slots, positions, table.settings, table.tokens,
        table.bias, table.banned, table.counts, table.forbidden, out, table.tokens.stride(0),
        out.stride(0), table.vocab,
        WIDTH=width, BLOCK=min(_BLOCK, triton.next_power_of_2(width)), num_warps=16,
    )  # fmt: skip


def commit(out: Tensor, table: SamplerState, slots: Tensor, positions: Tensor) -> None:
    """Appends the sampled tokens to their slots, where the next step finds them."""
    launch(
        _commit, (len(slots),), out, slots, positions, table.settings, table.tokens, table.counts,
        table.tokens.stride(0), out.stride(0), WIDTH=table.counts.shape[1], num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["history_stride", "out_stride"])
def _commit(
    out: tl.tensor, slots: tl.tensor, positions: tl.tensor, settings: tl.tensor, history: tl.tensor,
    counts: tl.tensor, history_stride: tl.tensor, out_stride: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    if position >= tl.load(settings + slot * _WORDS + _PROMPT_LENGTH):
        token = tl.maximum(tl.load(out + row * out_stride), 0)
        tl.store(history + slot * history_stride + position, token)
        tl.atomic_add(counts + slot * WIDTH + token, 2)


@triton.jit
def _setting(settings: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(settings + FIELD).to(tl.float32, bitcast=True)


@triton.jit
def _mix(z: tl.tensor) -> tl.tensor:
    z = (z ^ z >> 30) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ z >> 27) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return z ^ z >> 31


@triton.jit
def _uniform(settings: tl.tensor, position: tl.tensor) -> tl.tensor:
    low = tl.load(settings + _SEED).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(settings + _SEED + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    step = tl.full([], 0x9E3779B97F4A7C15, tl.uint64) * (position + 1).to(tl.uint64)
    return (_mix(_mix(low | high << 32) + step) >> 40).to(tl.float32) / 16777216


@triton.jit
def _best_after(
    x: tl.tensor, count: tl.tensor, last: tl.tensor, last_id: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next in order of falling value, then rising id."""
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    ids = tl.zeros([BLOCK], tl.int32)
    for base in range(0, count, BLOCK):
        id = base + tl.arange(0, BLOCK)
        value = tl.load(x + id, id < count, float("-inf")).to(tl.float32)
        better = (value > best) & ((value < last) | ((value == last) & (id > last_id)))
        best, ids = tl.where(better, value, best), tl.where(better, id, ids)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, ids, count))


@triton.jit
def _key(weight: tl.tensor, mean: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    """Higher is kept first. It is never negative, so its bits are in the same order."""
    if BY == "typical":
        weight = tl.where(
            weight > 0, 1 / (1e-3 + tl.abs(tl.log(tl.maximum(weight, 1e-37)) - mean)), 0.0
        )
    return weight.to(tl.int32, bitcast=True)


@triton.jit
def _keep(
    weights: tl.tensor, count: tl.tensor, target: tl.tensor, mean: tl.tensor,
    BY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Zeroes all but the highest keys that reach `target`, by "count" or else by weight."""
    SPAN: tl.constexpr = BLOCK if BLOCK < 1024 else 1024
    digits = tl.arange(0, 16).to(tl.int64)
    floor = tl.zeros([], tl.int64)
    for place in range(8):
        trials = floor + (digits << (28 - 4 * place))
        bounds = tl.minimum(trials, 0x7FFFFFFF).to(tl.int32)[:, None]
        reached = tl.zeros([16, SPAN], tl.float32)
        for base in range(0, count, SPAN):
            id = base + tl.arange(0, SPAN)
            weight = tl.load(weights + id, id < count, 0.0)
            amount = (weight > 0).to(tl.float32) if BY == "count" else weight
            reached += tl.where(_key(weight, mean, BY)[None, :] >= bounds, amount[None, :], 0.0)
        floor = tl.max(tl.where(tl.sum(reached, 1) >= target, trials, floor))
    return _cut(weights, count, floor.to(tl.int32), mean, BY, BLOCK)


@triton.jit
def _cut(
    weights: tl.tensor, count: tl.tensor, floor: tl.tensor, mean: tl.tensor,
    BY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Zeroes the weights whose key is under `floor`, and gives the sum of the rest."""
    tl.debug_barrier()
    mass = tl.zeros([BLOCK], tl.float32)
    for base in range(0, count, BLOCK):
        id = base + tl.arange(0, BLOCK)
        weight = tl.load(weights + id, id < count, 0.0)
        weight = tl.where(_key(weight, mean, BY) >= floor, weight, 0.0)
        tl.store(weights + id, weight, id < count)
        mass += weight
    tl.debug_barrier()
    return tl.sum(mass)


@triton.jit
def _draw(
    x: tl.tensor, vocab: tl.tensor, peak: tl.tensor, settings: tl.tensor, position: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    lanes, temperature = tl.arange(0, BLOCK), _setting(settings, _TEMPERATURE)
    masses = tl.zeros([BLOCK], tl.float32)
    for base in range(0, vocab, BLOCK):
        inside = base + lanes < vocab
        weight = tl.exp((tl.load(x + base + lanes, inside, float("-inf")) - peak) / temperature)
        tl.debug_barrier()  # several warps may hold one element; all read before any writes
        tl.store(x + base + lanes, weight, inside)
        masses += weight
    tl.debug_barrier()
    mass, unused = tl.sum(masses), tl.zeros([], tl.float32)

    top_k, top_p = tl.load(settings + _TOP_K), _setting(settings, _TOP_P)
    if (top_k > 0) & (top_k < vocab):
        mass = _keep(x, vocab, top_k.to(tl.float32), unused, "count", BLOCK)
    if top_p < 1:
        mass = _keep(x, vocab, top_p * mass, unused, "weight", BLOCK)
    if _setting(settings, _MIN_P) > 0:
        mass = _cut(x, vocab, tl.load(settings + _MIN_P), unused, "weight", BLOCK)
    if _setting(settings, _TYPICAL_P) < 1:
        logs = tl.zeros([BLOCK], tl.float32)
        for base in range(0, vocab, BLOCK):
            weight = tl.load(x + base + lanes, base + lanes < vocab, 0.0)
            logs += weight * tl.log(tl.maximum(weight, 1e-37))
        mass = _keep(
            x, vocab, _setting(settings, _TYPICAL_P) * mass, tl.sum(logs) / mass, "typical", BLOCK
        )

    # The last survivor whose predecessors weigh no more than the point.
    point, before = _uniform(settings, position) * mass, tl.zeros([], tl.float32)
    chosen = tl.zeros([BLOCK], tl.int32)
    for base in range(0, vocab, BLOCK):
        weight = tl.load(x + base + lanes, base + lanes < vocab, 0.0)
        reached = (weight > 0) & (before + (tl.cumsum(weight, 0) - weight) <= point)
        chosen = tl.where(reached, base + lanes, chosen)
        before += tl.sum(weight)
    return tl.max(chosen)


@triton.jit
def _finalize(
    x: tl.tensor, vocab: tl.tensor, token: tl.tensor, drawn: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Turns the weights that a draw leaves into logits again, and gives their normalizer."""
    peak = tl.where(drawn, 0.0, tl.load(x + token))
    masses = tl.zeros([BLOCK], tl.float32)
    for base in range(0, vocab, BLOCK):
        id = base + tl.arange(0, BLOCK)
        value = tl.load(x + id, id < vocab, float("-inf"))
        logs = tl.where(value > 0, tl.log(tl.maximum(value, 1e-37)), float("-inf"))
        value = tl.where(drawn, logs, value)
        tl.debug_barrier()
        tl.store(x + id, value, id < vocab)
        masses += tl.exp(value - peak)
    tl.debug_barrier()
    return peak + tl.log(tl.sum(masses))


@triton.jit
def _report(
    x: tl.tensor, vocab: tl.tensor, normalizer: tl.tensor, token: tl.tensor, settings: tl.tensor,
    out: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    logprob = tl.load(x + tl.maximum(token, 0)).to(tl.float32) - normalizer
    tl.store(out, token)
    tl.store(out + 1, logprob.to(tl.int32, bitcast=True))
    value, last = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
    for rank in range(tl.load(settings + _TOP_LOGPROBS)):
        value, last = _best_after(x, vocab, value, last, BLOCK)
        tl.store(out + 2 + 2 * rank, last)
        tl.store(out + 3 + 2 * rank, (value - normalizer).to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["history_stride", "out_stride", "vocab"])
def _sample(
    logits: tl.tensor, scratch: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    settings: tl.tensor, history: tl.tensor, bias: tl.tensor, banned: tl.tensor, counts: tl.tensor,
    forbidden: tl.tensor, out: tl.tensor, history_stride: tl.tensor, out_stride: tl.tensor,
    vocab: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    logits += row * WIDTH
    scratch += row * WIDTH
    settings += slot * _WORDS
    forbidden += slot * ((vocab + 31) // 32)
    out += row * out_stride

    # One pass: the raw logits' normalizer, and the logits with bias and penalties.
    repetition = _setting(settings, _REPETITION)
    presence, frequency = _setting(settings, _PRESENCE), _setting(settings, _FREQUENCY)
    frequency /= tl.where(tl.load(settings + _RELATIVE) != 0, position, 1).to(tl.float32)
    # How much of each of the slot's tables to read: all, or nothing.
    penalized = tl.where((repetition != 1) | (presence != 0) | (frequency != 0), WIDTH, 0)
    biased = tl.where(tl.load(settings + _BIASED) != 0, WIDTH, 0)
    early = tl.where(position < tl.load(settings + _BANNED_UNTIL), WIDTH, 0)
    peaks, masses = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    for base in range(0, WIDTH, BLOCK):
        id = base + tl.arange(0, BLOCK)
        inside, own = id < WIDTH, slot * WIDTH + id
        x = tl.load(logits + id, inside, float("-inf")).to(tl.float32)
        higher = tl.maximum(peaks, x)
        masses = masses * tl.exp(peaks - higher) + tl.exp(x - higher)
        peaks = higher
        x += tl.load(bias + own, id < biased, 0.0)
        x = tl.where(tl.load(banned + own, id < early, 0) != 0, float("-inf"), x)
        count = tl.load(counts + own, id < penalized, 0)
        x = tl.where(count > 0, tl.where(x < 0, x * repetition, x / repetition), x)
        x -= tl.where(count > 1, presence + frequency * (count >> 1).to(tl.float32), 0.0)
        word = tl.load(forbidden + id // 32, id < vocab, 0)
        tl.store(scratch + id, tl.where((word >> (id % 32)) & 1 != 0, float("-inf"), x), inside)
    tl.debug_barrier()
    peak = tl.max(peaks)
    normalizer = peak + tl.log(tl.sum(masses * tl.exp(peaks - peak)))

    highest, nobody = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
    token = nobody
    if tl.abs(normalizer) < highest:
        if position < tl.load(settings + _PROMPT_LENGTH):
            token = tl.load(history + slot * history_stride + position)
        else:
            best, likeliest = _best_after(scratch, vocab, highest, nobody, BLOCK)
            if tl.abs(best) < highest:
                token = likeliest
                if _setting(settings, _TEMPERATURE) > 0:
                    token = _draw(scratch, vocab, best, settings, position, BLOCK)
    generated = (token >= 0) & (position >= tl.load(settings + _PROMPT_LENGTH))
    if generated & (tl.load(settings + _PROCESSED) != 0):
        final = _finalize(scratch, vocab, token, _setting(settings, _TEMPERATURE) > 0, BLOCK)
        _report(scratch, vocab, final, token, settings, out, BLOCK)
    else:
        _report(logits, vocab, normalizer, token, settings, out, BLOCK)
