"""Fills a decoder with one shard's share of a checkpoint."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Literal

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.models.decoder import Decoder, Layer, Mlp
from shardline_shard.models.partition import Partition
from shardline_shard.models.projections import Projections, WeightSlice, whole
from shardline_shard.models.sites import Sites
from shardline_shard.models.spec import MoeSpec, Names, Spec
from shardline_shard.ops.interface import AttentionParams, Matrix, Norm, Ops, QkNorm
from shardline_shard.ops.quantize import quantize
from shardline_shard.weights.checkpoint import Checkpoint, Slice
from shardline_shard.weights.types import Weight


@dataclass(frozen=True)
class Builder(Generic[Matrix]):
    ops: Ops[Matrix]
    spec: Spec
    checkpoint: Checkpoint
    dtype: torch.dtype
    bits: Literal[4, 8] | None  # to quantize float weights to
    share: Partition
    # Reads one row of each matrix, which finds all that is missing or misshapen.
    dry_run: bool = False

    @cached_property
    def names(self) -> Names:
        """Of the family's layouts, the one of which the checkpoint has the most."""

        def found(names: Names) -> int:
            modules = (*names.qkv, *names.mlp_in, *names.expert_in)
            return sum(
                self.checkpoint.has(f"{names.layers}.{layer}.{module.format(0)}")
                for layer in range(len(self.spec.layers))
                for module in modules
            )

        return max((self.spec.names, *self.spec.other_names), key=found)

    def decoder(self, progress: Callable[[range], Iterable[int]] = iter) -> Decoder[Matrix]:
        spec, names, checkpoint = self.spec, self.names, self.checkpoint
        # A tied checkpoint may keep the one matrix under either name.
        only_head = spec.tied and not checkpoint.has(names.embedding)
        embedding = self._vocab_table(names.head if only_head else names.embedding)
        tied = spec.tied and not spec.head_bias and not checkpoint.is_quantized(names.head)
        positions = names.positions and whole(
            names.positions, spec.context_length, spec.hidden_size
        )
        return Decoder(
            ops=self.ops,
            spec=spec,
            heads=self.share.heads,
            vocab_parts=self.share.vocab_parts,
            sites=Sites(spec, names, self.share),
            embedding=embedding,
            head=embedding if tied else self._vocab_table(names.head, spec.head_bias),
            positions=self._matrix([positions], False, None) if positions else None,
            layers=[
                self._layer(Projections(spec, names, self.share, layer))
                for layer in progress(range(len(spec.layers)))
            ],
            final_norm=self._norm(names.final_norm),
        )

    def _layer(self, own: Projections) -> Layer[Matrix]:
        spec, names, at = self.spec, self.names, own.at
        attention_norm = self._norm(at + names.attention_norm)
        mlp_norm = self._norm(at + names.mlp_norm) if names.mlp_norm else None
        moe, after = spec.layers[own.layer].moe, names.post_norms
        return Layer(
            attention_norm=attention_norm,
            qkv=self._from_hidden(own.qkv, spec.qkv_bias, attention_norm),
            qk_norm=self._qk_norm(at),
            attention=self._attention(own),
            attention_out=self._to_hidden(own.attention_out, spec.attention_out_bias),
            mlp_norm=mlp_norm,
            mlp=self._mixture(own, moe, mlp_norm or attention_norm)
            if moe
            else self._mlp(own, mlp_norm or attention_norm),
            post_norms=after and (self._norm(at + after[0]), self._norm(at + after[1])),
        )

    def _attention(self, own: Projections) -> AttentionParams:
        spec, share, layer = self.spec, self.share, self.spec.layers[own.layer]
        queries, keys = (
            slice(part.start // spec.head_size, part.stop // spec.head_size)
            for part in (share.queries, share.keys)
        )
        module = own.at + self.names.attention_out.rpartition(".")[0]
        scales, sinks = self.checkpoint.kv_scales(module, spec.kv_heads), self.names.sinks
        return AttentionParams(
            share.heads,
            layer.scale,
            layer.window,
            spec.score_cap,
            sinks=self._vector(own.at + sinks, spec.heads)[queries].clone() if sinks else None,
            slopes=self._placed(_alibi_slopes(spec.heads)[queries]) if spec.alibi else None,
            kv_scales=None if scales is None else self._placed(scales[:, keys]),
        )

    def _qk_norm(self, at: str) -> QkNorm | None:
        spec, spans = self.spec, self.spec.qk_norm_spans_heads
        if not self.names.qk_norms:
            return None
        widths, weights = (spec.heads * spec.head_size, spec.kv_heads * spec.head_size), []
        parts = (self.share.queries, self.share.keys)
        for module, width, part in zip(self.names.qk_norms, widths, parts, strict=True):
            weight = self._vector(f"{at}{module}.weight", width if spans else spec.head_size)
            weights.append(weight.repeat(width // len(weight))[part.start : part.stop])
        return QkNorm(
            torch.cat(weights) + spec.norm_offset, spec.norm_eps, widths if spans else None
        )

    def _mlp(self, own: Projections, norm: Norm) -> Mlp[Matrix]:
        (down,), gain = own.mlp_out, None
        # AWQ leaves here the scales that it could not fold into a matrix.
        if self.checkpoint.has(name := f"{own.at}mlp.act.scales"):
            gain = 1 / self._vector(name, down.shape[1])[down.columns.start : down.columns.stop]
            if not gain.isfinite().all():
                raise LoadError(f"{self.checkpoint.files.path}: {name} has a scale of zero")
        up = self._from_hidden(own.mlp_in, self.spec.mlp_bias, norm)
        return Mlp(up, self._to_hidden([down], self.spec.mlp_bias), len(own.mlp_in) == 2, gain)

    def _mixture(self, own: Projections, moe: MoeSpec, norm: Norm) -> Callable[[Tensor], Tensor]:
        spec, count, score_correction_bias = (
            self.spec,
            moe.routing.experts,
            self.names.score_correction_bias,
        )
        router = whole(own.at + self.names.router, count, spec.hidden_size)
        weight = self._weight(router)
        return self.ops.moe(
            moe.routing,
            weight.to(torch.float32, copy=True)
            if isinstance(weight, Tensor)
            else weight.dequantize(),
            self._bias([router]) if spec.mlp_bias else None,
            self._vector(own.at + score_correction_bias, count) if score_correction_bias else None,
            [
                (self._from_hidden(up, spec.mlp_bias, norm), self._to_hidden(down, spec.mlp_bias))
                for up, down in map(own.expert, range(count))
            ],
            spec.activation,
        )

    def _norm(self, module: str) -> Norm:
        spec = self.spec
        weight = self._vector(f"{module}.weight", spec.hidden_size) + spec.norm_offset
        bias = self._vector(f"{module}.bias", spec.hidden_size) if spec.norm_bias else None
        return Norm(weight, bias, spec.norm_eps, spec.layer_norm)

    def _vocab_table(self, module: str, biased: bool = False) -> Matrix:
        rows = self.share.vocab_parts[self.share.rank]
        piece = whole(module, self.spec.vocab_size, self.spec.hidden_size, rows)
        return self._matrix([piece], biased, 8 if self.bits else None)

    def _from_hidden(self, pieces: list[WeightSlice], biased: bool, norm: Norm) -> Matrix:
        # Inputs that the norm amplifies are larger, so errors in their weights cost more.
        gain = norm.weight.square()
        return self._matrix(pieces, biased, self.bits, gain / gain.mean().clamp(min=1e-30) + 0.01)

    def _to_hidden(self, pieces: list[WeightSlice], biased: bool) -> Matrix:
        # The shards' results are summed, so only one adds the bias.
        return self._matrix(pieces, biased, self.bits, zero_bias=self.share.rank > 0)

    def _matrix(
        self,
        pieces: list[WeightSlice],
        biased: bool,
        bits: Literal[4, 8] | None,
        importance: Tensor | None = None,
        zero_bias: bool = False,
    ) -> Matrix:
        def converted(piece: WeightSlice) -> Weight:
            weight = self._weight(piece)
            if not isinstance(weight, Tensor):
                return weight
            if bits:
                return quantize(self.ops, weight, bits, importance)
            return self._in_dtype(weight, piece.module)

        bias = self._bias(pieces) if biased else None
        weights = [converted(piece) for piece in pieces]
        return self.ops.matrix(weights, None if zero_bias else bias)

    def _in_dtype(self, weight: Tensor, module: str) -> Tensor:
        converted = weight.to(self.dtype)
        narrowed = torch.finfo(self.dtype).max < torch.finfo(weight.dtype).max
        if narrowed and not all(end.isfinite() for end in converted.aminmax()):
            stored, wanted = (str(t).removeprefix("torch.") for t in (weight.dtype, self.dtype))
            raise LoadError(
                f"{self.checkpoint.files.path}: {module} has values that are too large for "
                f"{wanted}; pass --dtype {'bfloat16' if wanted == 'float16' else stored}"
            )
        return converted

    def _weight(self, piece: WeightSlice) -> Weight:
        rows = piece.rows[:1] if self.dry_run else piece.rows
        span = range(int(rows[0]), int(rows[-1]) + 1)
        weight = self.checkpoint.matrix(
            Slice(piece.module, piece.shape, span, piece.columns, piece.transposed, piece.expert)
        )
        return weight if len(span) == len(rows) else weight[rows - span.start]

    def _bias(self, pieces: list[WeightSlice]) -> Tensor:
        floats = self.checkpoint.floats
        parts = [
            floats(f"{p.module}_bias", p.expert[1], p.shape[0])[p.expert[0], p.rows]
            if p.expert
            else floats(f"{p.module}.bias", p.shape[0])[p.rows]
            for p in pieces
        ]
        return torch.cat(parts).float()

    def _vector(self, name: str, size: int) -> Tensor:
        return self._placed(self.checkpoint.floats(name, size))

    def _placed(self, x: Tensor) -> Tensor:
        return x.to(self.ops.device, torch.float32, copy=True).contiguous()


def _alibi_slopes(heads: int) -> Tensor:
    """Those of the nearest power of two below, then every other one of the next."""
    power = 2 ** (heads.bit_length() - 1)
    steps = [2 * (h + 1) if h < power else 2 * (h - power) + 1 for h in range(heads)]
    return torch.exp2(-4 * torch.tensor(steps) / power)
