"""Triton kernels and cuBLAS. Under TRITON_INTERPRET=1 the same code runs on the CPU, slowly."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline_shard.ops.cuda.kernels import attention, quantized, rowwise
from shardline_shard.ops.cuda.packing import Packed
from shardline_shard.ops.interface import Activation, Batch, Heads, Norm
from shardline_shard.ops.reference import EagerOps
from shardline_shard.parallel.group import Group
from shardline_shard.weights.types import Weight, fuse, with_biases


@dataclass(frozen=True)
class Part:
    weight: Tensor | Packed
    bias: Tensor | None


class CudaOps(EagerOps[list[Part]]):
    """Activations are 16-bit, the residual float32. A kernel in `fallbacks` runs as plain torch."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device)
        self.dtype = dtype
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

    def embed(self, table: list[Part], ids: Tensor, first: int = 0) -> Tensor:
        weight = table[0].weight
        inside = (ids - first).clamp(0, weight.shape[0] - 1)
        rows = F.embedding(inside, weight) if isinstance(weight, Tensor) else weight.rows(inside)
        return torch.where((inside == ids - first)[:, None], rows.float(), 0).contiguous()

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

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        if "norm" in self.fallbacks:
            return super().add_norm(residual, delta, norm).to(self.dtype)
        return rowwise.add_norm(residual, delta, norm, self.dtype)

    def activate(self, x: Tensor, kind: Activation, gated: bool) -> Tensor:
        if "activation" in self.fallbacks:
            return super().activate(x.float(), kind, gated).to(self.dtype)
        return rowwise.activate(x, kind, gated)

    def attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        pages: Tensor,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        if "attention" in self.fallbacks:
            return super().attention(qkv.float(), heads, scale, pages, batch, rope).to(self.dtype)
        attention.store(qkv, heads, pages, batch, rope)
        return attention.attend(qkv, heads, scale, pages, batch, self._processors)

    def all_reduce(self, x: Tensor, group: Group) -> Tensor:
        return x if group.size == 1 else super().all_reduce(x.float(), group)
