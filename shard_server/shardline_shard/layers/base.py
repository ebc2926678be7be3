"""The contract between a block and the two layers in it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, Self, TypeVar

from torch import Tensor

from shardline_shard.layers.cache_spec import CacheSpec
from shardline_shard.layers.context import ForwardContext
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.projection import Projection, Scope
from shardline_shard.weights.checkpoint import Checkpoint

Loaded = TypeVar("Loaded", covariant=True)


class Mixer(Protocol):
    """The layer that passes information between tokens, such as attention."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    def forward(self, x: Tensor, context: ForwardContext, cache: Any) -> Tensor:
        """[rows, hidden size] to this shard's term of the output; the block sums the terms.

        `cache` is what `cache_spec` asked for.
        """


class FeedForward(Protocol):
    """The layer that works on each token alone, such as an MLP."""

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[rows, hidden size] to this shard's term of the output; the block sums the terms."""


@dataclass(frozen=True, kw_only=True)
class LayerSpec(ABC, Generic[Loaded]):
    """Describes a mixer or a feed-forward, for any number of shards. It holds no weights.

    Module names in a spec are relative to its block. Tools save the same layer under different
    names, fused or apart. The spec's own fields are the usual *layout*, and each other layout is
    given as the fields that differ.
    """

    other_layouts: tuple[Mapping[str, Any], ...] = ()
    # If not empty: the only layout that GPTQModel loads, which `shardline quantize` must write.
    gptq_layout: Mapping[str, Any] = field(default_factory=dict)

    @abstractmethod
    def projections(self, scope: Scope) -> list[Projection]:
        """Every matmul, in the order in which transformers creates the modules.

        The list has the same length and order in every layout.
        """

    @abstractmethod
    def load(self, loader: LayerLoader, scope: Scope) -> Loaded: ...

    def lora_projections(self, scope: Scope) -> list[Projection]:
        """The matmuls that an adapter can change."""
        return self.projections(scope)

    def layouts(self) -> list[Self]:
        others = [*self.other_layouts, self.gptq_layout]
        return [self, *(replace(self, **fields) for fields in others if fields)]

    def as_stored(self, checkpoint: Checkpoint, scope: Scope) -> Self:
        """This layer, in the layout of which the checkpoint has the most modules."""

        def modules_found(layout: Self) -> int:
            slices = [part for matmul in layout.projections(scope) for part in matmul.slices]
            return sum(checkpoint.has(part.module) for part in slices)

        layouts = self.layouts()
        return max(layouts, key=modules_found) if len(layouts) > 1 else self
