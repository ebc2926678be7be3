"""Numbers the modules that an adapter can change."""

from shardline_shard.layers.projection import WeightSlice
from shardline_shard.ops.adapters import LoraTarget


class LoraTargets(dict[str, LoraTarget]):
    """Each operation's target, by the name of its first module.

    A module's number is its index in `slices`, and its row in the kernels' adapter table. Numbers
    follow the order in which transformers creates the modules, which X-LoRA's files rely on.
    """

    def __init__(self) -> None:
        super().__init__()
        self.slices: list[WeightSlice] = []

    def add(self, layer: int, slices: list[WeightSlice], first_id: int = 0) -> None:
        widths = tuple(len(part.rows) for part in slices)
        target = LoraTarget(layer, len(self.slices), widths, len(slices[0].columns), first_id)
        self[slices[0].module] = target
        self.slices += slices
