"""The C++ kernels of `csrc`."""

import os
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline_shard.errors import LoadError
from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.memory import Arena, mapped
from shardline_shard.ops.cpu.packing import STORAGE, Packed, pack
from shardline_shard.ops.cpu.recording import Recording
from shardline_shard.ops.interface import BLOCK_SIZE, Activation, Batch, Heads, Norm, Ops
from shardline_shard.parallel.group import Group
from shardline_shard.sampling import SAMPLING, SampleBatch, Samples
from shardline_shard.weights.types import Weight, fuse, with_biases

ISA_VARIABLE = "SHARDLINE_CPU_ISA"

assert (BLOCK_SIZE, SAMPLING.itemsize) == (_kernels.PAGE_TOKENS, _kernels.SAMPLING_BYTES)


class CpuOps(Ops[list[Packed]]):
    _recording: Recording  # only during record()

    def __init__(self, threads: int, isa: str | None = None) -> None:
        supported = _kernels.instruction_sets()
        isa = isa or os.environ.get(ISA_VARIABLE, "").lower() or supported[0]
        if isa not in supported:
            raise LoadError(
                f"{ISA_VARIABLE} is {isa!r}, but this processor runs {', '.join(supported)}"
            )
        self.name = f"cpu/{isa}"
        self._device = _kernels.Device(isa, threads)
        self._arena = Arena()
        self.fallbacks = set()

    @property
    def progress(self) -> int:
        return self._device.progress

    def quantize_groups(
        self, weights: Tensor, importance: Tensor, bits: int, zero_step: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        codes = torch.empty(weights.shape, dtype=torch.uint8)
        scales, zeros = torch.empty(len(weights)), torch.empty(len(weights), dtype=torch.uint8)
        self._device.quantize(weights, importance, bits, zero_step, codes, zeros, scales)
        return codes, scales, zeros

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> list[Packed]:
        return [
            pack(weight, own, self._device.panel, self._arena)
            for weight, own in with_biases(fuse(parts), bias)
        ]

    def kv_pages(self, blocks: int, heads: Heads, dtype: torch.dtype) -> Tensor:
        return mapped((blocks, heads.kv, 2, BLOCK_SIZE, heads.size + -heads.size % 16), dtype)

    def record(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        self._recording = recording = Recording(self._device, len(inputs[0]))
        try:
            recording.keep(inputs)
            out = forward(*inputs)
        finally:
            del self._recording

        def replay(rows: int) -> Tensor:
            recording.replay(rows)
            return out[:rows]

        return replay

    def embed(self, table: list[Packed], ids: Tensor, first: int = 0) -> Tensor:
        (packed,) = table
        out = self._recording.buffer(packed.inputs)
        self._recording.keep(packed)
        self._recording.program.embed(packed.native, ids, first, out)
        return out

    def linear(self, x: Tensor, weight: list[Packed]) -> Tensor:
        widths = [packed.outputs for packed in weight]
        out = self._recording.buffer(sum(widths))
        self._recording.keep(weight)
        for packed, own in zip(weight, out.split(widths, dim=1), strict=True):
            assert x.shape[1] == packed.inputs and x.is_contiguous()
            self._recording.program.linear(packed.native, x, own)
        return out

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        out = self._recording.buffer(residual.shape[1])
        self._recording.keep(norm)
        self._recording.program.add_norm(
            residual, delta, norm.weight, norm.bias, out, norm.eps, norm.centered
        )
        return out

    def activate(self, x: Tensor, kind: Activation, gated: bool) -> Tensor:
        out = self._recording.buffer(x.shape[1] // 2 if gated else x.shape[1])
        self._recording.program.activate(x, out, _kernels.Activation[kind], gated)
        return out

    def rope(self, qkv: Tensor, heads: Heads, positions: Tensor, table: Tensor) -> None:
        self._recording.keep(table)
        self._recording.program.rope(qkv, heads.query + heads.kv, heads.size, positions, table)

    def attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        pages: Tensor,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        if rope is not None:
            self.rope(qkv, heads, batch.positions, rope)
        out = self._recording.buffer(heads.query * heads.size)
        self._recording.keep(pages, batch)
        self._recording.program.attention(
            qkv, out, pages, STORAGE[pages.dtype],
            batch.positions, batch.seats, batch.block_tables,
            heads.query, heads.kv, heads.size, heads.group, heads.skipped, scale,
        )  # fmt: skip
        return out

    def all_reduce(self, x: Tensor, group: Group) -> Tensor:
        self._recording.keep(group)
        if group.native is not None:
            self._recording.program.all_reduce(group.native, x)
        elif group.size > 1:
            memory = self._recording.memory_of(x)
            self._recording.call_python(lambda rows: group.all_reduce(memory[:rows]))
        return x

    def sample(self, logits: Tensor, batch: SampleBatch) -> Samples:
        out = Samples.zeros(batch)
        self._device.sample(
            logits.numpy(), batch.vocab,
            batch.seats, batch.positions, batch.settings.view(np.uint8), batch.history,
            batch.bias_starts, batch.bias_ids, batch.bias_values,
            out.tokens, out.logprobs, out.top_ids, out.top_logprobs,
        )  # fmt: skip
        return out
