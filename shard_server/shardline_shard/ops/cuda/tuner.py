"""Chooses each matmul's implementation by timing the candidates, and remembers the choice."""

import bisect
import contextlib
import hashlib
import json
import math
from pathlib import Path

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from shardline_shard.ops.cuda.kernels.launch import INTERPRETED
from shardline_shard.ops.cuda.matmuls import Matmul, candidates
from shardline_shard.ops.cuda.packing import CudaWeight, Fp8Matrix
from shardline_shard.ops.cuda.trial import Trial

# The most rows in each range that has a choice of its own. The last range takes all above it too.
ROW_LIMITS = (8, 16, 32, 64, 128, 192, 256, 384, 512, 1024, 2048)
_LOGIT_ROW_LIMITS = ROW_LIMITS[:7]  # more rows of logits would take gigabytes
_MIN_WEIGHTS = 1 << 20  # a smaller matmul costs little more than its launch, whichever way it runs
_CACHE_FILE = "matmuls.json"


class Tuner:
    """The first matmul with a kind of matrix, in the warm-up, decides for all its ranges of rows.

    `choices` gets the winners' names. A session may put another shard's in their place.
    """

    def __init__(
        self, device: torch.device, num_sms: int, deterministic: bool, choices: dict[str, str]
    ) -> None:
        self._num_sms, self._deterministic, self._choices = num_sms, deterministic, choices
        self._candidates: dict[str, dict[str, Matmul]] = {}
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
                winners = self._winners(kind, offered, trial, x.device)
                self._choices.update({_key(kind, rows): winners[rows] for rows in limits})
            self._candidates.update({_key(kind, rows): offered[rows] for rows in limits})
        named = self._candidates[key]
        return named.get(self._choices.get(key, "")) or next(iter(named.values()))

    def _winners(
        self, kind: str, offered: dict[int, dict[str, Matmul]], trial: Trial, device: torch.device
    ) -> dict[int, str]:
        """They are kept in Triton's cache, beside their kernels. A fault there only costs time."""
        versions = [torch.__version__, triton.__version__, torch.cuda.get_device_name(device)]
        names = [(rows, list(named)) for rows, named in offered.items()]
        identity = json.dumps([versions, kind, names, self._deterministic])
        digest = hashlib.sha256(identity.encode()).hexdigest()
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, ArithmeticError):
            stored = json.loads(Path(get_cache_manager(digest).get_file(_CACHE_FILE)).read_bytes())
            only = {rows: {(name := stored[str(rows)]): offered[rows][name]} for rows in offered}
            return trial.fastest(only)  # which compiles and checks them
        winners = trial.fastest(offered)
        with contextlib.suppress(OSError):
            get_cache_manager(digest).put(json.dumps(winners), _CACHE_FILE, binary=False)
        return winners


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
