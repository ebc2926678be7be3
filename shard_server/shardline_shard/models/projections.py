"""Where in a checkpoint one shard finds each of a layer's matrices."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.models.partition import Partition
from shardline_shard.models.spec import Names, Spec


@dataclass(frozen=True)
class WeightSlice:
    """Some outputs and inputs of one module. A fused matrix is a few of these, side by side."""

    module: str
    shape: tuple[int, int]
    rows: Tensor  # in rising order
    columns: range
    transposed: bool = False
    expert: tuple[int, int] | None = None  # its index and their count, where one tensor has all


def whole(module: str, outputs: int, inputs: int, rows: range | None = None) -> WeightSlice:
    rows = rows or range(outputs)
    return WeightSlice(
        module, (outputs, inputs), torch.arange(rows.start, rows.stop), range(inputs)
    )


@dataclass(frozen=True)
class Projections:
    spec: Spec
    names: Names
    share: Partition
    layer: int

    @property
    def at(self) -> str:
        return f"{self.names.layers}.{self.layer}."

    @property
    def qkv(self) -> list[WeightSlice]:
        spec, share = self.spec, self.share
        keys = (spec.kv_heads * spec.head_size, share.keys)
        parts = [(spec.heads * spec.head_size, share.queries), keys, keys]
        return self._from_hidden(self.names.qkv, parts, spec.head_size * self.names.qkv_by_head)

    @property
    def attention_out(self) -> list[WeightSlice]:
        inputs = self.spec.heads * self.spec.head_size
        return [self._to_hidden(self.names.attention_out, inputs, self.share.queries)]

    @property
    def mlp_in(self) -> list[WeightSlice]:
        part = (self.spec.mlp_size, self.share.part_of(self.spec.mlp_size))
        return self._from_hidden(self.names.mlp_in, [part] * len(self.names.mlp_in))

    @property
    def mlp_out(self) -> list[WeightSlice]:
        size = self.spec.mlp_size
        return [self._to_hidden(self.names.mlp_out, size, self.share.part_of(size))]

    def expert(self, index: int) -> tuple[list[WeightSlice], list[WeightSlice]]:
        """Every shard has a slice of every expert, so that none waits for another's."""
        names, moe = self.names, self.spec.layers[self.layer].moe
        assert moe
        part = (moe.size, self.share.part_of(moe.size))
        modules = tuple(name.format(index) for name in names.expert_in)
        among = None if "{}" in names.expert_out else (index, moe.routing.experts)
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
    ) -> list[WeightSlice]:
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
                WeightSlice(self.at + module, shape, rows, range(inputs), self.names.transposed)
            )
        return pieces

    def _to_hidden(self, module: str, inputs: int, columns: range) -> WeightSlice:
        size = self.spec.hidden_size
        return WeightSlice(
            self.at + module, (size, inputs), torch.arange(size), columns, self.names.transposed
        )
