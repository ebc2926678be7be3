"""What `--quantize` does to the float weights that a LayerLoader reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline_shard.layers.projection import Projection, WeightSlice
from shardline_shard.ops.interface import Ops
from shardline_shard.ops.quantize import quantize_groups, quantize_q6_k, quantize_rotated
from shardline_shard.weights.cache import Tensors, WeightCache
from shardline_shard.weights.rotated import RotatedWeight
from shardline_shard.weights.types import QuantizedWeight


@dataclass(frozen=True)
class Quantizer:
    """Each method takes a function that reads the weights, as the cache may make that needless."""

    ops: Ops[Any]
    threads: int
    # For int4: by a projection's name, the usual size of each of its inputs, over all shards.
    input_rms: Callable[[str], Tensor] | None
    # Only for a float checkpoint. A quantized one has just a few float matrices left to do.
    cache: WeightCache | None

    def rotated(self, projection: Projection, read: Callable[[], list[Tensor]]) -> RotatedWeight:
        def compute() -> Tensors:
            assert self.input_rms
            columns = projection.slices[0].columns
            rms = self.input_rms(projection.name)[columns.start : columns.stop]
            return vars(quantize_rotated(self.ops, read(), rms))

        return RotatedWeight(**self._cached(projection.name, compute))

    def in_groups(self, part: WeightSlice, read: Callable[[], Tensor]) -> QuantizedWeight:
        """For int8, and for int4's embedding and head, on which its accuracy depends much.

        Those get 6 bits on a CPU. A GPU would store such codes in a byte anyway.
        """
        six_bits = self.input_rms is not None and self.ops.device.type == "cpu"
        quantize = quantize_q6_k if six_bits else quantize_groups

        def compute() -> Tensors:
            fields = vars(quantize(read(), self.ops.device, self.threads))
            return {name: x for name, x in fields.items() if isinstance(x, torch.Tensor)}

        name = f"{part.module}{part.expert or ''} from {int(part.rows[0])}"
        fields: dict[str, Any] = self._cached(name, compute)
        return QuantizedWeight(**fields, bits=8, used_bits=6 if six_bits else None)

    def _cached(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        return self.cache.get(name, compute) if self.cache else compute()
