"""Sums 16-bit activations over the shards."""

from torch import Tensor

from shardline_shard.ops.interface import Collectives


def all_reduce(x: Tensor, group: Collectives, exact: bool) -> Tensor:
    if group.size > 1:
        x = x.float()
        group.all_reduce(x, exact)
    return x
