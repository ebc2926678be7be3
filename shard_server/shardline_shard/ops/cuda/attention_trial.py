"""Checks and times the candidates for one kind of attention layer, on steps that only decode."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from shardline_shard.ops.cuda.trial import COLD_BYTES, TOLERANCE, device_seconds, row_error
from shardline_shard.ops.interface import BLOCK_SIZE, AttentionParams, Batch, KvCache, KvFormat
from shardline_shard.ops.reference import ReferenceOps

Attend: TypeAlias = Callable[[Tensor, AttentionParams, KvCache, Batch], Tensor]

_USUAL_CONTEXT, _LONG_CONTEXT = 1024, 16384
_LAYERS = 4  # which share what a candidate works out once for a pass


class AttentionTrial:
    """Its rows read random blocks of a few small caches, so that it needs little memory."""

    def __init__(self, params: AttentionParams, format: KvFormat, device: torch.device) -> None:
        self._params, self._device, self._reference = params, device, ReferenceOps(device)
        self._generator, heads = torch.Generator(device).manual_seed(0), params.heads
        block_bytes = format.block_bytes(heads)
        self._blocks = max(1, COLD_BYTES // 2 // block_bytes)
        allocate = self._reference.allocate_kv_cache
        self._caches = [allocate(self._blocks, heads, format) for _ in range(_LAYERS)]
        for cache in self._caches:
            cache.data.normal_(generator=self._generator)

    def check(self, attend: Attend, rows: int) -> None:
        """Raises ArithmeticError if the candidate differs from the `reference` back end."""
        qkv, batch = self._step(rows, _LONG_CONTEXT)
        actual = attend(qkv, self._params, self._caches[0], batch)
        expected = self._reference.attend(qkv.float(), self._params, self._caches[0], batch)
        if not (error := row_error(actual, expected)) < TOLERANCE:
            raise ArithmeticError(f"its result for {rows} rows is off by {error:.2g} of its size")

    def fastest(self, offered: dict[int, dict[str, Attend]]) -> dict[int, str]:
        """For each number of rows, the name of the fastest candidate."""
        winners = {}
        for rows, named in offered.items():
            times = {
                name: self.seconds(attend, rows) if len(named) > 1 else 0
                for name, attend in named.items()
            }
            winners[rows] = min(times, key=times.__getitem__)
        return winners

    def seconds(self, attend: Attend, rows: int) -> float:
        """Of an ordinary step, plus one with a long context, which a kernel may not split well."""
        steps = [self._step(rows, longest) for longest in (_USUAL_CONTEXT, _LONG_CONTEXT)]
        filler = torch.empty(COLD_BYTES, dtype=torch.uint8, device=self._device)

        def work() -> None:
            for qkv, batch in steps:
                fresh = replace(batch, attention_plans={})
                for cache in self._caches:
                    attend(qkv, self._params, cache, fresh)

        return device_seconds(work, before=filler.zero_)  # which empties the L2 cache

    def _step(self, rows: int, longest: int) -> tuple[Tensor, Batch]:
        """The first row has the longest context, and the rest have all lengths up to the usual."""
        heads, rng, data = self._params.heads, self._generator, self._caches[0].data
        qkv = data.new_empty(rows, (heads.query + 2 * heads.kv) * heads.size)
        slots = torch.arange(rows, dtype=torch.int32, device=self._device)
        positions = slots * _USUAL_CONTEXT // rows
        positions[:1].fill_(longest - 1)
        tables = slots.new_empty(rows, _LONG_CONTEXT // BLOCK_SIZE)
        tables.random_(self._blocks, generator=rng)
        return qkv.normal_(generator=rng), Batch(positions, slots.flip(0), tables)
