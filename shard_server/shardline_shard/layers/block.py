"""A decoder block: a mixer and a feed-forward, with their norms and the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from shardline_shard.layers.base import FeedForward, LayerSpec, Mixer
from shardline_shard.layers.cache_spec import CacheSpec, LayerCache
from shardline_shard.layers.context import ForwardContext
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.projection import Scope, WeightSlice
from shardline_shard.ops.adapters import LoraTarget
from shardline_shard.ops.interface import Norm


@dataclass(frozen=True)
class Block:
    mixer_norm: Norm
    mixer: Mixer | None
    feed_forward_norm: Norm | None
    feed_forward: FeedForward | None
    output_norms: tuple[Norm, Norm] | None
    output_scale: float
    output_target: LoraTarget  # where a control vector is added

    @property
    def cache_spec(self) -> CacheSpec:
        return self.mixer.cache_spec if self.mixer else None

    def forward(
        self, residual: Tensor, delta: Tensor | None, context: ForwardContext, cache: LayerCache
    ) -> Tensor | None:
        """Adds `delta`, the previous block's output, to `residual` in place, and gives the next.

        The addition is left to the next block because it fuses with that block's first norm.
        """
        ops = context.ops
        x = ops.add_norm(residual, delta, self.mixer_norm)
        delta = self.mixer.forward(x, context, cache) if self.mixer else None
        if delta is not None and self.feed_forward_norm:
            x = ops.add_norm(residual, self.output(delta, 0, context), self.feed_forward_norm)
            delta = None
        if self.feed_forward:
            y = self.feed_forward.forward(x, context)
            delta = y if delta is None else ops.add(delta, y)
        assert delta is not None
        return context.apply_adapters(self.output(delta, 1, context), None, self.output_target)

    def output(self, term: Tensor, half: int, context: ForwardContext) -> Tensor:
        """From this shard's term of a layer's output, to what the residual stream gains."""
        x = context.all_reduce(term)
        x = context.ops.norm(x, self.output_norms[half]) if self.output_norms else x
        return x if self.output_scale == 1 else context.ops.scale(x, self.output_scale)


@dataclass(frozen=True)
class BlockSpec:
    # Nemotron's blocks have only one of the two.
    mixer: LayerSpec[Mixer] | None
    feed_forward: LayerSpec[FeedForward] | None
    mixer_norm: str = "input_layernorm"
    # If None, the feed-forward has the same input as the mixer, and runs in parallel with it.
    feed_forward_norm: str | None = "post_attention_layernorm"
    output_norms: tuple[str, str] | None = None  # of the mixer's output, and the feed-forward's
    output_scale: float = 1  # of both outputs
    feed_forward_created_first: bool = False  # by transformers

    @property
    def layers(self) -> list[LayerSpec[Any]]:
        """In the order in which transformers creates them."""
        layers = [field for field in vars(self).values() if isinstance(field, LayerSpec)]
        return layers[::-1] if self.feed_forward_created_first else layers

    def map_layers(self, change: Callable[[LayerSpec[Any]], LayerSpec[Any]]) -> Self:
        fields = vars(self).items()
        changed: dict[str, Any] = {k: change(v) for k, v in fields if isinstance(v, LayerSpec)}
        return replace(self, **changed)

    def lora_slices(self, scope: Scope) -> list[list[WeightSlice]]:
        """The modules of each LoRA target. The last is the block's output, which has no inputs."""
        matmuls = [matmul for layer in self.layers for matmul in layer.lora_projections(scope)]
        output = WeightSlice.of(scope.prefix, scope.hidden_size, 0)
        return [*(matmul.slices for matmul in matmuls), [output]]

    def load(self, loader: LayerLoader, scope: Scope) -> Block:
        def norm(module: str) -> Norm:
            return loader.norm(scope.prefix + module, scope.hidden_size)

        mixer_norm = norm(self.mixer_norm)
        feed_forward_norm = norm(self.feed_forward_norm) if self.feed_forward_norm else None
        outputs = self.output_norms
        return Block(
            mixer_norm,
            self.mixer.load(loader, scope) if self.mixer else None,
            feed_forward_norm,
            self.feed_forward.load(loader, scope) if self.feed_forward else None,
            outputs and (norm(outputs[0]), norm(outputs[1])),
            self.output_scale,
            loader.lora_targets[scope.prefix],
        )
