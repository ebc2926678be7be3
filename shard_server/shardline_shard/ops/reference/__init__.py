"""Plain torch in float32: slow, readable, and the oracle for the other back ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline_shard.ops.interface import BLOCK_SIZE, Activation, Batch, Heads, Norm, Ops
from shardline_shard.ops.reference.quantize import quantize_groups
from shardline_shard.ops.reference.sample import sample
from shardline_shard.parallel.group import Group
from shardline_shard.sampling import SampleBatch, Samples
from shardline_shard.weights.types import QuantizedWeight, Weight, fuse

M = TypeVar("M")

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}


@dataclass(frozen=True)
class Matrix:
    parts: list[Weight]  # 4-bit codes are kept two to a byte
    bias: Tensor | None


def _pack(weight: Weight, device: torch.device) -> Weight:
    if isinstance(weight, Tensor):
        return weight.to(device, copy=True).contiguous()
    codes = F.pad(weight.codes, (0, weight.shape[1] % 2))
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if weight.bits == 4 else codes
    parts = {
        "codes": codes,
        "scales": weight.scales,
        "zeros": weight.zeros,
        "groups": weight.groups,
    }
    moved: dict[str, Any] = {name: x.to(device, copy=True) for name, x in parts.items()}
    return replace(weight, **moved)


def _rows(weight: Weight, rows: Tensor | slice) -> Tensor:
    if isinstance(weight, Tensor):
        return weight[rows].float()
    codes = weight.codes[rows]
    if weight.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    return QuantizedWeight(
        codes[:, : len(weight.groups)],
        weight.scales[rows],
        weight.zeros[rows],
        weight.groups,
        weight.bits,
        weight.zero_step,
    ).dequantize()


class EagerOps(Ops[M]):
    """All that needs no matrix, which `cuda` also falls back on."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or torch.device("cpu")
        self.fallbacks = set()
        self._products = 0

    @property
    def progress(self) -> int:
        return self._products

    def quantize_groups(
        self, weights: Tensor, importance: Tensor, bits: int, zero_step: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        return quantize_groups(weights.to(self.device), importance.to(self.device), bits, zero_step)

    def kv_pages(self, blocks: int, heads: Heads, dtype: torch.dtype) -> Tensor:
        return torch.empty(
            blocks * BLOCK_SIZE, 2 * heads.kv, heads.size, dtype=dtype, device=self.device
        )

    def record(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        return lambda rows: forward(*(x[:rows].to(self.device) for x in inputs))

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        if delta is not None:
            residual += delta
        x = residual - residual.mean(-1, keepdim=True) if norm.centered else residual
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return x if norm.bias is None else x + norm.bias

    def activate(self, x: Tensor, kind: Activation, gated: bool) -> Tensor:
        if not gated:
            return _ACTIVATIONS[kind](x)
        gate, up = x.chunk(2, dim=-1)
        return _ACTIVATIONS[kind](gate) * up

    def rope(self, qkv: Tensor, heads: Heads, positions: Tensor, table: Tensor) -> None:
        x = qkv.view(len(qkv), -1, heads.size)[:, : heads.query + heads.kv, : table.shape[1]]
        cos, sin = table[positions, None].chunk(2, dim=-1)
        a, b = x.chunk(2, dim=-1)
        x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1))

    def attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        pages: Tensor,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        def slots(seats: Tensor, positions: Tensor) -> Tensor:
            blocks = batch.block_tables[seats, positions // BLOCK_SIZE].long()
            return blocks * BLOCK_SIZE + positions % BLOCK_SIZE

        if rope is not None:
            self.rope(qkv, heads, batch.positions, rope)
        qkv = qkv.view(len(qkv), -1, heads.size)
        limit = torch.finfo(pages.dtype).max
        new = qkv[:, heads.query :].clamp(-limit, limit)
        pages[slots(batch.seats, batch.positions)] = new.to(pages.dtype)

        kv_head = (torch.arange(heads.query, device=self.device) + heads.skipped) // heads.group
        out = qkv.new_empty(len(qkv), heads.query, heads.size)
        for seat in batch.seats.unique():
            rows = batch.seats == seat
            positions = batch.positions[rows]
            context = torch.arange(int(positions[-1]) + 1, device=self.device)
            keys, values = pages[slots(seat, context)].float().chunk(2, dim=1)
            scores = torch.einsum("qhd,khd->hqk", qkv[rows, : heads.query], keys[:, kv_head])
            scores = (scores * scale).masked_fill(context > positions[:, None], -torch.inf)
            out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values[:, kv_head])
        return out.flatten(1)

    def all_reduce(self, x: Tensor, group: Group) -> Tensor:
        group.all_reduce(x)
        return x

    def sample(self, logits: Tensor, batch: SampleBatch) -> Samples:
        return sample(logits.float().cpu(), batch)


class ReferenceOps(EagerOps[Matrix]):
    name = "reference"

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        return Matrix(
            [_pack(part, self.device) for part in fuse(parts)],
            None if bias is None else bias.to(self.device),
        )

    def embed(self, table: Matrix, ids: Tensor, first: int = 0) -> Tensor:
        (weight,) = table.parts
        inside = (ids - first).clamp(0, weight.shape[0] - 1)
        return torch.where((inside == ids - first)[:, None], _rows(weight, inside), 0)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        self._products += 1
        y = torch.cat([x @ _rows(part, slice(None)).T for part in weight.parts], dim=1)
        return y if weight.bias is None else y + weight.bias
