"""The `cuda` back end: Triton kernels and cuBLAS.

Under TRITON_INTERPRET=1 the same code runs on the CPU, slowly.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.ops.adapters import AdapterTables, LoraTarget
from shardline_shard.ops.cuda.attention_tuner import AttentionTuner
from shardline_shard.ops.cuda.kernels import (
    attention,
    full_attention,
    head_linear,
    kv_cache,
    lora,
    matmul,
    moe,
    rotate,
    rowwise,
    scan,
    short_conv,
)
from shardline_shard.ops.cuda.matmuls import in_plain_torch
from shardline_shard.ops.cuda.packing import CudaWeight, Fp8Matrix, Packed, Part, StackedExperts
from shardline_shard.ops.cuda.progress import Progress
from shardline_shard.ops.cuda.tuner import Tuner
from shardline_shard.ops.interface import (
    Activation,
    AttentionParams,
    Batch,
    Collectives,
    ConvParams,
    CudaSettings,
    Experts,
    Heads,
    KvCache,
    KvFormat,
    Norm,
    QkNorm,
    Router,
    ScanParams,
)
from shardline_shard.ops.reference import EagerOps
from shardline_shard.ops.reference.kv_cache import hadamard_transform
from shardline_shard.weights import rotated
from shardline_shard.weights.types import Weight, fuse, with_biases


class CudaOps(EagerOps[list[Part]]):
    """Activations are 16-bit, and the residual is float32.

    An operation whose name is in `fallbacks` runs in plain torch in place of its kernel. The
    kernels never read a result on the host, so a CUDA graph can capture them. The fallbacks for
    "attention", "full_attention", "experts", "adapters", "short_conv" and "scan" do, and cannot be
    captured.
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
        self.tuner = Tuner(device, self._num_sms, self.settings.deterministic, self.kernel_choices)
        self.attention_tuner = AttentionTuner(device, self._attend_in_triton, self.kernel_choices)

    @property
    def progress(self) -> int:
        return self.device_progress.count

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> list[Part]:
        def to_device(x: Tensor) -> Tensor:
            return x.to(self.device, self.dtype, copy=True).contiguous()

        def packed(weight: Weight) -> CudaWeight:
            if isinstance(weight, Tensor):
                return to_device(weight)
            as_fp8 = self.settings.fp8_activations and Fp8Matrix.of(weight, self.device, self.dtype)
            return as_fp8 or Packed.of(weight, self.device, self.dtype)

        return [
            Part(packed(weight), None if part_bias is None else to_device(part_bias))
            for weight, part_bias in with_biases(fuse(parts), bias)
        ]

    def rotated_matrix(self, weight: rotated.RotatedWeight, bias: Tensor | None) -> list[Part]:
        (part,) = self.matrix([weight.after_rotation()], bias)
        return [replace(part, gain=weight.gain.to(self.device, copy=True))]

    def moe(
        self,
        router: Router,
        experts: Sequence[tuple[list[Part], list[Part]]],
        activation: Activation,
        gated: bool = True,
    ) -> Experts:
        if len({(len(up), len(down)) for up, down in experts}) > 1:
            raise LoadError("on a GPU, a layer's experts must all be quantized alike")
        ups = [StackedExperts.of(parts) for parts in zip(*(up for up, _ in experts), strict=True)]
        down = StackedExperts.of([part for _, (part,) in experts])
        routing = router.routing
        expert_ids = torch.arange(routing.experts, dtype=torch.int32, device=self.device)

        def forward(x: Tensor, router_input: Tensor) -> Tensor:
            if "experts" in self.fallbacks:
                views = [([up[e] for up in ups], [down[e]]) for e in range(routing.experts)]
                return EagerOps.moe(self, router, views, activation, gated)(x, router_input)
            if self.settings.deterministic:
                logits = moe.router_logits(router_input, router.weight, router.bias)
            else:
                logits = F.linear(router_input.float(), router.weight, router.bias)
            ids, weights = moe.route(logits, router)
            # Sorts the (token, choice) pairs by expert, so that one launch serves all experts.
            sorted_ids, order = ids.flatten().sort()
            ends = torch.searchsorted(sorted_ids, expert_ids, right=True, out_int32=True)

            def multiply(x: Tensor, matrix: StackedExperts, scales: Tensor | None = None) -> Tensor:
                x = x if matrix.gain is None else rotate.rotate(x, matrix.gain, ids.flatten())
                return moe.grouped_matmul(x, matrix, order, ends, scales)

            hidden = [multiply(x, up) for up in ups]
            y = self.activate(torch.cat(hidden, 1) if hidden[1:] else hidden[0], activation, gated)
            y = multiply(y, down, weights)
            by_choice = y.view(len(x), routing.top_k, -1).transpose(0, 1)
            return matmul.sum_partials(by_choice, None, torch.float32)

        return forward

    def head_matrices(self, weights: Tensor) -> Tensor:
        return super().head_matrices(weights.to(self.dtype))

    def kv_cache_in(self, memory: Tensor, heads: Heads, format: KvFormat) -> KvCache:
        cache = super().kv_cache_in(memory, heads, format)
        hadamard = cache.hadamard
        return cache if hadamard is None else replace(cache, hadamard=hadamard.to(self.dtype))

    def end_warm_up(self) -> None:
        self.tuner.min_weights = math.inf  # an X-LoRA brings matrices of its own

    def embed(self, table: list[Part], ids: Tensor, first: int = 0, scale: float = 1) -> Tensor:
        weight = table[0].weight
        inside = (ids - first).clamp(0, weight.shape[0] - 1)
        rows = F.embedding(inside, weight) if isinstance(weight, Tensor) else weight.rows(inside)
        return torch.where((inside == ids - first)[:, None], rows.float() * scale, 0).contiguous()

    def linear(self, x: Tensor, weight: list[Part]) -> Tensor:
        return self._linear(x, weight, self.dtype)

    def logits(self, x: Tensor, weight: list[Part]) -> Tensor:
        return self._linear(x, weight, torch.float32)

    def _linear(self, x: Tensor, weight: list[Part], dtype: torch.dtype) -> Tensor:
        self.device_progress.tick()
        x, gain = x.contiguous(), weight[0].gain
        if gain is not None and "linear" in self.fallbacks:
            x = rotated.rotate(x * gain)
        elif gain is not None:
            x = rotate.rotate(x, gain)
        results = [self._matmul(x, part.weight, part.bias, dtype) for part in weight]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def _matmul(
        self, x: Tensor, weight: CudaWeight, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if "linear" not in self.fallbacks:
            return self.tuner.choose(x, weight, bias, dtype)(x, weight, bias, dtype)
        if isinstance(weight, Tensor):
            return F.linear(x, weight, bias).to(dtype)
        return in_plain_torch(x, weight, bias, dtype)

    def head_linear(
        self, x: Tensor, weights: Tensor, kept: int = 0, appended: Tensor | None = None
    ) -> Tensor:
        run = super().head_linear if "head_linear" in self.fallbacks else head_linear.head_linear
        return run(x, weights, kept, appended)

    def as_activations(self, residual: Tensor) -> Tensor:
        return residual.to(self.dtype)

    def apply_adapters(
        self, y: Tensor, x: Tensor | None, target: LoraTarget, batch: Batch, adapters: AdapterTables
    ) -> None:
        if "adapters" in self.fallbacks:
            return super().apply_adapters(y, x, target, batch, adapters)
        return lora.apply_adapters(
            y, x, target, batch, adapters, self._num_sms, self.settings.deterministic
        )

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        if "norm" in self.fallbacks:
            return super().add_norm(residual, delta, norm).to(self.dtype)
        return rowwise.add_norm(residual, delta, norm, self.dtype)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if "norm" in self.fallbacks:
            return super().add_norm(x.float(), None, norm)
        return rowwise.add_norm(x, None, norm, torch.float32)

    def put_rows(self, x: Tensor, source: Tensor, index: Tensor, add: bool = False) -> Tensor:
        if "put_rows" in self.fallbacks:
            return super().put_rows(x, source, index, add)
        assert x.is_contiguous() and index.is_contiguous() and source.stride(1) == 1
        rowwise.put_rows(x, source, index, add)
        return x

    def mean_squares(self, qkv: Tensor, heads: Heads, widths: tuple[int, int]) -> Tensor:
        run = super().mean_squares if "norm" in self.fallbacks else rowwise.mean_squares
        return run(qkv, heads, widths)

    def qk_norm(self, qkv: Tensor, heads: Heads, norm: QkNorm, means: Tensor | None) -> None:
        run = super().qk_norm if "norm" in self.fallbacks else rowwise.qk_norm
        run(qkv, heads, norm, means)

    def activate(
        self, x: Tensor, kind: Activation, gated: bool, gain: Tensor | None = None
    ) -> Tensor:
        if "activation" in self.fallbacks:
            return super().activate(x.float(), kind, gated, gain).to(self.dtype)
        x, up = x.chunk(2, 1) if gated else (x, None)
        return rowwise.activate(x, kind, up, gain)

    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        if "activation" in self.fallbacks:
            return super().gate(x.float(), gate.float(), kind).to(self.dtype)
        return rowwise.activate(gate, kind, x, None)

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
        return kv_cache.store(qkv, params, cache, batch, rope, self._hadamard_transform)

    def attend(
        self, queries: Tensor, params: AttentionParams, cache: KvCache, batch: Batch
    ) -> Tensor:
        if "attention" in self.fallbacks:
            return super().attend(queries, params, cache, batch).to(self.dtype)
        attend = self.attention_tuner.choose(params, cache.format, batch)
        return attend(queries, params, cache, batch)

    def _attend_in_triton(
        self, queries: Tensor, params: AttentionParams, cache: KvCache, batch: Batch
    ) -> Tensor:
        deterministic = self.settings.deterministic
        out = attention.attend(queries, params, cache, batch, self._num_sms, deterministic)
        return self._hadamard_transform(out, cache)

    def _hadamard_transform(self, x: Tensor, cache: KvCache) -> Tensor:
        if cache.hadamard is None or not self.settings.deterministic:
            return hadamard_transform(x, cache)
        heads = x.reshape(-1, len(cache.hadamard))  # the matrix is its own transpose
        tiling = matmul.Tiling(rows=64, outputs=64, inputs=64, warps=4, stages=2)
        return matmul.matmul(heads, cache.hadamard, None, x.dtype, tiling).view(x.shape)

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
        if "full_attention" in self.fallbacks:
            return super().full_attention(qkv, heads, scale, segments, rope, bias)
        if rope is not None:
            kv_cache.apply_rope(qkv, heads, rope.contiguous())
        bias = None if bias is None else bias.contiguous()
        return full_attention.full_attention(qkv, heads, scale, segments.contiguous(), bias)

    def short_conv(self, x: Tensor, params: ConvParams, states: Tensor, batch: Batch) -> Tensor:
        if "short_conv" in self.fallbacks:
            return super().short_conv(x, params, states, batch).to(self.dtype)
        return short_conv.short_conv(x, params, states, batch)

    def scan(
        self, qkv: Tensor, gates: Tensor, params: ScanParams, states: Tensor, batch: Batch
    ) -> Tensor:
        if "scan" in self.fallbacks:
            return super().scan(qkv, gates, params, states, batch).to(self.dtype)
        return scan.scan(qkv, gates, params, states, batch)

    def all_reduce(self, x: Tensor, group: Collectives, exact: bool = False) -> Tensor:
        """The sum has x's type, as with one shard, whatever --reduce-dtype is, unless `exact`."""
        if group.size > 1:
            x = (x.float() if exact else x).contiguous()
            group.all_reduce(x, exact)
        return x
