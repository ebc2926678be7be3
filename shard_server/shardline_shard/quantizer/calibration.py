"""One forward pass over all passages, which quantizes each matrix when it reaches it.

Every activation holds the tokens twice: the first half of its rows is the float model's, and the
second half the quantized model's. So a matrix is fitted to the inputs that it will really get, and
makes up for the errors of the matrices before it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.moe import MoeSpec
from shardline_shard.layers.partition import Partition
from shardline_shard.layers.projection import Projection, WeightSlice
from shardline_shard.models.cache import CacheLayout
from shardline_shard.models.decoder import load_decoder
from shardline_shard.models.spec import ModelSpec
from shardline_shard.ops.interface import (
    BLOCK_SIZE,
    CONTINUE_STATE,
    NO_BLOCK,
    ZERO_STATE,
    Activation,
    AttentionParams,
    Batch,
    KvCache,
    KvFormat,
    Norm,
    Router,
)
from shardline_shard.ops.reference import Matrix, ReferenceOps
from shardline_shard.quantizer.solver import Grid, Moments, solve
from shardline_shard.weights.checkpoint import Checkpoint, Slice
from shardline_shard.weights.types import QuantizedWeight, Weight

_ROWS = 2048  # tokens in one matmul, which bounds its temporaries


@dataclass(frozen=True, eq=False)
class _UnreadMatrix(Matrix):
    """A block's matrix, which stays on the disk until the forward pass reaches it."""

    projection: Projection


class _LazyLoader(LayerLoader):
    ops: "Calibration"

    def matrix(self, projection: Projection) -> Matrix:
        if projection.keeps_floats:
            return super().matrix(projection)  # type: ignore[no-any-return]
        bias = self.bias(projection)
        matrix = _UnreadMatrix([], None if bias is None else self.to_device(bias), projection)
        self.ops.unread[projection.name] = matrix
        return matrix


def _projections(spec: ModelSpec) -> Iterator[tuple[Projection, bool]]:
    """Every matmul of the blocks, and whether its output goes straight into the residual."""
    for index, block in enumerate(spec.blocks):
        in_parallel = block.mixer and block.feed_forward and not block.feed_forward_norm
        plain_block = not (in_parallel or block.output_norms) and block.output_scale == 1
        for layer in block.layers:
            for matmul in layer.projections(spec.scope(index, Partition())):
                last = matmul.parallel == "row" and not isinstance(layer, MoeSpec)
                yield matmul, plain_block and last


class Calibration(ReferenceOps):
    """The reference back end, except that `linear` first quantizes its matrix."""

    def __init__(
        self, spec: ModelSpec, checkpoint: Checkpoint, grid: Grid, device: torch.device
    ) -> None:
        super().__init__(device)
        self._checkpoint, self._grid = checkpoint, grid
        self._kv_memory: Tensor | None = None
        self._residual: Tensor | None = None
        # By window: what the latest layer stored, for the layers that read its cache.
        self._stored: dict[int, tuple[Tensor, AttentionParams]] = {}
        self._shares_kv = any(layer.kv_source is not None for layer in spec.layers(AttentionSpec))
        self.unread: dict[str, _UnreadMatrix] = {}
        self._decoder = load_decoder(
            spec, checkpoint, self, checkpoint.stored_dtype(), Partition(), loader_class=_LazyLoader
        )
        self.modules = {
            part.module: part
            for matrix in self.unread.values()
            for part in matrix.projection.slices
        }
        stored = spec.as_stored(checkpoint)
        pairs = list(zip(_projections(stored), _projections(stored.in_gptq_layout()), strict=True))
        # By its name in the source: each matmul as it will be written.
        self.written_as = {old.name: new for (old, _), (new, _) in pairs}
        self.left_in_floats = [
            part.module for (matmul, _), _ in pairs if matmul.keeps_floats for part in matmul.slices
        ]
        self._feed_residual = {old.name for (old, feeds), _ in pairs if feeds}

    def run(self, passages: Tensor, emit: Callable[[str, QuantizedWeight], None]) -> None:
        """`passages` is [count, length] token ids. `emit` gets each module under its new name."""
        decoder, (count, length) = self._decoder, passages.shape
        self._emit, self._length = emit, length
        layout = CacheLayout([b.cache_spec for b in decoder.blocks], KvFormat("float32"))
        blocks = torch.arange(-(-length // BLOCK_SIZE), device=self.device)
        positions = torch.arange(length, device=self.device).repeat(2 * count)
        batch = Batch(
            positions,
            torch.zeros_like(positions),
            blocks.expand(1, len(layout.windows), -1),
            state_in=torch.where(positions == 0, ZERO_STATE, CONTINUE_STATE),
            state_out=torch.full_like(positions, NO_BLOCK),
        )
        caches = layout.allocate(self, len(blocks), 0, length).by_layer
        tokens = passages.flatten().repeat(2).to(self.device)
        decoder.hidden(tokens, batch, caches, TensorParallelGroup())
        for matrix in list(self.unread.values()):  # experts that no token chose
            inputs = matrix.projection.slices[0].shape[1]
            self.linear(torch.empty(0, inputs, device=self.device), matrix)

    def allocate_kv_memory(self, blocks: int, block_bytes: int) -> Tensor:
        """`attend` fills a cache anew for each passage, so all layers can share one."""
        if self._kv_memory is None:
            self._kv_memory = super().allocate_kv_memory(blocks, block_bytes)
        return self._kv_memory

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        if self.device.type == "cpu":
            return Matrix(list(parts), bias)  # the embedding and the head, left mapped
        return super().matrix(parts, bias)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if not isinstance(weight, _UnreadMatrix):
            return super().linear(x, weight)
        projection, half = self.unread.pop(weight.projection.name).projection, len(x) // 2
        floats = torch.cat([self._read(weight_slice) for weight_slice in projection.slices]).to(
            self.device, torch.float32
        )
        y = x.new_empty(len(x), len(floats))
        torch.mm(x[:half], floats.T, out=y[:half])

        moments = Moments(floats)
        for start in range(0, half, _ROWS):
            rows = slice(start, min(start + _ROWS, half))
            exact, actual = x[:half][rows], x[half:][rows]
            if projection.name in self._feed_residual and self._residual is not None:
                residual, actual_residual = (part[rows] for part in self._residual.chunk(2))
                # A norm comes next, so an error counts relative to the size of the residual.
                gain = ((residual + y[rows]).square().mean(1, keepdim=True) + 1e-12).rsqrt()
                moments.add(actual * gain, exact * gain, (residual - actual_residual) * gain)
            else:
                moments.add(actual, exact)
        if not all(part.isfinite().all() for part in (floats, moments.hessian, moments.pull)):
            raise LoadError(
                f"{self._checkpoint.files.path}: {projection.name} has weights or inputs that "
                "are not finite; download the model again"
            )
        quantized = solve(moments, self._grid)
        self._emit_modules(self.written_as[projection.name].slices, quantized)
        torch.mm(x[half:], quantized.dequantize().T, out=y[half:])
        return y if weight.bias is None else y.add_(weight.bias)

    def _read(self, weight_slice: WeightSlice) -> Tensor:
        rows, columns = map(range, weight_slice.shape)
        whole = Slice(
            weight_slice.module, weight_slice.shape, rows, columns, weight_slice.transposed
        )
        weight = self._checkpoint.matrix(whole)
        assert isinstance(weight, Tensor)
        return weight[weight_slice.rows]

    def _emit_modules(self, slices: list[WeightSlice], quantized: QuantizedWeight) -> None:
        """With each module's rows back in the checkpoint's order."""
        places = torch.arange(quantized.shape[0]).split(
            [len(weight_slice.rows) for weight_slice in slices]
        )
        for module, outputs in {
            weight_slice.module: weight_slice.shape[0] for weight_slice in slices
        }.items():
            rows = torch.empty(outputs, dtype=torch.int64)
            for weight_slice, place in zip(slices, places, strict=True):
                if weight_slice.module == module:
                    rows[weight_slice.rows] = place
            self._emit(module, quantized[rows])

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        if self._residual is None:  # the first norm reads it, and it is only ever added to in place
            self._residual = residual
        return super().add_norm(residual, delta, norm)

    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """Both models take the float one's experts, so that an expert's rows stay in pairs."""
        ids, weights = super().route(logits[: len(logits) // 2], router)
        return ids.repeat(2, 1), weights.repeat(2, 1)

    def activate(
        self, x: Tensor, kind: Activation, gated: bool, gain: Tensor | None = None
    ) -> Tensor:
        y = x[:, : x.shape[1] // (1 + gated)]  # in place, as this is the widest activation
        for rows, out in zip(x.split(_ROWS), y.split(_ROWS), strict=True):
            out.copy_(super().activate(rows, kind, gated, gain))
        return y

    def store_kv(
        self,
        qkv: Tensor,
        params: AttentionParams,
        cache: KvCache,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        """Leaves the work to `attend`, as the cache holds only one passage at a time."""
        self._rope = rope
        return qkv

    def attend(
        self, queries: Tensor, params: AttentionParams, cache: KvCache, batch: Batch
    ) -> Tensor:
        length, outputs = self._length, []
        one = replace(batch, positions=batch.positions[:length], slots=batch.slots[:length])
        if self._shares_kv and params.stores_kv:
            self._stored[params.window] = queries.clone(), params
        for index, passage in enumerate(queries.split(length)):
            if not params.stores_kv:
                qkv, source = self._stored[params.window]
                super().store_kv(qkv.split(length)[index].clone(), source, cache, one, self._rope)
            passage = super().store_kv(passage, params, cache, one, self._rope)
            outputs.append(super().attend(passage, params, cache, one))
        return torch.cat(outputs)
