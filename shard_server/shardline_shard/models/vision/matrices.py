"""Packs a tower's matrices, in the form that is fastest for many rows."""

from typing import Any

import torch

from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.projection import Projection, WeightSlice


def is_exact(loader: LayerLoader) -> bool:
    """float32 is chosen for its precision, so the tower then gives none of it up for speed."""
    return loader.dtype == torch.float32 and not loader.quantizer


def pack(loader: LayerLoader, projection: Projection) -> Any:
    """Any --quantize gives 8 bits, since int4 would need images to calibrate on."""
    parts = projection.slices
    if is_exact(loader) or any(loader.checkpoint.is_quantized(part.module) for part in parts):
        return loader.matrix(projection)
    weight = torch.cat([loader.floats(part) for part in parts])
    int8 = bool(loader.quantizer) and not projection.keeps_floats
    return loader.ops.encoder_matrix(weight, loader.bias(projection), int8)


def load_matrix(loader: LayerLoader, module: str, outputs: int, inputs: int, bias: bool) -> Any:
    """For the matmuls before and after the blocks, which are too cheap to be worth quantizing."""
    whole = WeightSlice.of(module, outputs, inputs)
    return pack(loader, Projection([whole], bias, "replicated", keeps_floats=True))
