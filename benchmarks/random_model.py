"""A model of any shape with random weights, made on its device."""

from typing import Any

import torch
from torch import Tensor

from shardline_shard.model.builder import Builder
from shardline_shard.model.families import read_spec
from shardline_shard.model.loaded import Model
from shardline_shard.model.share import Share
from shardline_shard.ops.cuda import CudaOps
from shardline_shard.weights.config import Config
from shardline_shard.weights.types import QuantizedWeight, Weight

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


class _RandomCheckpoint:
    """Like a GPTQ one when given `bits`: groups of 128, and a float embedding and head."""

    files = ()

    def __init__(self, ops: CudaOps, bits: Any, group: int) -> None:
        self.dtype, self._device, self._bits, self._group = ops.dtype, ops.device, bits, group

    def has(self, module: str) -> bool:
        return True

    def vector(self, name: str, size: int, part: range | None = None) -> Tensor:
        return torch.ones(len(part or range(size)))

    def matrix(self, module: str, shape: object, rows: range, columns: range, _: bool) -> Weight:
        size, spread = (len(rows), len(columns)), len(columns) ** -0.5
        if not self._bits or "." not in module:
            return torch.randn(size, dtype=self.dtype, device=self._device) * spread
        groups = torch.arange(len(columns)) // self._group
        scales = torch.full((len(rows), int(groups[-1]) + 1), 3 * spread / 2**self._bits)
        codes = torch.randint(1, 2**self._bits, size, dtype=torch.uint8, device=self._device)
        zeros = torch.full(scales.shape, 2 ** (self._bits - 1), dtype=torch.uint8)
        return QuantizedWeight(codes, scales, zeros, groups, self._bits)


def random_model(
    config: dict[str, Any],
    device: torch.device,
    dtype: torch.dtype,
    bits: int | None = None,
    group: int = 128,
) -> Model:
    spec, ops = read_spec(Config(config, "config")), CudaOps(device, dtype)
    checkpoint: Any = _RandomCheckpoint(ops, bits, group)
    decoder = Builder(ops, spec, checkpoint, None, Share.of(spec, 0, (1,))).decoder()
    return Model(decoder, dtype, dtype, f"{bits} bits" if bits else "", 0, (1,), "")
