"""Chooses each matmul's implementation by timing the candidates, and remembers the choice."""

import bisect
import logging
import math
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from shardline_shard.ops.cuda import choice_cache, torch_int4
from shardline_shard.ops.cuda.kernels.launch import INTERPRETED
from shardline_shard.ops.cuda.matmuls import Matmul, candidates
from shardline_shard.ops.cuda.packing import CudaWeight, Fp8Matrix, Packed, Part
from shardline_shard.ops.cuda.torch_int4 import TwoLayouts
from shardline_shard.ops.cuda.trial import Trial

# The most rows in each range that has a choice of its own. The last range takes all above it too.
ROW_LIMITS = (8, 16, 32, 64, 128, 192, 256, 384, 512, 1024, 2048)
_LOGIT_ROW_LIMITS = ROW_LIMITS[:7]  # more rows of logits would take gigabytes
_MIN_WEIGHTS = 1 << 20  # a smaller matmul costs little more than its launch, whichever way it runs

log = logging.getLogger(__name__)


class Tuner:
    """The first matmul with a kind of matrix, in the warm-up, decides for all its ranges of rows.

    `choices` gets the winners' names. A session may put another shard's in their place.
    """

    def __init__(
        self, device: torch.device, num_sms: int, deterministic: bool, choices: dict[str, str]
    ) -> None:
        self._num_sms, self._deterministic, self._choices = num_sms, deterministic, choices
        self._candidates: dict[str, dict[str, Matmul]] = {}
        self._own: dict[str, str] = {}  # the winners among those that need no second copy
        self.min_weights = _MIN_WEIGHTS if device.type == "cuda" and not INTERPRETED else math.inf

    def choose(
        self, x: Tensor, weight: CudaWeight, bias: Tensor | None, dtype: torch.dtype
    ) -> Matmul:
        kind = _describe(weight, bias, dtype)
        limits = _LOGIT_ROW_LIMITS if dtype == torch.float32 else ROW_LIMITS
        key = _key(kind, limits[bisect.bisect_left(limits[:-1], len(x))])
        if key not in self._candidates:
            offered = {
                rows: candidates(weight, rows, dtype, self._num_sms, self._deterministic)
                for rows in limits
            }
            if math.prod(weight.shape) >= self.min_weights:
                trial = Trial(weight, bias, x, dtype, limits[-1], self._deterministic)
                subject = [kind, self._deterministic]
                winners = choice_cache.winners(subject, offered, trial.fastest, x.device)
                for chosen in self._choices, self._own:
                    chosen.update({_key(kind, rows): winners[rows] for rows in limits})
            self._candidates.update({_key(kind, rows): offered[rows] for rows in limits})
        name, named = self._choices.get(key, ""), self._candidates[key]
        if name == torch_int4.NAME and isinstance(weight, TwoLayouts):
            return torch_int4.matmul
        return named.get(name) or named[self._own.get(key) or next(iter(named))]

    def offer_torch_int4(self, matrices: list[list[Part]], budget: int) -> None:
        """Gives all the parts of a kind a second layout, in place, if torch's matmul wins with it.

        The copies take at most `budget` bytes.
        """
        places = defaultdict(list)
        for matrix in matrices:
            for index, part in enumerate(matrix):
                if isinstance(weight := part.weight, Packed):
                    places[_describe(weight, part.bias, weight.dtype)].append(
                        (matrix, index, weight)
                    )
        for kind, group in places.items():
            matrix, index, first = group[0]
            weights = [weight for *_, weight in group]
            if math.prod(first.shape) < self.min_weights or not all(map(torch_int4.fits, weights)):
                continue
            if (needed := sum(map(torch_int4.copy_bytes, weights))) > budget:
                log.info("torch's int4 matmul is not tried for %s: memory is short", kind)
                continue
            try:
                won = self._race_torch_int4(kind, first, matrix[index].bias)
                copies = [TwoLayouts.copy_of(weight) for weight in weights] if won else []
            except RuntimeError as error:
                log.warning("torch's int4 matmul is not used for %s: it failed (%s)", kind, error)
                continue
            if won:
                for (matrix, index, _), copy in zip(group, copies, strict=True):
                    matrix[index] = replace(matrix[index], weight=copy)
                self._choices.update(dict.fromkeys(won, torch_int4.NAME))
                budget -= needed
                log.info("torch's int4 matmul keeps %.0f MB more for %s", needed / 1e6, kind)

    def _race_torch_int4(self, kind: str, weight: Packed, bias: Tensor | None) -> list[str]:
        """Gives the keys of the ranges in which it beats the winner so far."""
        x = weight.words.new_empty((1, weight.shape[1]), dtype=weight.dtype)
        self.choose(x, weight, bias, x.dtype)
        offered = {}
        for rows in ROW_LIMITS[: ROW_LIMITS.index(torch_int4.MAX_ROWS) + 1]:
            name, named = self._own[_key(kind, rows)], self._candidates[_key(kind, rows)]
            offered[rows] = {name: named[name], torch_int4.NAME: torch_int4.matmul}
        trial = Trial(TwoLayouts.copy_of(weight), bias, x, x.dtype, torch_int4.MAX_ROWS, False)
        winners = choice_cache.winners(kind, offered, trial.fastest, x.device)
        return [_key(kind, rows) for rows, name in winners.items() if name == torch_int4.NAME]


def _describe(weight: CudaWeight, bias: Tensor | None, dtype: torch.dtype) -> str:
    """All that decides which kernel a matmul compiles to."""
    outputs, inputs = weight.shape
    if isinstance(weight, Tensor):
        stored = str(weight.dtype)
    elif isinstance(weight, Fp8Matrix):
        stored = f"8-bit/{weight.group} floats with FP8 activations"
    else:
        stored = f"{weight.bits}-bit/{weight.group} {weight.codes} as {weight.dtype}"
        inputs = weight.depth
    text = f"{outputs}x{inputs} {stored}{'' if bias is None else ' with bias'} to {dtype}"
    return text.replace("torch.", "")


def _key(kind: str, rows: int) -> str:
    return f"{kind}, {rows} rows"
