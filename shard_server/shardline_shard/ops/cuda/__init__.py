"""Triton kernels and cuBLAS. Under TRITON_INTERPRET=1 the same code runs on the CPU, slowly."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.ops.adapters import AdapterTables, LoraTarget
from shardline_shard.ops.cuda.kernels import adapt as adapting
from shardline_shard.ops.cuda.kernels import attention, kv_cache, quantized, rowwise, short_conv
from shardline_shard.ops.cuda.kernels import experts as grouping
from shardline_shard.ops.cuda.packing import Packed, Part, Stack
from shardline_shard.ops.interface import (
    Activation,
    AttentionParams,
    Batch,
    Collectives,
    ConvParams,
    Heads,
    KvCache,
    KvFormat,
    Norm,
    QkNorm,
    Routing,
)
from shardline_shard.ops.reference import EagerOps
from shardline_shard.ops.reference.kv_cache import hadamard_transform
from shardline_shard.weights.types import Weight, fuse, with_biases


class CudaOps(EagerOps[list[Part]]):
    """Activations are 16-bit, the residual float32. A kernel in `fallbacks` runs as plain torch."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device)
        self.dtype = self.adapter_dtype = dtype
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.name = f"cuda/sm_{properties.major}{properties.minor}"
            self._processors: int = properties.multi_processor_count
        else:
            # An H100's when tracing; in the interpreter, so few that small shapes take each path.
            self.name, self._processors = "cuda/interpreter", 132 if device.type == "meta" else 4

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> list[Part]:
        def placed(x: Tensor) -> Tensor:
            return x.to(self.device, self.dtype, copy=True).contiguous()

        return [
            Part(
                placed(weight) if isinstance(weight, Tensor) else Packed.of(weight, self.device),
                None if own is None else placed(own),
            )
            for weight, own in with_biases(fuse(parts), bias)
        ]

    def moe(
        self,
        routing: Routing,
        router: Tensor,
        bias: Tensor | None,
        score_correction_bias: Tensor | None,
        experts: Sequence[tuple[list[Part], list[Part]]],
        activation: Activation,
    ) -> Callable[[Tensor], Tensor]:
        if len({(len(up), len(down)) for up, down in experts}) > 1:
            raise LoadError("on a GPU, a layer's experts must all be quantized alike")
        ups = [Stack.of(parts) for parts in zip(*(up for up, _ in experts), strict=True)]
        down = Stack.of([part for _, (part,) in experts])
        router, bias = router.to(self.device), bias if bias is None else bias.to(self.device)
        numbers = torch.arange(routing.experts, dtype=torch.int32, device=self.device)

        def forward(x: Tensor) -> Tensor:
            if "experts" in self.fallbacks:
                views = [([up[e] for up in ups], [down[e]]) for e in range(routing.experts)]
                return EagerOps.moe(
                    self, routing, router, bias, score_correction_bias, views, activation
                )(x)
            ids, weights = grouping.route(
                F.linear(x.float(), router, bias), routing, score_correction_bias
            )
            ids, order = ids.flatten().sort()
            ends = torch.searchsorted(ids, numbers, right=True, out_int32=True)
            raised = [grouping.grouped(x, up, order, ends) for up in ups]
            y = self.activate(torch.cat(raised, 1) if raised[1:] else raised[0], activation, True)
            y = grouping.grouped(y, down, order, ends, weights)
            return y.view(len(x), routing.top_k, -1).sum(1, dtype=torch.float32)

        return forward

    def allocate_kv_cache(self, blocks: int, heads: Heads, format: KvFormat) -> KvCache:
        cache = super().allocate_kv_cache(blocks, heads, format)
        rotation = cache.hadamard
        return cache if rotation is None else replace(cache, hadamard=rotation.to(self.dtype))

    def embed(self, table: list[Part], ids: Tensor, first: int = 0, scale: float = 1) -> Tensor:
        weight = table[0].weight
        inside = (ids - first).clamp(0, weight.shape[0] - 1)
        rows = F.embedding(inside, weight) if isinstance(weight, Tensor) else weight.rows(inside)
        return torch.where((inside == ids - first)[:, None], rows.float() * scale, 0).contiguous()

    def linear(self, x: Tensor, weight: list[Part]) -> Tensor:
        self._products += 1
        results = [self._product(x, part.weight, part.bias) for part in weight]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def _product(self, x: Tensor, weight: Tensor | Packed, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            return F.linear(x, weight, bias)
        if "linear" not in self.fallbacks:
            return quantized.linear(x, weight, bias, self._processors)
        outputs = weight.shape[0]
        pieces = [slice(at, min(outputs, at + 8192)) for at in range(0, outputs, 8192)]
        y = torch.cat([x.float() @ weight.rows(piece).T for piece in pieces], dim=1)
        return (y if bias is None else y + bias).to(self.dtype)

    def adapt(
        self, y: Tensor, x: Tensor | None, site: LoraTarget, batch: Batch, adapters: AdapterTables
    ) -> None:
        if "adapters" in self.fallbacks:
            return super().adapt(y, x, site, batch, adapters)
        return adapting.adapt(y, x, site, batch, adapters, self._processors)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        if "norm" in self.fallbacks:
            return super().add_norm(residual, delta, norm).to(self.dtype)
        return rowwise.add_norm(residual, delta, norm, self.dtype)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if "norm" in self.fallbacks:
            return super().add_norm(x.float(), None, norm)
        return rowwise.add_norm(x, None, norm, torch.float32)

    def qk_norm(self, qkv: Tensor, heads: Heads, norm: QkNorm, means: Tensor | None) -> None:
        run = super().qk_norm if "norm" in self.fallbacks else rowwise.qk_norm
        run(qkv, heads, norm, means)

    def activate(
        self, x: Tensor, kind: Activation, gated: bool, gain: Tensor | None = None
    ) -> Tensor:
        if "activation" in self.fallbacks:
            return super().activate(x.float(), kind, gated, gain).to(self.dtype)
        return rowwise.activate(x, kind, gated, gain)

    def store_kv(
        self,
        qkv: Tensor,
        params: AttentionParams,
        cache: KvCache,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        if "attention" in self.fallbacks:
            return super().store_kv(qkv.float(), params, cache, batch, rope)
        return kv_cache.store(qkv, params, cache, batch, rope)

    def attend(
        self, queries: Tensor, params: AttentionParams, cache: KvCache, batch: Batch
    ) -> Tensor:
        if "attention" in self.fallbacks:
            return super().attend(queries, params, cache, batch).to(self.dtype)
        out = attention.attend(queries, params, cache, batch, self._processors)
        return hadamard_transform(out, cache)

    def short_conv(self, x: Tensor, params: ConvParams, states: Tensor, batch: Batch) -> Tensor:
        if "short_conv" in self.fallbacks:
            return super().short_conv(x, params, states, batch).to(self.dtype)
        return short_conv.short_conv(x, params, states, batch)

    def all_reduce(self, x: Tensor, group: Collectives, exact: bool = False) -> Tensor:
        return x if group.size == 1 else super().all_reduce(x.float(), group, exact)
