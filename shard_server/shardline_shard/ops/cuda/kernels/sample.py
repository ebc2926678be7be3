"""Sampling on the device, one program per row, by the rules of ops/reference/sample.py.

A token's *weight* is its probability before normalizing. Nothing is sorted: each filter finds its
threshold with a radix search, four bits for each pass over the row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.cuda.sampler_state import WORD_OFFSETS, SamplerState

_BLOCK = 4096
# Where each setting is in a slot's row of 32-bit words.
_SEED, _TEMPERATURE, _TOP_P, _MIN_P, _TYPICAL_P, _REPETITION, _PRESENCE, _FREQUENCY = (
    tl.constexpr(WORD_OFFSETS[name])
    for name in (
        "seed", "temperature", "top_p", "min_p", "typical_p",
        "repetition_penalty", "presence_penalty", "frequency_penalty",
    )
)  # fmt: skip
_TOP_K, _TOP_LOGPROBS, _PROMPT_LENGTH, _RELATIVE, _PROCESSED, _BIASED, _BANNED_UNTIL = (
    tl.constexpr(WORD_OFFSETS[name])
    for name in (
        "top_k", "top_logprobs", "prompt_length", "relative_frequency", "processed_logprobs",
        "biased", "banned_until",
    )
)  # fmt: skip
_WORDS = tl.constexpr(len(WORD_OFFSETS) + 1)  # the seed takes two


def sample(
    logits: Tensor, state: SamplerState, slots: Tensor, positions: Tensor, out: Tensor
) -> None:
    """Row i chooses the token after positions[i], or scores it if it is in the prompt.

    A row of `out` gets (id, logprob bits) pairs: the chosen token, then the top logprobs. The id is
    -1 if the logits are not finite.
    """
    scratch, width = logits.new_empty(logits.shape, dtype=torch.float32), logits.shape[1]
    launch(
        _sample, (len(logits),), logits, scratch, slots, positions, state.settings, state.tokens,
        state.bias, state.banned, state.counts, state.forbidden, out, state.tokens.stride(0),
        out.stride(0), state.vocab,
        WIDTH=width, BLOCK=min(_BLOCK, triton.next_power_of_2(width)), num_warps=16,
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
    if position >= tl.load(settings + slot * _WORDS + _PROMPT_LENGTH):
        token = tl.maximum(tl.load(out + row * out_stride), 0)
        tl.store(history + slot * history_stride + position, token)
        tl.atomic_add(counts + slot * WIDTH + token, 2)


@triton.jit
def _float_setting(settings: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(settings + FIELD).to(tl.float32, bitcast=True)


@triton.jit
def _splitmix(z: tl.tensor) -> tl.tensor:
    z = (z ^ z >> 30) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ z >> 27) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return z ^ z >> 31


@triton.jit
def _uniform(settings: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The top 24 bits of the number that `uniform` in ops/reference/sample.py gives."""
    low = tl.load(settings + _SEED).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(settings + _SEED + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    step = tl.full([], 0x9E3779B97F4A7C15, tl.uint64) * (position + 1).to(tl.uint64)
    return (_splitmix(_splitmix(low | high << 32) + step) >> 40).to(tl.float32) / 16777216


@triton.jit
def _best_after(
    x: tl.tensor, count: tl.tensor, last: tl.tensor, last_id: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives the (value, id) that follows (last, last_id), by falling value and then rising id."""
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    ids = tl.zeros([BLOCK], tl.int32)
    for base in range(0, count, BLOCK):
        id = base + tl.arange(0, BLOCK)
        value = tl.load(x + id, id < count, float("-inf")).to(tl.float32)
        better = (value > best) & ((value < last) | ((value == last) & (id > last_id)))
        best, ids = tl.where(better, value, best), tl.where(better, id, ids)
    best_value = tl.max(best)
    return best_value, tl.min(tl.where(best == best_value, ids, count))


@triton.jit
def _filter_key(weight: tl.tensor, mean: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    """A filter keeps the highest keys. Typical sampling ranks by closeness to the `mean` log
    weight.

    Keys are floats that are never negative, so they compare the same way as integers.
    """
    if BY == "typical":
        weight = tl.where(
            weight > 0, 1 / (1e-3 + tl.abs(tl.log(tl.maximum(weight, 1e-37)) - mean)), 0.0
        )
    return weight.to(tl.int32, bitcast=True)


@triton.jit
def _keep_top(
    weights: tl.tensor, count: tl.tensor, target: tl.tensor, mean: tl.tensor,
    BY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Keeps the highest keys until they reach `target`, and zeroes the other weights.

    `target` is a number of tokens if BY is "count", and otherwise a sum of weights. The result is
    the sum of the weights that are left.
    """
    SPAN: tl.constexpr = BLOCK if BLOCK < 1024 else 1024
    digits = tl.arange(0, 16).to(tl.int64)
    threshold = tl.zeros([], tl.int64)
    for digit in range(8):
        trials = threshold + (digits << (28 - 4 * digit))
        bounds = tl.minimum(trials, 0x7FFFFFFF).to(tl.int32)[:, None]
        reached = tl.zeros([16, SPAN], tl.float32)
        for base in range(0, count, SPAN):
            id = base + tl.arange(0, SPAN)
            weight = tl.load(weights + id, id < count, 0.0)
            amount = (weight > 0).to(tl.float32) if BY == "count" else weight
            reached += tl.where(
                _filter_key(weight, mean, BY)[None, :] >= bounds, amount[None, :], 0.0
            )
        threshold = tl.max(tl.where(tl.sum(reached, 1) >= target, trials, threshold))
    return _drop_below(weights, count, threshold.to(tl.int32), mean, BY, BLOCK)


@triton.jit
def _drop_below(
    weights: tl.tensor, count: tl.tensor, threshold: tl.tensor, mean: tl.tensor,
    BY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Zeroes the weights whose key is below `threshold`, and gives the sum of the rest."""
    tl.debug_barrier()
    exp_sum = tl.zeros([BLOCK], tl.float32)
    for base in range(0, count, BLOCK):
        id = base + tl.arange(0, BLOCK)
        weight = tl.load(weights + id, id < count, 0.0)
        weight = tl.where(_filter_key(weight, mean, BY) >= threshold, weight, 0.0)
        tl.store(weights + id, weight, id < count)
        exp_sum += weight
    tl.debug_barrier()
    return tl.sum(exp_sum)


@triton.jit
def _draw(
    x: tl.tensor, vocab: tl.tensor, max_logit: tl.tensor, settings: tl.tensor, position: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Overwrites the logits `x` with weights, applies the filters, and draws a token."""
    offsets, temperature = tl.arange(0, BLOCK), _float_setting(settings, _TEMPERATURE)
    exp_sums = tl.zeros([BLOCK], tl.float32)
    for base in range(0, vocab, BLOCK):
        inside = base + offsets < vocab
        logit = tl.load(x + base + offsets, inside, float("-inf"))
        weight = tl.exp((logit - max_logit) / temperature)
        tl.debug_barrier()  # warps may share an element, so all read before any writes
        tl.store(x + base + offsets, weight, inside)
        exp_sums += weight
    tl.debug_barrier()
    exp_sum, unused = tl.sum(exp_sums), tl.zeros([], tl.float32)

    top_k, top_p = tl.load(settings + _TOP_K), _float_setting(settings, _TOP_P)
    if (top_k > 0) & (top_k < vocab):
        exp_sum = _keep_top(x, vocab, top_k.to(tl.float32), unused, "count", BLOCK)
    if top_p < 1:
        exp_sum = _keep_top(x, vocab, top_p * exp_sum, unused, "weight", BLOCK)
    if _float_setting(settings, _MIN_P) > 0:
        exp_sum = _drop_below(x, vocab, tl.load(settings + _MIN_P), unused, "weight", BLOCK)
    if _float_setting(settings, _TYPICAL_P) < 1:
        logs = tl.zeros([BLOCK], tl.float32)
        for base in range(0, vocab, BLOCK):
            weight = tl.load(x + base + offsets, base + offsets < vocab, 0.0)
            logs += weight * tl.log(tl.maximum(weight, 1e-37))
        target = _float_setting(settings, _TYPICAL_P) * exp_sum
        exp_sum = _keep_top(x, vocab, target, tl.sum(logs) / exp_sum, "typical", BLOCK)

    # Inverts the CDF: takes the last kept token whose predecessors sum to at most the draw.
    uniform_draw, before = _uniform(settings, position) * exp_sum, tl.zeros([], tl.float32)
    chosen = tl.zeros([BLOCK], tl.int32)
    for base in range(0, vocab, BLOCK):
        weight = tl.load(x + base + offsets, base + offsets < vocab, 0.0)
        reached = (weight > 0) & (before + (tl.cumsum(weight, 0) - weight) <= uniform_draw)
        chosen = tl.where(reached, base + offsets, chosen)
        before += tl.sum(weight)
    return tl.max(chosen)


@triton.jit
def _weights_to_logits(
    x: tl.tensor, vocab: tl.tensor, token: tl.tensor, drawn: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Takes the log of the weights that `_draw` left in `x`, and gives their log-sum-exp.

    After a greedy choice nothing was `drawn`, and `x` still holds logits.
    """
    max_logit = tl.where(drawn, 0.0, tl.load(x + token))
    exp_sums = tl.zeros([BLOCK], tl.float32)
    for base in range(0, vocab, BLOCK):
        id = base + tl.arange(0, BLOCK)
        value = tl.load(x + id, id < vocab, float("-inf"))
        logs = tl.where(value > 0, tl.log(tl.maximum(value, 1e-37)), float("-inf"))
        value = tl.where(drawn, logs, value)
        tl.debug_barrier()
        tl.store(x + id, value, id < vocab)
        exp_sums += tl.exp(value - max_logit)
    tl.debug_barrier()
    return max_logit + tl.log(tl.sum(exp_sums))


@triton.jit
def _write_result(
    x: tl.tensor, vocab: tl.tensor, log_sum_exp: tl.tensor, token: tl.tensor, settings: tl.tensor,
    out: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    logprob = tl.load(x + tl.maximum(token, 0)).to(tl.float32) - log_sum_exp
    tl.store(out, token)
    tl.store(out + 1, logprob.to(tl.int32, bitcast=True))
    value, last = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
    for rank in range(tl.load(settings + _TOP_LOGPROBS)):
        value, last = _best_after(x, vocab, value, last, BLOCK)
        tl.store(out + 2 + 2 * rank, last)
        tl.store(out + 3 + 2 * rank, (value - log_sum_exp).to(tl.int32, bitcast=True))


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

    # One pass finds the raw logits' log-sum-exp, and writes the logits to `scratch` with the bias,
    # penalties and grammar mask applied.
    repetition = _float_setting(settings, _REPETITION)
    presence, frequency = _float_setting(settings, _PRESENCE), _float_setting(settings, _FREQUENCY)
    frequency /= tl.where(tl.load(settings + _RELATIVE) != 0, position, 1).to(tl.float32)
    # A table that the slot does not use may be stale, and gets a width of 0, which masks its loads.
    counts_width = tl.where((repetition != 1) | (presence != 0) | (frequency != 0), WIDTH, 0)
    bias_width = tl.where(tl.load(settings + _BIASED) != 0, WIDTH, 0)
    banned_width = tl.where(position < tl.load(settings + _BANNED_UNTIL), WIDTH, 0)
    running_max, exp_sums = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    for base in range(0, WIDTH, BLOCK):
        id = base + tl.arange(0, BLOCK)
        inside, in_table = id < WIDTH, slot * WIDTH + id
        x = tl.load(logits + id, inside, float("-inf")).to(tl.float32)
        new_max = tl.maximum(running_max, x)
        exp_sums = exp_sums * tl.exp(running_max - new_max) + tl.exp(x - new_max)
        running_max = new_max
        x += tl.load(bias + in_table, id < bias_width, 0.0)
        x = tl.where(tl.load(banned + in_table, id < banned_width, 0) != 0, float("-inf"), x)
        count = tl.load(counts + in_table, id < counts_width, 0)
        x = tl.where(count > 0, tl.where(x < 0, x * repetition, x / repetition), x)
        x -= tl.where(count > 1, presence + frequency * (count >> 1).to(tl.float32), 0.0)
        word = tl.load(forbidden + id // 32, id < vocab, 0)
        tl.store(scratch + id, tl.where((word >> (id % 32)) & 1 != 0, float("-inf"), x), inside)
    tl.debug_barrier()
    max_logit = tl.max(running_max)
    log_sum_exp = max_logit + tl.log(tl.sum(exp_sums * tl.exp(running_max - max_logit)))

    infinity, no_id = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
    token = no_id
    if tl.abs(log_sum_exp) < infinity:
        if position < tl.load(settings + _PROMPT_LENGTH):
            token = tl.load(history + slot * history_stride + position)
        else:
            best, argmax = _best_after(scratch, vocab, infinity, no_id, BLOCK)
            if tl.abs(best) < infinity:
                token = argmax
                if _float_setting(settings, _TEMPERATURE) > 0:
                    token = _draw(scratch, vocab, best, settings, position, BLOCK)
    generated = (token >= 0) & (position >= tl.load(settings + _PROMPT_LENGTH))
    if generated & (tl.load(settings + _PROCESSED) != 0):
        drawn = _float_setting(settings, _TEMPERATURE) > 0
        processed_lse = _weights_to_logits(scratch, vocab, token, drawn, BLOCK)
        _write_result(scratch, vocab, processed_lse, token, settings, out, BLOCK)
    else:
        _write_result(logits, vocab, log_sum_exp, token, settings, out, BLOCK)
