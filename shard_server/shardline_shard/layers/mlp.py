"""A dense MLP, gated or not, split among the shards along its intermediate size."""

from dataclasses import dataclass

from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.layers.base import LayerSpec
from shardline_shard.layers.context import ForwardContext, Linear
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.projection import Projection, Scope
from shardline_shard.ops.interface import Activation


@dataclass(frozen=True)
class Mlp:
    up: Linear  # if gated: the gate's outputs, then those that it multiplies
    down: Linear
    activation: Activation
    gated: bool
    gain: Tensor | None  # multiplies the activation's output

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = self.up.forward(x, context)
        x = context.ops.activate(x, self.activation, self.gated, self.gain)
        return self.down.forward(x, context)


@dataclass(frozen=True, kw_only=True)
class MlpSpec(LayerSpec[Mlp]):
    size: int  # the intermediate size
    activation: Activation

    # Gate and up, or only up. A module that is named twice holds the gate, then up.
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    transposed: bool = False  # float weights are stored as [inputs, outputs]
    bias: bool = False

    def projections(self, scope: Scope) -> list[Projection]:
        part = (self.size, scope.partition.part_of(self.size))
        return [
            scope.column_parallel(self.up, [part] * len(self.up), self.bias, self.transposed),
            scope.row_parallel(self.down, *part, self.bias, self.transposed),
        ]

    def load(self, loader: LayerLoader, scope: Scope) -> Mlp:
        (up, down), gain = self.projections(scope), None
        # AWQ stores here the scales that it could not fold into a matrix.
        if loader.checkpoint.has(name := f"{scope.prefix}mlp.act.scales"):
            part = scope.partition.part_of(self.size)
            gain = 1 / loader.vector(name, self.size)[part.start : part.stop]
            if not gain.isfinite().all():
                raise LoadError(f"{loader.checkpoint.files.path}: {name} has a scale of zero")
        gated = len(self.up) == 2
        return Mlp(loader.linear(up), loader.linear(down), self.activation, gated, gain)
