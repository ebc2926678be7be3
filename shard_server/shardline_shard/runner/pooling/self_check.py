"""Compares the GPU kernels that an encoder uses with plain torch, on its own weights."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardline_shard.models.pooling.encoder import Encoder
from shardline_shard.runner.self_check import run_checks


def check_encoder(encoder: Encoder, strict: bool) -> None:
    """As `self_check` does for a decoder."""
    ops, block, heads = encoder.ops, encoder.blocks[0], encoder.heads
    width = encoder.spec.hidden_size
    lengths = torch.tensor([1, 19, 33, 65, 300] if ops.device.type == "cuda" else [2, 5])

    def random(*shape: int) -> Tensor:
        return torch.randn(shape).to(ops.device, ops.dtype)

    def norm() -> Iterator[Tensor]:
        yield ops.norm(random(3, width).float(), block.output_norm)

    def activation() -> Iterator[Tensor]:
        yield ops.activate(random(3, 1031), encoder.spec.activation, gated=False)

    def linear() -> Iterator[Tensor]:
        for rows in lengths.tolist():
            yield ops.linear(random(rows, width), block.qkv)
            yield ops.linear(random(rows, heads.query * heads.size), block.out)
            yield (up := ops.linear(random(rows, width), block.up))
            yield ops.linear(random(*up.shape), block.down)

    def put_rows() -> Iterator[Tensor]:
        index = torch.tensor([len(encoder.positions) - 1, 0, 0], dtype=torch.int32).to(ops.device)
        yield ops.put_rows(random(3, width).float() / 100, encoder.positions, index, add=True)

    def full_attention() -> Iterator[Tensor]:
        ends = lengths.cumsum(0)
        segments = torch.stack([ends - lengths, ends], 1).repeat_interleave(lengths, 0)
        qkv, segments = random(len(segments), heads.qkv_width), segments.to(ops.device, torch.int32)
        yield ops.full_attention(qkv, heads, heads.size**-0.5, segments, bias=encoder.relative_bias)

    checks = norm, activation, linear, put_rows, full_attention
    run_checks(ops, {check.__name__: check for check in checks}, strict)
