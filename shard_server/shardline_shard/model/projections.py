"""Where in a checkpoint one shard finds each of a layer's matrices."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.model.share import Share
from shardline_shard.model.spec import Names, Spec


@dataclass(frozen=True)
class Piece:
    """Some outputs and inputs of one module. A fused matrix is a few of these, side by side."""

    module: str
    shape: tuple[int, int]
    rows: Tensor  # in rising order
    columns: range
    transposed: bool = False
    expert: tuple[int, int] | None = None  # its index and their count, where one tensor has all


def whole(module: str, outputs: int, inputs: int, rows: range | None = None) -> Piece:
    rows = rows or range(outputs)
    return Piece(module, (outputs, inputs), torch.arange(rows.start, rows.stop), range(inputs))


@dataclass(frozen=True)
class Projections:
    spec: Spec
    names: Names
    share: Share
    layer: int

    @property
    def at(self) -> str:
        return f"{self.names.layers}.{self.layer}."

    @property
    def qkv(self) -> list[Piece]:
        spec, share = self.spec, self.share
        keys = (spec.kv_heads * spec.head_size, share.keys)
        parts = [(spec.heads * spec.head_size, share.queries), keys, keys]
        return self._from_hidden(self.names.qkv, parts, spec.head_size * self.names.qkv_by_head)

    @property
    def attention_out(self) -> list[Piece]:
        inputs = self.spec.heads * self.spec.head_size
        return [self._to_hidden(self.names.attention_out, inputs, self.share.queries)]

    @property
    def mlp_in(self) -> list[Piece]:
        part = (self.spec.mlp_size, self.share.part_of(self.spec.mlp_size))
        return self._from_hidden(self.names.mlp_in, [part] * len(self.names.mlp_in))

    @property
    def mlp_out(self) -> list[Piece]:
        size = self.spec.mlp_size
        return [self._to_hidden(self.names.mlp_out, size, self.share.part_of(size))]

    def expert(self, index: int) -> tuple[list[Piece], list[Piece]]:
        """Every shard has a slice of every expert, so that none waits for another's."""
        names, mixture = self.names, self.spec.layers[self.layer].mixture
        assert mixture
        part = (mixture.size, self.share.part_of(mixture.size))
        modules = tuple(name.format(index) for name in names.expert_in)
        among = None if "{}" in names.expert_out else (index, mixture.routing.experts)
        up, down = (
            [replace(p, transposed=names.experts_interleaved, expert=among) for p in own]
            for own in (
                self._from_hidden(modules, [part] * 2, int(names.experts_interleaved)),
                [self._to_hidden(names.expert_out.format(index), *part)],
            )
        )
        return up, down

    def _from_hidden(
        self, modules: tuple[str, ...], parts: list[tuple[int, range]], turn: int = 0
    ) -> list[Piece]:
        """Parts are (size, wanted). Those in one module follow each other, or take turns of `turn`
        rows."""
        pieces, inputs = [], self.spec.hidden_size
        for index, (module, (_, wanted)) in enumerate(zip(modules, parts, strict=True)):
            sizes = [size for name, (size, _) in zip(modules, parts, strict=True) if name == module]
            rows, before = torch.arange(wanted.start, wanted.stop), modules[:index].count(module)
            if turn:
                rows = (rows // turn * len(sizes) + before) * turn + rows % turn
            else:
                rows += sum(sizes[:before])
            shape = (sum(sizes), inputs)
            pieces.append(
                Piece(self.at + module, shape, rows, range(inputs), self.names.transposed)
            )
        return pieces

    def _to_hidden(self, module: str, inputs: int, columns: range) -> Piece:
        size = self.spec.hidden_size
        return Piece(
            self.at + module, (size, inputs), torch.arange(size), columns, self.names.transposed
        )
