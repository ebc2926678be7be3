"""One forward pass over all passages, which quantizes each matrix as it gets there.

Every activation holds the tokens twice: first in the float model, then in the quantized one. So a
matrix is fitted to the inputs that it will really get, and makes up for the errors before it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.builder import Builder
from shardline_shard.models.cache import LayerCache
from shardline_shard.models.partition import Partition
from shardline_shard.models.projections import Projections, WeightSlice
from shardline_shard.models.spec import Names, Spec
from shardline_shard.ops.interface import (
    BLOCK_SIZE,
    Activation,
    AttentionParams,
    Batch,
    KvCache,
    KvFormat,
    Norm,
    Routing,
)
from shardline_shard.ops.reference import Matrix, ReferenceOps
from shardline_shard.quantizer.solver import Grid, Moments, solve
from shardline_shard.weights.checkpoint import Checkpoint, Slice
from shardline_shard.weights.types import QuantizedWeight, Weight

_ROWS = 2048  # tokens in one product, which bounds its temporaries


@dataclass(frozen=True, eq=False)
class _Unread(Matrix):
    """A layer's matrix, which stays on the disk until its turn."""

    pieces: list[WeightSlice]
    to_residual: bool  # its result is added to the residual as it is, and alone


class _Builder(Builder[Matrix]):
    ops: "Calibration"

    def _from_hidden(self, pieces: list[WeightSlice], biased: bool, norm: Norm) -> Matrix:
        return self._unread(pieces, biased, False)

    def _to_hidden(self, pieces: list[WeightSlice], biased: bool) -> Matrix:
        names = self.names
        plain = pieces[0].module.endswith((names.attention_out, names.mlp_out))
        return self._unread(pieces, biased, plain and bool(names.mlp_norm) and not names.post_norms)

    def _unread(self, pieces: list[WeightSlice], biased: bool, to_residual: bool) -> Matrix:
        bias = self._placed(self._bias(pieces)) if biased else None
        self.ops.waiting[id(pieces)] = matrix = _Unread([], bias, pieces, to_residual)
        return matrix


def _matrices(spec: Spec, names: Names) -> Iterator[list[WeightSlice]]:
    for index, layer in enumerate(spec.layers):
        own = Projections(spec, names, Partition.of(spec, 0, (1,)), index)
        yield from (own.qkv, own.attention_out)
        if layer.moe:
            for expert in range(layer.moe.routing.experts):
                yield from own.expert(expert)
        else:
            yield from (own.mlp_in, own.mlp_out)


class Calibration(ReferenceOps):
    def __init__(
        self, spec: Spec, checkpoint: Checkpoint, grid: Grid, device: torch.device
    ) -> None:
        super().__init__(device)
        self._checkpoint, self._grid = checkpoint, grid
        self.waiting: dict[int, _Unread] = {}
        share = Partition.of(spec, 0, (1,))
        builder = _Builder(self, spec, checkpoint, checkpoint.stored_dtype(), None, share)
        self._decoder, self.names = builder.decoder(), builder.names
        self.new_names = next((own for own in spec.other_names if own.for_gptq), self.names)
        pairs = zip(_matrices(spec, self.names), _matrices(spec, self.new_names), strict=True)
        self._new_pieces = {old[0].module: new for old, new in pairs}
        self.modules = {p.module: p for matrix in self.waiting.values() for p in matrix.pieces}

    def run(self, passages: Tensor, emit: Callable[[str, QuantizedWeight], None]) -> None:
        """`passages` is [count, length] token ids, and `emit` gets modules by their `new_names`."""
        decoder, (count, length) = self._decoder, passages.shape
        self._emit, self._length = emit, length
        blocks = torch.arange(-(-length // BLOCK_SIZE), device=self.device)
        positions = torch.arange(length, device=self.device).repeat(2 * count)
        batch = Batch(positions, torch.zeros_like(positions), blocks.view(1, 1, -1))
        pages = self.allocate_kv_cache(len(blocks), decoder.heads, KvFormat("float32"))
        ropes = [layer.rope for layer in decoder.spec.layers]
        tables = {rope: rope.table(length).to(self.device) if rope else None for rope in set(ropes)}
        cache = [LayerCache(pages, 0, tables[rope]) for rope in ropes]
        decoder.hidden(
            passages.flatten().repeat(2).to(self.device), batch, cache, TensorParallelGroup()
        )
        for matrix in list(self.waiting.values()):  # experts that no token chose
            self.linear(torch.empty(0, matrix.pieces[0].shape[1], device=self.device), matrix)

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        if self.device.type == "cpu":
            return Matrix(list(parts), bias)  # the embedding and the head, left mapped
        return super().matrix(parts, bias)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        assert isinstance(weight, _Unread)
        pieces, half = self.waiting.pop(id(weight.pieces)).pieces, len(x) // 2
        floats = torch.cat([self._read(piece) for piece in pieces]).to(self.device, torch.float32)
        y = x.new_empty(len(x), len(floats))
        torch.mm(x[:half], floats.T, out=y[:half])

        moments = Moments(floats)
        for start in range(0, half, _ROWS):
            rows = slice(start, min(start + _ROWS, half))
            exact, own = x[:half][rows], x[half:][rows]
            if weight.to_residual:
                residual, own_residual = (part[rows] for part in self._residual.chunk(2))
                # A norm comes next, so an error counts by its share of the token's residual.
                gain = ((residual + y[rows]).square().mean(1, keepdim=True) + 1e-12).rsqrt()
                moments.add(own * gain, exact * gain, (residual - own_residual) * gain)
            else:
                moments.add(own, exact)
        if not all(part.isfinite().all() for part in (floats, moments.hessian, moments.pull)):
            raise LoadError(
                f"{self._checkpoint.files.path}: {pieces[0].module} has weights or inputs that "
                "are not finite; download the model again"
            )
        quantized = solve(moments, self._grid)
        self._emit_modules(self._new_pieces[pieces[0].module], quantized)
        torch.mm(x[half:], quantized.dequantize().T, out=y[half:])
        return y if weight.bias is None else y.add_(weight.bias)

    def _read(self, piece: WeightSlice) -> Tensor:
        rows, columns = map(range, piece.shape)
        whole = Slice(piece.module, piece.shape, rows, columns, piece.transposed)
        weight = self._checkpoint.matrix(whole)
        assert isinstance(weight, Tensor)
        return weight[piece.rows]

    def _emit_modules(self, pieces: list[WeightSlice], quantized: QuantizedWeight) -> None:
        """With each module's rows back in the checkpoint's order."""
        places = torch.arange(quantized.shape[0]).split([len(piece.rows) for piece in pieces])
        for module, outputs in {piece.module: piece.shape[0] for piece in pieces}.items():
            rows = torch.empty(outputs, dtype=torch.int64)
            for piece, place in zip(pieces, places, strict=True):
                if piece.module == module:
                    rows[piece.rows] = place
            self._emit(module, quantized[rows])

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        self._residual = residual
        return super().add_norm(residual, delta, norm)

    def route(
        self, logits: Tensor, routing: Routing, score_correction_bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Both models take the float one's experts, so that an expert's rows stay in pairs."""
        ids, weights = super().route(logits[: len(logits) // 2], routing, score_correction_bias)
        return ids.repeat(2, 1), weights.repeat(2, 1)

    def activate(
        self, x: Tensor, kind: Activation, gated: bool, gain: Tensor | None = None
    ) -> Tensor:
        y = x[:, : x.shape[1] // (1 + gated)]  # in place, as this is the widest activation
        for own, out in zip(x.split(_ROWS), y.split(_ROWS), strict=True):
            out.copy_(super().activate(own, kind, gated, gain))
        return y

    def attention(
        self,
        qkv: Tensor,
        attention: AttentionParams,
        pages: KvCache,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        """A passage at a time, all in the same pages."""
        length, attend = self._length, super().attention
        one = replace(batch, positions=batch.positions[:length], slots=batch.slots[:length])
        return torch.cat([attend(own, attention, pages, one, rope) for own in qkv.split(length)])
