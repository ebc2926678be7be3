"""Chooses between our attention kernel and FlashInfer's, for the steps that only decode."""

import bisect
import importlib.util
import logging

import torch

from shardline_shard.ops.cuda import choice_cache, flashinfer_attention
from shardline_shard.ops.cuda.attention_trial import Attend, AttentionTrial
from shardline_shard.ops.cuda.flashinfer_attention import FlashInferAttention
from shardline_shard.ops.interface import AttentionParams, Batch, KvFormat

# The most rows in each range that has a choice of its own. The last range takes all above it too.
ROW_LIMITS = (1, 4, 16, 64, 256)
OURS, FLASHINFER = "triton", "flashinfer xqa"

log = logging.getLogger(__name__)


class AttentionTuner:
    """`choices` gets the winners' names. A session may put another shard's in their place."""

    def __init__(self, device: torch.device, ours: Attend, choices: dict[str, str]) -> None:
        self._device, self._ours, self._choices = device, ours, choices
        self._library: FlashInferAttention | None = None
        self._passed: set[str] = set()  # the kinds of layer for which the library is right

    def choose(self, params: AttentionParams, format: KvFormat, batch: Batch) -> Attend:
        if self._library and batch.tiles is None:
            kind = _describe(params, format)
            rows = ROW_LIMITS[bisect.bisect_left(ROW_LIMITS[:-1], len(batch.slots))]
            if kind in self._passed and self._choices[_key(kind, rows)] == FLASHINFER:
                return self._library
        return self._ours

    def offer_flashinfer(self, layers: list[AttentionParams], format: KvFormat) -> None:
        kinds = {_describe(params, format): params for params in layers}
        # Ours is a choice too, which the other shards follow if this one has no FlashInfer.
        self._choices.update({_key(kind, rows): OURS for kind in kinds for rows in ROW_LIMITS})
        if not importlib.util.find_spec("flashinfer"):
            log.info("FlashInfer is not installed, so attention has only our own kernel")
            return
        for kind, params in kinds.items():
            if lacking := flashinfer_attention.unsupported(params, format, self._device):
                log.info("FlashInfer is not used for %s: it cannot take %s", kind, lacking)
                continue
            try:
                self._tune(kind, params, format)
            except Exception as error:  # it runs a compiler, and can fail in any way
                cause = f"{type(error).__name__}: {str(error).strip()[-300:]}"
                log.warning("FlashInfer is not used for %s: it failed (%s)", kind, cause)

    def _tune(self, kind: str, params: AttentionParams, format: KvFormat) -> None:
        library = self._library = self._library or FlashInferAttention(self._device)
        trial = AttentionTrial(params, format, self._device)
        for rows in ROW_LIMITS:  # even where it loses, as it may win on rank 0
            trial.check(library, rows)
        named: dict[str, Attend] = {OURS: self._ours, FLASHINFER: library}
        offered = dict.fromkeys(ROW_LIMITS, named)
        winners = choice_cache.winners(
            [kind, library.version], offered, trial.fastest, self._device
        )
        self._choices.update({_key(kind, rows): name for rows, name in winners.items()})
        self._passed.add(kind)


def _describe(params: AttentionParams, format: KvFormat) -> str:
    heads = params.heads
    features = {
        "a window": params.window,
        "a latent cache": heads.latent,
        "a cap": params.cap,
        "sinks": params.sinks is not None,
        "ALiBi": params.slopes is not None,
    }
    text = f"attention of {heads.query}/{heads.kv} heads of {heads.size} in {format.name}"
    return text + "".join(f" with {name}" for name, present in features.items() if present)


def _key(kind: str, rows: int) -> str:
    return f"{kind}, {rows} rows"
