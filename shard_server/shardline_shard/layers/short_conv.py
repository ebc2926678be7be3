"""LFM2's gated short convolution, split among the shards by channel.

It mixes each token with the few before it, so its cache is a small recurrent state: the
convolution's latest inputs.
"""

from dataclasses import dataclass

from torch import Tensor

from shardline_shard.layers.base import LayerSpec
from shardline_shard.layers.cache_spec import StateCacheSpec
from shardline_shard.layers.context import ForwardContext, Linear
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.projection import Projection, Scope
from shardline_shard.ops.interface import ConvParams


@dataclass(frozen=True)
class ShortConv:
    """out_proj(C * conv(B * u)), where B, C and u are the three parts of in_proj(x)."""

    in_proj: Linear
    params: ConvParams
    out_proj: Linear

    @property
    def cache_spec(self) -> StateCacheSpec:
        kernel_size, channels = self.params.weight.shape
        return StateCacheSpec(((kernel_size - 1, channels),))

    def forward(self, x: Tensor, context: ForwardContext, cache: list[Tensor]) -> Tensor:
        x = self.in_proj.forward(x, context)
        x = context.ops.short_conv(x, self.params, cache[0], context.batch)
        return self.out_proj.forward(x, context)


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec(LayerSpec[ShortConv]):
    kernel_size: int
    bias: bool  # of the convolution and of both projections

    def projections(self, scope: Scope) -> list[Projection]:
        channels = (scope.hidden_size, scope.partition.part_of(scope.hidden_size))
        return [
            scope.column_parallel(("conv.in_proj",) * 3, [channels] * 3, self.bias),
            scope.row_parallel("conv.out_proj", *channels, self.bias),
        ]

    def load(self, loader: LayerLoader, scope: Scope) -> ShortConv:
        in_proj, out_proj = self.projections(scope)
        module, channels = f"{scope.prefix}conv.conv", in_proj.slices[0].rows
        params = loader.convolution(
            module, scope.hidden_size, channels, self.kernel_size, self.bias
        )
        return ShortConv(loader.linear(in_proj), params, loader.linear(out_proj))
