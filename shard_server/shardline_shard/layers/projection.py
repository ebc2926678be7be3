"""Where in a checkpoint one shard finds the weights of a matmul."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from shardline_shard.layers.partition import Partition


@dataclass(frozen=True)
class WeightSlice:
    """Some rows and columns of one module's weight, which is [outputs, inputs]."""

    module: str
    shape: tuple[int, int]  # of the whole weight
    rows: Tensor  # in the order in which the matmul gives them
    columns: range
    transposed: bool = False  # a float checkpoint stores it as [inputs, outputs]
    expert: tuple[int, int] | None = None  # (index, count), where one tensor has all the experts

    @classmethod
    def of(cls, module: str, outputs: int, inputs: int, rows: range | None = None) -> "WeightSlice":
        """These rows of the weight, or all of it."""
        rows = rows or range(outputs)
        return cls(module, (outputs, inputs), torch.arange(rows.start, rows.stop), range(inputs))

    def reordered(self, order: Tensor) -> "WeightSlice":
        """With these places of each head, where a head has as many rows as `order`."""
        return replace(self, rows=self.rows.view(-1, len(order))[:, order].flatten())


@dataclass(frozen=True)
class Projection:
    """One matmul. Its slices share their input, and their outputs are concatenated."""

    slices: list[WeightSlice]
    bias: bool
    # As in Megatron: `column` splits the outputs among the shards. `row` splits the inputs, so the
    # shards' results must be summed. `replicated` is whole on every shard.
    parallel: Literal["column", "row", "replicated"]
    keeps_floats: bool = False  # it is small, and too sensitive to be quantized

    @property
    def name(self) -> str:
        """Unique in a model."""
        first = self.slices[0]
        return f"{first.module}[{first.expert[0]}]" if first.expert else first.module


@dataclass(frozen=True)
class Scope:
    """One block on one shard: what a layer needs to know to find its weights."""

    prefix: str  # of the block's modules, such as "layers.3."
    hidden_size: int
    partition: Partition

    def prefix_of(self, block: int) -> str:
        return f"{self.prefix.partition('.')[0]}.{block}."

    def column_parallel(
        self,
        modules: tuple[str, ...],
        parts: list[tuple[int, range]],
        bias: bool,
        transposed: bool = False,
        interleave: int = 0,
        runs: int = 0,
    ) -> Projection:
        """From the hidden state to several parts, such as the queries, keys and values.

        Each part is (its full size, this shard's rows of it), and is stored in the module at the
        same index. Parts in one module follow each other, or alternate: either every `interleave`
        rows, or in as many `runs` each.
        """
        slices, inputs = [], self.hidden_size
        for index, (module, (_, wanted)) in enumerate(zip(modules, parts, strict=True)):
            sizes = [size for name, (size, _) in zip(modules, parts, strict=True) if name == module]
            rows, before = torch.arange(wanted.start, wanted.stop), modules[:index].count(module)
            count = sizes[before] // interleave if interleave else runs or 1
            run = sizes[before] // count
            rows = (rows // run * sum(sizes) + sum(sizes[:before])) // count + rows % run
            shape = (sum(sizes), inputs)
            slices.append(WeightSlice(self.prefix + module, shape, rows, range(inputs), transposed))
        return Projection(slices, bias, "column")

    def replicated(self, module: str, outputs: int, bias: bool = False) -> Projection:
        """From the hidden state to all of a module's outputs, on every shard."""
        whole = WeightSlice.of(self.prefix + module, outputs, self.hidden_size)
        return Projection([whole], bias, "replicated")

    def row_parallel(
        self, module: str, inputs: int, columns: range, bias: bool, transposed: bool = False
    ) -> Projection:
        """From this shard's `columns` of the module's inputs, back to the hidden state."""
        shape, rows = (self.hidden_size, inputs), torch.arange(self.hidden_size)
        return Projection(
            [WeightSlice(self.prefix + module, shape, rows, columns, transposed)], bias, "row"
        )
