"""Reads a layer's tensors from a checkpoint, and hands them to the back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.layers.context import Linear
from shardline_shard.layers.lora_targets import LoraTargets
from shardline_shard.layers.partition import Partition
from shardline_shard.layers.projection import Projection, WeightSlice
from shardline_shard.layers.quantizing import Quantizer
from shardline_shard.ops.interface import Activation, ConvParams, Experts, Norm, Ops, Router
from shardline_shard.weights.checkpoint import Checkpoint, Slice
from shardline_shard.weights.types import Weight


@dataclass(frozen=True)
class NormSpec:
    """How all of a model's norms work."""

    eps: float
    layer_norm: bool = False  # subtracts the mean, unlike RMSNorm
    bias: bool = False
    weight_offset: float = 0  # added to the stored weight; Gemma stores it less 1


@dataclass(frozen=True)
class LayerLoader:
    """Loads one shard's part of each tensor that it is asked for, whatever the file format.

    A tensor that is missing or has another shape raises LoadError.
    """

    ops: Ops[Any]
    checkpoint: Checkpoint
    dtype: torch.dtype
    quantizer: Quantizer | None  # for float weights
    partition: Partition
    norm_spec: NormSpec
    lora_targets: LoraTargets
    # Reads only one row of each matrix, which is enough to find all such errors quickly.
    dry_run: bool = False

    def linear(self, projection: Projection) -> Linear:
        return Linear(self.matrix(projection), self.lora_targets[projection.name])

    def matrix(self, projection: Projection) -> Any:
        bias = self.bias(projection)
        if projection.parallel == "row" and self.partition.rank > 0:
            bias = None  # the shards' results are summed, so only one may add it
        if projection.keeps_floats:
            return self.ops.matrix(
                [self._converted(part, None) for part in projection.slices], bias
            )
        if not (self.quantizer and self.quantizer.input_rms):
            return self.pack(projection.slices, bias)
        weight = self.quantizer.rotated(projection, lambda: [*map(self.floats, projection.slices)])
        return self.ops.rotated_matrix(weight, bias)

    def moe(
        self,
        router: Router,
        experts: Sequence[tuple[Projection, Projection]],
        activation: Activation,
        gated: bool,
    ) -> Experts:
        matrices = [(self.matrix(up), self.matrix(down)) for up, down in experts]
        return self.ops.moe(router, matrices, activation, gated)

    def head_matrices(self, weights: Tensor, module: str) -> Any:
        return self.ops.head_matrices(self._in_dtype(weights, module))

    def convolution(
        self, module: str, size: int, channels: Tensor, kernel_size: int, bias: bool
    ) -> ConvParams:
        """These `channels` of a depthwise convolution that has `size` of them."""
        weight = self.checkpoint.floats(f"{module}.weight", size, 1, kernel_size)[channels, 0]
        biases = self.checkpoint.floats(f"{module}.bias", size)[channels] if bias else None
        return ConvParams(
            self.to_device(weight.T), biases if biases is None else self.to_device(biases)
        )

    def pack(self, slices: list[WeightSlice], bias: Tensor | None) -> Any:
        """With a quantizer, float weights get 8 bits in groups. Quantized ones stay as they are."""
        return self.ops.matrix([self._converted(part, self.quantizer) for part in slices], bias)

    def table(self, part: WeightSlice, quantize: bool) -> Any:
        return self.ops.table(self._converted(part, self.quantizer if quantize else None))

    def _converted(self, part: WeightSlice, quantizer: Quantizer | None) -> Weight:
        if quantizer and not self.checkpoint.quantization:  # the cache may spare the reading
            return quantizer.in_groups(part, lambda: self.floats(part))
        weight = self.weight(part)
        if not isinstance(weight, Tensor):
            return weight
        if quantizer:
            return quantizer.in_groups(part, lambda: weight)
        return self._in_dtype(weight, part.module)

    def floats(self, part: WeightSlice) -> Tensor:
        weight = self.weight(part)
        return weight if isinstance(weight, Tensor) else weight.dequantize()

    def weight(self, part: WeightSlice) -> Weight:
        """As it is stored."""
        rows = part.rows[:1] if self.dry_run else part.rows
        span = range(int(rows.min()), int(rows.max()) + 1)
        weight = self.checkpoint.matrix(
            Slice(part.module, part.shape, span, part.columns, part.transposed, part.expert)
        )
        return weight if bool((rows.diff() == 1).all()) else weight[rows - span.start]

    def bias(self, projection: Projection) -> Tensor | None:
        if not projection.bias:
            return None
        read = self.checkpoint.floats
        parts = [
            read(f"{part.module}_bias", part.expert[1], part.shape[0])[part.expert[0], part.rows]
            if part.expert
            else read(f"{part.module}.bias", part.shape[0])[part.rows]
            for part in projection.slices
        ]
        return torch.cat(parts).float()

    def norm(self, module: str, size: int) -> Norm:
        spec = self.norm_spec
        weight = self.vector(f"{module}.weight", size) + spec.weight_offset
        bias = self.vector(f"{module}.bias", size) if spec.bias else None
        return Norm(weight, bias, spec.eps, spec.layer_norm)

    def vector(self, name: str, size: int, part: range | None = None) -> Tensor:
        whole = self.checkpoint.floats(name, size)
        return self.to_device(whole[part.start : part.stop] if part else whole)

    def to_device(self, x: Tensor) -> Tensor:
        """A float32 copy, so that the model does not depend on the checkpoint's files."""
        return x.to(self.ops.device, torch.float32, copy=True).contiguous()

    def _in_dtype(self, weight: Tensor, module: str) -> Tensor:
        converted = weight.to(self.dtype)
        narrowed = torch.finfo(self.dtype).max < torch.finfo(weight.dtype).max
        if narrowed and not all(extreme.isfinite() for extreme in converted.aminmax()):
            stored, wanted = (str(t).removeprefix("torch.") for t in (weight.dtype, self.dtype))
            raise LoadError(
                f"{self.checkpoint.files.path}: {module} has values that are too large for "
                f"{wanted}; pass --dtype {'bfloat16' if wanted == 'float16' else stored}"
            )
        return converted
