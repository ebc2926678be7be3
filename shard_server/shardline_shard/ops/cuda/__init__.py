"""The `cuda` back end: Triton kernels and cuBLAS.

Under TRITON_INTERPRET=1 the same code runs on the CPU, slowly.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.ops.adapters import AdapterTables, LoraTarget
from shardline_shard.ops.cuda.all_reduce import all_reduce
from shardline_shard.ops.cuda.kernels import (
    attention,
    kv_cache,
    lora,
    moe,
    quantized,
    rowwise,
    short_conv,
)
from shardline_shard.ops.cuda.packing import Packed, Part, StackedExperts
from shardline_shard.ops.cuda.progress import Progress
from shardline_shard.ops.interface import (
    Activation,
    AttentionParams,
    Batch,
    Collectives,
    ConvParams,
    CudaSettings,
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
    """Activations are 16-bit, and the residual is float32.

    An operation whose name is in `fallbacks` runs in plain torch in place of its kernel. The
    kernels never read a result on the host, so a CUDA graph can capture them. The fallbacks for
    "attention", "experts", "adapters" and "short_conv" do, and cannot be captured.
    """

    def __init__(
        self, device: torch.device, dtype: torch.dtype, settings: CudaSettings | None = None
    ) -> None:
        super().__init__(device)
        self.settings = settings or CudaSettings()
        self.device_progress = Progress(device)
        if not self.settings.graphs:
            self.fallbacks.add("graphs")
        self.dtype = self.adapter_dtype = dtype
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.name = f"cuda/sm_{properties.major}{properties.minor}"
            self._num_sms: int = properties.multi_processor_count
        else:
            # Tracing on the meta device assumes an H100. The interpreter gets so few SMs that small
            # test shapes reach both the split and the unsplit kernels.
            self.name, self._num_sms = "cuda/interpreter", 132 if device.type == "meta" else 4

    @property
    def progress(self) -> int:
        return self.device_progress.count

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> list[Part]:
        def to_device(x: Tensor) -> Tensor:
            return x.to(self.device, self.dtype, copy=True).contiguous()

        return [
            Part(
                to_device(weight) if isinstance(weight, Tensor) else Packed.of(weight, self.device),
                None if part_bias is None else to_device(part_bias),
            )
            for weight, part_bias in with_biases(fuse(parts), bias)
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
        ups = [StackedExperts.of(parts) for parts in zip(*(up for up, _ in experts), strict=True)]
        down = StackedExperts.of([part for _, (part,) in experts])
        router, bias = router.to(self.device), bias if bias is None else bias.to(self.device)
        expert_ids = torch.arange(routing.experts, dtype=torch.int32, device=self.device)

        def forward(x: Tensor) -> Tensor:
            if "experts" in self.fallbacks:
                views = [([up[e] for up in ups], [down[e]]) for e in range(routing.experts)]
                return EagerOps.moe(
                    self, routing, router, bias, score_correction_bias, views, activation
                )(x)
            ids, weights = moe.route(
                F.linear(x.float(), router, bias), routing, score_correction_bias
            )
            # Sorts the (token, choice) pairs by expert, so that one launch serves all experts.
            ids, order = ids.flatten().sort()
            ends = torch.searchsorted(ids, expert_ids, right=True, out_int32=True)
            hidden = [moe.grouped_matmul(x, up, order, ends) for up in ups]
            y = self.activate(torch.cat(hidden, 1) if hidden[1:] else hidden[0], activation, True)
            y = moe.grouped_matmul(y, down, order, ends, weights)
            return y.view(len(x), routing.top_k, -1).sum(1, dtype=torch.float32)

        return forward

    def allocate_kv_cache(self, blocks: int, heads: Heads, format: KvFormat) -> KvCache:
        cache = super().allocate_kv_cache(blocks, heads, format)
        hadamard = cache.hadamard
        return cache if hadamard is None else replace(cache, hadamard=hadamard.to(self.dtype))

    def embed(self, table: list[Part], ids: Tensor, first: int = 0, scale: float = 1) -> Tensor:
        weight = table[0].weight
        inside = (ids - first).clamp(0, weight.shape[0] - 1)
        rows = F.embedding(inside, weight) if isinstance(weight, Tensor) else weight.rows(inside)
        return torch.where((inside == ids - first)[:, None], rows.float() * scale, 0).contiguous()

    def linear(self, x: Tensor, weight: list[Part]) -> Tensor:
        self.device_progress.tick()
        results = [self._matmul(x, part.weight, part.bias) for part in weight]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def _matmul(self, x: Tensor, weight: Tensor | Packed, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            return F.linear(x, weight, bias)
        if "linear" not in self.fallbacks:
            return quantized.linear(x, weight, bias, self._num_sms)
        # The fallback dequantizes a slice at a time, to bound its memory.
        outputs = weight.shape[0]
        slices = [slice(at, min(outputs, at + 8192)) for at in range(0, outputs, 8192)]
        y = torch.cat([x.float() @ weight.rows(rows).T for rows in slices], dim=1)
        return (y if bias is None else y + bias).to(self.dtype)

    def apply_adapters(
        self, y: Tensor, x: Tensor | None, target: LoraTarget, batch: Batch, adapters: AdapterTables
    ) -> None:
        if "adapters" in self.fallbacks:
            return super().apply_adapters(y, x, target, batch, adapters)
        return lora.apply_adapters(y, x, target, batch, adapters, self._num_sms)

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
        out = attention.attend(queries, params, cache, batch, self._num_sms)
        return hadamard_transform(out, cache)

    def short_conv(self, x: Tensor, params: ConvParams, states: Tensor, batch: Batch) -> Tensor:
        if "short_conv" in self.fallbacks:
            return super().short_conv(x, params, states, batch).to(self.dtype)
        return short_conv.short_conv(x, params, states, batch)

    def all_reduce(self, x: Tensor, group: Collectives, exact: bool = False) -> Tensor:
        return all_reduce(x, group, exact)
