"""The `reference` back end: plain torch in float32. It is slow, and the tests check the other back
ends against it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline_shard.ops.adapters import AdapterTables, LoraTarget
from shardline_shard.ops.interface import (
    Activation,
    AttentionParams,
    Batch,
    Collectives,
    ConvParams,
    Experts,
    Heads,
    KvCache,
    KvFormat,
    Norm,
    Ops,
    QkNorm,
    Router,
    ScanParams,
)
from shardline_shard.ops.quantize import quantize_groups
from shardline_shard.ops.reference import kv_cache
from shardline_shard.ops.reference.adapters import apply_adapters
from shardline_shard.ops.reference.full_attention import full_attention
from shardline_shard.ops.reference.quantize import quantize_rows
from shardline_shard.ops.reference.sample import sample
from shardline_shard.ops.reference.scan import scan
from shardline_shard.ops.reference.short_conv import short_conv
from shardline_shard.ops.sampling import SampleBatch, Samples
from shardline_shard.weights.rotated import RotatedWeight, rotate
from shardline_shard.weights.types import Weight, fuse

M = TypeVar("M")

_MAX_QUERIES = 128  # attention takes this many rows at a time, which bounds its scores' memory

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "clamped_silu": lambda x: x.clamp(max=7) * (1.702 * x.clamp(max=7)).sigmoid(),
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class Matrix:
    """Weights that share their input, with their outputs side by side."""

    parts: list[Weight]  # as `_pack` leaves them
    bias: Tensor | None
    gain: Tensor | None = field(default=None, kw_only=True)  # of a RotatedWeight


def _pack(weight: Weight, device: torch.device) -> Weight:
    """Copies a weight to the device, with 4-bit codes packed two to a byte."""
    if isinstance(weight, Tensor):
        return weight.to(device, copy=True).contiguous()
    codes = F.pad(weight.codes, (0, weight.shape[1] % 2))
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if weight.bits == 4 else codes
    tensors = {
        "codes": codes,
        "scales": weight.scales,
        "zeros": weight.zeros,
        "groups": weight.groups,
    }
    moved: dict[str, Any] = {name: x.to(device, copy=True) for name, x in tensors.items()}
    return replace(weight, **moved, super_scales=None, tensor_scales=None)


def _float_rows(weight: Weight, rows: Tensor | slice) -> Tensor:
    """Unpacks and dequantizes some rows of a weight that `_pack` made."""
    if isinstance(weight, Tensor):
        return weight[rows].float()
    selected = weight[rows]
    codes = selected.codes
    if weight.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    return replace(selected, codes=codes[:, : len(weight.groups)]).dequantize()


class EagerOps(Ops[M]):
    """Every operation that does not depend on how matrices are packed, in plain torch.

    A subclass chooses the packed type `M`, and adds `matrix`, `embed` and `linear`. `CudaOps` also
    falls back on these methods when one of its kernels fails the self-check. Nothing is recorded:
    `record` gives a function that runs the forward pass again.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or torch.device("cpu")
        self.fallbacks, self.kernel_choices = set(), {}
        self._matmul_count = 0

    @property
    def progress(self) -> int:
        return self._matmul_count

    def quantize_rows(self, weights: Tensor, smoothing: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return quantize_rows(weights, smoothing)

    def encoder_matrix(self, weight: Tensor, bias: Tensor | None, int8: bool = False) -> M:
        return self.matrix([quantize_groups(weight, self.device) if int8 else weight], bias)

    def head_matrices(self, weights: Tensor) -> Tensor:
        return weights.to(self.device, copy=True).contiguous()

    def moe(
        self,
        router: Router,
        experts: Sequence[tuple[M, M]],
        activation: Activation,
        gated: bool = True,
    ) -> Experts:
        def forward(x: Tensor, router_input: Tensor) -> Tensor:
            logits = F.linear(router_input.float(), router.weight, router.bias)
            ids, weights = self.route(logits, router)
            out = torch.zeros_like(x, dtype=torch.float32)
            for expert in ids.unique().tolist():
                (up, down), (rows, choices) = experts[expert], torch.where(ids == expert)
                y = self.linear(self.activate(self.linear(x[rows], up), activation, gated), down)
                out[rows] += y * weights[rows, choices, None]
            return out

        return forward

    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """Gives each row's experts and their weights, both [rows, top_k]."""
        routing, correction = router.routing, router.score_correction_bias
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
        corrected = scores if correction is None else scores + correction
        if routing.top_groups < routing.groups:
            groups = corrected.unflatten(1, (routing.groups, -1))
            totals = groups.topk(2).values.sum(2)
            worst = totals.topk(routing.groups - routing.top_groups, largest=False).indices
            dropped = torch.zeros_like(totals).scatter_(1, worst, -torch.inf)
            corrected = (groups + dropped[..., None]).flatten(1)
        ids = corrected.topk(routing.top_k).indices
        weights = scores.gather(1, ids)
        weights = weights / weights.sum(-1, keepdim=True) if routing.renormalize else weights
        return ids, weights if router.scales is None else weights * router.scales[ids]

    def kv_cache_in(self, memory: Tensor, heads: Heads, format: KvFormat) -> KvCache:
        return kv_cache.cache_in(memory, heads, format)

    def record(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        return lambda rows: forward(*(x[:rows].to(self.device) for x in inputs))

    def head_linear(
        self, x: Tensor, weights: Tensor, kept: int = 0, appended: Tensor | None = None
    ) -> Tensor:
        x = x.view(len(x), len(weights), -1)
        y = torch.einsum("rhi,hoi->rho", x[..., kept:], weights.to(x.dtype))
        y = torch.cat([x[..., :kept], y], 2).flatten(1)
        return y if appended is None else torch.cat([y, appended], 1)

    def apply_adapters(
        self, y: Tensor, x: Tensor | None, target: LoraTarget, batch: Batch, adapters: AdapterTables
    ) -> None:
        apply_adapters(y, x, target, batch.slots, adapters)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        if delta is not None:
            residual += delta
        x = residual - residual.mean(-1, keepdim=True) if norm.layer_norm else residual
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return x if norm.bias is None else x + norm.bias

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x.add_(y)

    def put_rows(self, x: Tensor, source: Tensor, index: Tensor, add: bool = False) -> Tensor:
        rows = source[index.clamp(min=0)]
        return x.copy_(torch.where(index[:, None] >= 0, x + rows if add else rows, x))

    def clamp(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return x.copy_(x.clamp(low, high))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        return x * _ACTIVATIONS[kind](gate)

    def activate(
        self, x: Tensor, kind: Activation, gated: bool, gain: Tensor | None = None
    ) -> Tensor:
        if gated:
            x, up = x.chunk(2, dim=-1)
            x = _ACTIVATIONS[kind](x) * (up.clamp(-7, 7) + 1 if kind == "clamped_silu" else up)
        else:
            x = _ACTIVATIONS[kind](x)
        return x if gain is None else x * gain

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.copy_((x.float() / cap).tanh() * cap)

    def mean_squares(self, qkv: Tensor, heads: Heads, widths: tuple[int, int]) -> Tensor:
        sums = qkv.view(len(qkv), -1, heads.size).float().square().sum(-1)
        # If an earlier shard also holds the first KV head, that shard counts it.
        keys = sums[:, heads.query + bool(heads.skipped) : heads.query + heads.kv]
        return torch.stack([sums[:, : heads.query].sum(1) / widths[0], keys.sum(1) / widths[1]], 1)

    def qk_norm(self, qkv: Tensor, heads: Heads, norm: QkNorm, means: Tensor | None) -> None:
        x = qkv[:, : len(norm.weight)].view(len(qkv), -1, heads.size)
        if means is None:
            means = x.float().square().mean(-1)
        else:
            means = torch.cat(
                [means[:, :1].expand(-1, heads.query), means[:, 1:].expand(-1, heads.kv)], 1
            )
        x.copy_(x * torch.rsqrt(means[..., None] + norm.eps) * norm.weight.view(-1, heads.size))

    def rope(self, qkv: Tensor, heads: Heads, positions: Tensor | None, table: Tensor) -> None:
        """Rotates queries and keys in place. Dimensions past the table's width stay as they are.

        Without `positions`, the table has a row for each row of `qkv`.
        """
        x = qkv.view(len(qkv), -1, heads.size)[:, : heads.query + heads.kv, : table.shape[1]]
        cos, sin = (table if positions is None else table[positions])[:, None].chunk(2, dim=-1)
        a, b = x.chunk(2, dim=-1)
        x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1))

    def store_kv(
        self,
        qkv: Tensor,
        params: AttentionParams,
        cache: KvCache,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        heads = params.heads
        if rope is not None:
            self.rope(qkv, heads, batch.rope_indices, rope)
        qkv = kv_cache.hadamard_transform(qkv, cache)
        if params.stores_kv:
            keys_and_values = qkv.view(len(qkv), -1, heads.size)[:, heads.query :]
            indices = kv_cache.cache_indices(batch.block_tables, batch.slots, batch.positions)
            kv_cache.write(cache, indices, keys_and_values, params.kv_scales)
        return qkv

    def attend(
        self, queries: Tensor, params: AttentionParams, cache: KvCache, batch: Batch
    ) -> Tensor:
        heads, window = params.heads, params.window or 2**31 - 1
        queries = queries.view(len(queries), -1, heads.size)[:, : heads.query]
        kv_head = (
            torch.arange(heads.query, device=self.device) + heads.skipped
        ) // heads.queries_per_kv
        out = queries.new_empty(len(queries), heads.query, heads.value_size)
        sequences = [(batch.slots == slot).nonzero()[:, 0] for slot in batch.slots.unique()]
        for rows in [part for whole in sequences for part in whole.split(_MAX_QUERIES)]:
            slot = batch.slots[rows[0]]
            positions, last_keys = batch.positions[rows], batch.last_keys(params)[rows]
            first = max(0, int(positions[0]) + 1 - window)
            context = torch.arange(first, int(last_keys[-1]) + 1, device=self.device)
            indices = kv_cache.cache_indices(batch.block_tables, slot, context)
            stored = kv_cache.read(cache, indices, params.kv_scales)
            keys, values = stored[:, : heads.kv], stored[:, -heads.kv :, -heads.value_size :]
            scores = torch.einsum("qhd,khd->hqk", queries[rows], keys[:, kv_head])
            scores, distance = scores * params.scale, positions[:, None] - context
            if params.boost:
                scores *= 1 + params.boost * (positions // params.boost_period).log1p()[:, None]
            if params.cap:
                scores = (scores / params.cap).tanh() * params.cap
            if params.slopes is not None:
                scores -= params.slopes[:, None, None] * distance
            hidden = (context > last_keys[:, None]) | (distance >= window)
            scores = scores.masked_fill(hidden, -torch.inf)
            weights = scores.softmax(-1)
            if params.sinks is not None:
                # The same as a softmax with the sink as one more score.
                weights *= (scores.logsumexp(-1) - params.sinks[:, None]).sigmoid()[..., None]
            out[rows] = torch.einsum("hqk,khd->qhd", weights, values[:, kv_head])
        return kv_cache.hadamard_transform(out.flatten(1), cache)

    def full_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        segments: Tensor,
        rope: Tensor | None = None,
        bias: Tensor | None = None,
        exact: bool = True,
    ) -> Tensor:
        if rope is not None:
            self.rope(qkv, heads, None, rope)
        return full_attention(qkv.float(), heads, scale, segments, bias).to(qkv.dtype)

    def short_conv(self, x: Tensor, params: ConvParams, states: Tensor, batch: Batch) -> Tensor:
        return short_conv(x, params, states, batch)

    def scan(
        self, qkv: Tensor, gates: Tensor, params: ScanParams, states: Tensor, batch: Batch
    ) -> Tensor:
        return scan(qkv, gates, params, states, batch)

    def all_reduce(self, x: Tensor, group: Collectives, exact: bool = False) -> Tensor:
        group.all_reduce(x, exact)
        return x

    def sample(self, logits: Tensor, batch: SampleBatch) -> Samples:
        return sample(logits.float().cpu(), batch)


class ReferenceOps(EagerOps[Matrix]):
    """Dequantizes a weight at every matmul, so that quantized models stay small in memory."""

    name = "reference"

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        return Matrix(
            [_pack(part, self.device) for part in fuse(parts)],
            None if bias is None else bias.to(self.device),
        )

    def rotated_matrix(self, weight: RotatedWeight, bias: Tensor | None) -> Matrix:
        matrix = self.matrix([weight.after_rotation()], bias)
        return replace(matrix, gain=weight.gain.to(self.device, copy=True))

    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1) -> Tensor:
        (weight,) = table.parts
        inside = (ids - first).clamp(0, weight.shape[0] - 1)
        return torch.where((inside == ids - first)[:, None], _float_rows(weight, inside) * scale, 0)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        self._matmul_count += 1
        x = x if weight.gain is None else rotate(x * weight.gain)
        y = torch.cat([x @ _float_rows(part, slice(None)).T for part in weight.parts], dim=1)
        return y if weight.bias is None else y + weight.bias
