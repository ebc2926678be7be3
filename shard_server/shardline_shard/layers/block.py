"""A decoder block: a mixer and a feed-forward, with their norms and the residual stream."""

from dataclasses import dataclass

from torch import Tensor

from shardline_shard.layers.base import FeedForward, LayerSpec, Mixer
from shardline_shard.layers.cache_spec import LayerCache
from shardline_shard.layers.context import ForwardContext
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.projection import Scope, WeightSlice
from shardline_shard.ops.adapters import LoraTarget
from shardline_shard.ops.interface import Norm


@dataclass(frozen=True)
class Block:
    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm | None
    feed_forward: FeedForward
    output_norms: tuple[Norm, Norm] | None
    output_target: LoraTarget  # where a control vector is added

    def forward(
        self, residual: Tensor, delta: Tensor | None, context: ForwardContext, cache: LayerCache
    ) -> Tensor:
        """Adds `delta`, the previous block's output, to `residual` in place, and gives the next.

        The addition is left to the next block because it fuses with that block's first norm.
        """
        ops, output_norms = context.ops, self.output_norms
        x = ops.add_norm(residual, delta, self.mixer_norm)
        delta = self.mixer.forward(x, context, cache)
        if self.feed_forward_norm is None:
            delta = context.all_reduce(ops.add(delta, self.feed_forward.forward(x, context)))
        else:
            delta = context.all_reduce(delta)
            delta = ops.norm(delta, output_norms[0]) if output_norms else delta
            x = ops.add_norm(residual, delta, self.feed_forward_norm)
            delta = context.all_reduce(self.feed_forward.forward(x, context))
            delta = ops.norm(delta, output_norms[1]) if output_norms else delta
        return context.apply_adapters(delta, None, self.output_target)


@dataclass(frozen=True)
class BlockSpec:
    mixer: LayerSpec[Mixer]
    feed_forward: LayerSpec[FeedForward]
    mixer_norm: str = "input_layernorm"
    # If None, the feed-forward runs in parallel with the mixer, on the same input.
    feed_forward_norm: str | None = "post_attention_layernorm"
    output_norms: tuple[str, str] | None = None  # of the mixer's output, and the feed-forward's

    @property
    def layers(self) -> tuple[LayerSpec[Mixer], LayerSpec[FeedForward]]:
        return self.mixer, self.feed_forward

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
            self.mixer.load(loader, scope),
            feed_forward_norm,
            self.feed_forward.load(loader, scope),
            outputs and (norm(outputs[0]), norm(outputs[1])),
            loader.lora_targets[scope.prefix],
        )
