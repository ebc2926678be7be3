"""Quantizes a float weight while loading."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.ops.interface import Ops
from shardline_shard.weights.types import QuantizedWeight

# A group also stores a 16-bit scale and an 8-bit zero point: 4.75 and 8.375 bits a weight. With
# 4-bit codes, the zero point's other four bits are a fraction.
_GROUP_SIZE = {4: 32, 8: 64}
_ZERO_STEP = {4: 1 / 16, 8: 1.0}
_WEIGHTS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 25}  # bounds the float32 copy


def quantize(
    ops: Ops[Any], weight: Tensor, bits: Literal[4, 8], importance: Tensor | None = None
) -> QuantizedWeight:
    """`importance` [inputs] is what an error in each input's weights costs."""
    (outputs, inputs), size = weight.shape, _GROUP_SIZE[bits]
    count, padding = -(-inputs // size), -inputs % size
    cost = torch.ones(inputs) if importance is None else importance
    cost = pad(cost, (0, padding)).view(count, size)
    codes = torch.empty(outputs, count * size, dtype=torch.uint8)
    scales = torch.empty(outputs, count)
    zeros = torch.empty(outputs, count, dtype=torch.uint8)
    step = max(1, _WEIGHTS_AT_ONCE[ops.device.type] // inputs)
    for row in range(0, outputs, step):
        rows = weight[row : row + step].to(ops.device).float()
        groups = (pad(rows, (0, padding)) if padding else rows).contiguous().view(-1, size)
        results = ops.quantize_groups(groups, cost, bits, _ZERO_STEP[bits])
        for whole, part in zip((codes, scales, zeros), results, strict=True):
            whole[row : row + step] = part.view(len(rows), -1)
    return QuantizedWeight(
        codes[:, :inputs], scales, zeros, torch.arange(inputs) // size, bits, _ZERO_STEP[bits]
    )
