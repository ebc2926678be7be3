"""An encoder's weights and its forward pass, over texts that are packed with no padding."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.partition import scaled
from shardline_shard.layers.projection import Projection, Scope, WeightSlice
from shardline_shard.models.pooling.spec import RELATIVE_BUCKETS, EncoderSpec
from shardline_shard.ops.interface import Heads, Norm, Ops

_RELATIVE_REACH = 128  # MPNet tells no longer distances apart


@dataclass(frozen=True)
class EncoderLoader(LayerLoader):
    """Unless it is `exact`, it packs float weights in the back end's format for many rows."""

    exact: bool = True

    def matrix(self, projection: Projection) -> Any:
        slices = projection.slices
        if self.exact or any(self.checkpoint.is_quantized(part.module) for part in slices):
            return super().matrix(projection)
        weight = torch.cat([self._in_dtype(self.floats(part), part.module) for part in slices])
        # The shards' results are summed, so only one may add the bias.
        adds_bias = projection.parallel != "row" or self.partition.rank == 0
        bias = self.bias(projection)
        return self.ops.encoder_matrix(weight, bias if adds_bias else None, bool(self.quantizer))


@dataclass(frozen=True)
class EncoderBlock:
    """Its matrices are packed by the back end. Each norm follows its layer, unlike a decoder's."""

    qkv: Any
    out: Any
    attention_norm: Norm
    up: Any
    down: Any
    output_norm: Norm


@dataclass(frozen=True)
class Encoder:
    """One shard's weights: its part of the vocabulary, of the heads, and of each MLP.

    Every shard of the group must make the same calls.
    """

    ops: Ops[Any]
    spec: EncoderSpec
    words: Any
    first_id: int  # of this shard's words
    # These are small, so they stay plain float32, whose rows are the quickest to look up.
    positions: Tensor
    token_types: Tensor | None
    embedding_norm: Norm
    heads: Heads
    relative_bias: Tensor | None  # as `Ops.full_attention` takes it
    blocks: list[EncoderBlock]
    exact: bool  # attention multiplies in floats

    def begin(
        self,
        tokens: Tensor,
        positions: Tensor,
        token_types: Tensor,
        segments: Tensor,
        group: TensorParallelGroup,
    ) -> tuple[Tensor, Tensor]:
        """Runs up to the last block's attention, and gives that block's input and the attention's
        output. No later work mixes rows, so `finish` needs only those that are pooled."""
        ops = self.ops
        x = ops.all_reduce(ops.embed(self.words, tokens, self.first_id), group)
        if self.token_types is not None:
            x = ops.put_rows(x, self.token_types, token_types, add=True)
        x = ops.norm(ops.put_rows(x, self.positions, positions, add=True), self.embedding_norm)
        for block in self.blocks[:-1]:
            x = self._after_attention(block, x, self._attend(block, x, segments), group)
        return x, self._attend(self.blocks[-1], x, segments)

    def finish(self, x: Tensor, attended: Tensor, group: TensorParallelGroup) -> Tensor:
        """From any rows of the results of `begin` to their float32 hidden states."""
        return self._after_attention(self.blocks[-1], x, self.ops.as_activations(attended), group)

    def _attend(self, block: EncoderBlock, x: Tensor, segments: Tensor) -> Tensor:
        ops, scale = self.ops, self.heads.size**-0.5
        qkv = ops.linear(ops.as_activations(x), block.qkv)
        return ops.full_attention(
            qkv, self.heads, scale, segments, bias=self.relative_bias, exact=self.exact
        )

    def _after_attention(
        self, block: EncoderBlock, x: Tensor, attended: Tensor, group: TensorParallelGroup
    ) -> Tensor:
        ops = self.ops
        delta = ops.all_reduce(ops.linear(attended, block.out), group)
        x = self._add_norm(x, delta, block.attention_norm)
        y = ops.linear(ops.as_activations(x), block.up)
        y = ops.linear(ops.activate(y, self.spec.activation, gated=False), block.down)
        return self._add_norm(x, ops.all_reduce(y, group), block.output_norm)

    def _add_norm(self, x: Tensor, delta: Tensor, norm: Norm) -> Tensor:
        """The result is the next residual, so it must be float32 where activations are not."""
        if self.ops.dtype == torch.float32:
            return self.ops.add_norm(x, delta, norm)
        return self.ops.norm(self.ops.add(x, delta), norm)


def load_encoder(
    spec: EncoderSpec, loader: EncoderLoader, progress: Callable[[range], Iterable[int]] = iter
) -> Encoder:
    def part(name: str, size: int, rows: range | None = None) -> WeightSlice:
        return WeightSlice.of(f"embeddings.{name}", size, spec.hidden_size, rows)

    def table(name: str, size: int) -> Tensor:
        return loader.to_device(loader.floats(part(name, size)))

    words = loader.partition.part_of(spec.vocab_size)
    heads = loader.partition.heads_of(spec.heads, "attention heads")
    return Encoder(
        loader.ops,
        spec,
        words=loader.table(part("word_embeddings", spec.vocab_size, words), quantize=True),
        first_id=words.start,
        positions=table("position_embeddings", spec.positions),
        token_types=table("token_type_embeddings", spec.token_types) if spec.token_types else None,
        embedding_norm=_load_norm(spec, loader, "embeddings.LayerNorm"),
        heads=Heads(len(heads), len(heads), spec.head_size, queries_per_kv=1),
        relative_bias=_load_relative_bias(spec, loader, heads),
        blocks=[_load_block(spec, loader, heads, index) for index in progress(range(spec.layers))],
        exact=loader.exact,
    )


def _load_block(spec: EncoderSpec, loader: LayerLoader, heads: range, index: int) -> EncoderBlock:
    scope = Scope(f"encoder.layer.{index}.", spec.hidden_size, loader.partition)
    attention = (spec.hidden_size, scaled(heads, spec.head_size))
    mlp = (spec.intermediate_size, loader.partition.part_of(spec.intermediate_size))
    return EncoderBlock(
        qkv=loader.matrix(scope.column_parallel(spec.qkv, [attention] * 3, bias=True)),
        out=loader.matrix(scope.row_parallel(spec.attention_out, *attention, bias=True)),
        attention_norm=_load_norm(spec, loader, scope.prefix + spec.attention_norm),
        up=loader.matrix(scope.column_parallel(("intermediate.dense",), [mlp], bias=True)),
        down=loader.matrix(scope.row_parallel("output.dense", *mlp, bias=True)),
        output_norm=_load_norm(spec, loader, f"{scope.prefix}output.LayerNorm"),
    )


def _load_norm(spec: EncoderSpec, loader: LayerLoader, module: str) -> Norm:
    """Checkpoints that came from TensorFlow still have its names."""
    names = ("gamma", "beta") if loader.checkpoint.has(f"{module}.gamma") else ("weight", "bias")
    weight, bias = (loader.vector(f"{module}.{name}", spec.hidden_size) for name in names)
    return Norm(weight, bias, spec.norm_eps, layer_norm=True)


def _load_relative_bias(spec: EncoderSpec, loader: LayerLoader, heads: range) -> Tensor | None:
    """MPNet has T5's buckets: half of them for keys after the query. Within a half, each short
    distance has its own, and the longer ones share the rest on a logarithmic scale."""
    if not spec.relative_bias:
        return None
    table = loader.checkpoint.floats(f"{spec.relative_bias}.weight", RELATIVE_BUCKETS, spec.heads)
    offsets, half = torch.arange(-_RELATIVE_REACH, _RELATIVE_REACH + 1), RELATIVE_BUCKETS // 2
    distances, short = offsets.abs(), half // 2
    # In float32 as in training, since some distances lie exactly on the edge of a bucket.
    fractions = (distances.clamp(min=short) / short).log() / math.log(_RELATIVE_REACH / short)
    shared = (short + (fractions * short).long()).clamp(max=half - 1)
    buckets = distances.where(distances < short, shared) + half * (offsets > 0)
    return loader.to_device(table[buckets].T[heads.start : heads.stop])
