"""What every layer's forward pass is given, and the matmul that applies adapters."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.ops.adapters import LoraTarget
from shardline_shard.ops.interface import Batch, Ops


@dataclass(frozen=True)
class ForwardContext:
    """A forward pass may call only `ops`: the `cpu` back end records those calls and replays them,
    so it would never see a plain torch call."""

    ops: Ops[Any]
    batch: Batch
    group: TensorParallelGroup
    per_layer_inputs: Tensor | None = None  # Gemma 4: [rows, blocks * width]

    def all_reduce(self, x: Tensor, exact: bool = False) -> Tensor:
        return self.ops.all_reduce(x, self.group, exact)

    def apply_adapters(self, y: Tensor, x: Tensor | None, target: LoraTarget) -> Tensor:
        """Adds each row's adapters to y, which is the base model's output for x."""
        if self.batch.adapters:
            self.ops.apply_adapters(y, x, target, self.batch, self.batch.adapters)
        return y


@dataclass(frozen=True)
class Linear:
    weight: Any  # packed by the back end
    target: LoraTarget

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.apply_adapters(context.ops.linear(x, self.weight), x, self.target)
