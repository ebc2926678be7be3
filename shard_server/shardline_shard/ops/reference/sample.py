"""The sampler in plain torch, one row at a time. It defines the rules for the other back ends."""

import numpy as np
import torch
from torch import Tensor

from shardline_shard.ops.sampling import SAMPLING, SampleBatch, Samples

_UINT64_MASK = 2**64 - 1


def uniform(seed: int, position: int) -> float:
    """A SplitMix64 number in [0, 1). It has no state, so a recomputed token gets the same one."""

    def mix(z: int) -> int:
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _UINT64_MASK
        z = (z ^ z >> 27) * 0x94D049BB133111EB & _UINT64_MASK
        return z ^ z >> 31

    return (mix(mix(seed) + 0x9E3779B97F4A7C15 * (position + 1) & _UINT64_MASK) >> 11) / 2**53


def sample(logits: Tensor, batch: SampleBatch) -> Samples:
    out = Samples.zeros(batch)
    for row, (slot, position) in enumerate(zip(batch.slots, batch.positions.tolist(), strict=True)):
        settings = dict(zip(SAMPLING.names or (), batch.settings[slot].item(), strict=True))
        logprobs = logits[row].log_softmax(-1)
        if logprobs.isnan().any():
            out.tokens[row] = -1
            continue
        scores = logits[row, : batch.vocab]
        if position < settings["prompt_length"]:  # prompt logprobs: the token is given
            token = int(batch.history[slot, position])
        else:
            x = logits[row, : batch.vocab].clone()
            bias_range = slice(batch.bias_starts[row], batch.bias_starts[row + 1])
            x.index_add_(
                0,
                torch.tensor(batch.bias_ids[bias_range]),
                torch.tensor(batch.bias_values[bias_range]),
            )
            x = _penalize(x, torch.tensor(batch.history[slot, :position]).long(), settings)
            if (mask := batch.mask_of[row]) >= 0:
                allowed = np.unpackbits(batch.masks[mask].view(np.uint8), bitorder="little")
                x[torch.from_numpy(allowed[: batch.vocab] == 0)] = -torch.inf
            token, processed = _choose(x, settings, uniform(settings["seed"], position))
            if settings["processed_logprobs"]:
                scores, logprobs = processed, processed.log_softmax(-1)
        if count := settings["top_logprobs"]:
            top = scores.argsort(descending=True, stable=True)[:count]
            out.top_ids[row, :count] = top.numpy()
            out.top_logprobs[row, :count] = logprobs[top].numpy()
        out.tokens[row], out.logprobs[row] = token, logprobs[token].item()
    return out


def _penalize(x: Tensor, history: Tensor, settings: dict[str, float]) -> Tensor:
    """Applies the repetition, presence and frequency penalties."""
    seen, penalty = x[history], settings["repetition_penalty"]
    x[history] = torch.where(seen < 0, seen * penalty, seen / penalty)
    relative = settings["relative_frequency"]
    counts = history[0 if relative else int(settings["prompt_length"]) :].bincount(minlength=len(x))
    per_use = settings["frequency_penalty"] / (len(history) if relative else 1)
    return x - (settings["presence_penalty"] * (counts > 0) + per_use * counts)


def _choose(x: Tensor, settings: dict[str, float], uniform_draw: float) -> tuple[int, Tensor]:
    """Gives the token, or -1 if there is none, and the logits after temperature and filters."""
    if not x.max().isfinite():
        return -1, x
    if settings["temperature"] == 0:
        return int(x.argmax()), x
    weights = ((x - x.max()) / settings["temperature"]).exp().double()
    if settings["top_k"] == 1:  # greedy, even among ties
        weights *= torch.arange(len(x)) == int(x.argmax())
    elif 0 < settings["top_k"] < len(x):
        weights *= weights >= weights.topk(int(settings["top_k"])).values[-1]
    if settings["top_p"] < 1:
        weights = _keep_top_fraction(weights, weights, settings["top_p"])
    weights *= weights >= settings["min_p"]
    if settings["typical_p"] < 1:
        p = weights / weights.sum()
        distance = (p.log() - torch.xlogy(p, p).sum()).abs()
        weights = _keep_top_fraction(weights, -distance, settings["typical_p"])
    cumulative = weights.cumsum(0)
    return int(
        torch.searchsorted(cumulative, uniform_draw * cumulative[-1], right=True)
    ), weights.log()


def _keep_top_fraction(weights: Tensor, keys: Tensor, fraction: float) -> Tensor:
    """Keeps the highest keys until they have `fraction` of the weight, and ties with the last."""
    order = keys.argsort(descending=True)
    cumulative = weights[order].cumsum(0)
    return weights * (
        keys >= keys[order[torch.searchsorted(cumulative, fraction * cumulative[-1])]]
    )
