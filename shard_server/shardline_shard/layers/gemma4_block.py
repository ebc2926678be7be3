"""Gemma 4's block: experts beside the MLP, a per-layer input, and a scale for the whole stream."""

from dataclasses import dataclass, replace

from torch import Tensor

from shardline_shard.layers.block import Block, BlockSpec
from shardline_shard.layers.cache_spec import LayerCache
from shardline_shard.layers.context import ForwardContext
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.moe import Moe, MoeSpec
from shardline_shard.layers.per_layer_embedding import PerLayerInput, PerLayerInputSpec
from shardline_shard.layers.projection import Scope
from shardline_shard.ops.interface import Norm


@dataclass(frozen=True)
class _ExpertsBesideMlp:
    moe: Moe
    router_norm: Norm
    input_norm: Norm
    mlp_output_norm: Norm
    output_norm: Norm

    def add_to(self, mlp_output: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        x = ops.add_norm(residual, None, self.input_norm)
        x = context.all_reduce(self.moe.run(x, ops.norm(residual, self.router_norm)))
        return ops.add(ops.norm(mlp_output, self.mlp_output_norm), ops.norm(x, self.output_norm))


@dataclass(frozen=True)
class Gemma4Block(Block):
    experts: _ExpertsBesideMlp | None
    per_layer_input: tuple[PerLayerInput, Norm] | None
    stream_scale: float

    def forward(
        self, residual: Tensor, delta: Tensor | None, context: ForwardContext, cache: LayerCache
    ) -> None:
        """It adds its own output to `residual`, as that is scaled afterwards."""
        assert self.mixer and self.feed_forward and self.feed_forward_norm and self.output_norms
        ops = context.ops
        x = self.mixer.forward(ops.add_norm(residual, delta, self.mixer_norm), context, cache)
        x = ops.add_norm(residual, self.output(x, 0, context), self.feed_forward_norm)
        x = context.all_reduce(self.feed_forward.forward(x, context))
        x = self.experts.add_to(x, residual, context) if self.experts else x
        ops.add(residual, ops.norm(x, self.output_norms[1]))
        if self.per_layer_input:
            layer, norm = self.per_layer_input
            ops.add(residual, ops.norm(layer.forward(ops.as_activations(residual), context), norm))
        context.apply_adapters(ops.scale(residual, self.stream_scale), None, self.output_target)


@dataclass(frozen=True)
class Gemma4BlockSpec(BlockSpec):
    per_layer_input: PerLayerInputSpec | None = None
    experts: MoeSpec | None = None

    def load(self, loader: LayerLoader, scope: Scope) -> Gemma4Block:
        def norm(module: str) -> Norm:
            return loader.norm(scope.prefix + module, scope.hidden_size)

        block, experts, per_layer_input = super().load(loader, scope), None, None
        if self.experts:
            router_scale = loader.vector(f"{scope.prefix}router.scale", scope.hidden_size)
            experts = _ExpertsBesideMlp(
                self.experts.load(loader, scope),
                replace(block.mixer_norm, weight=router_scale / scope.hidden_size**0.5),
                norm("pre_feedforward_layernorm_2"),
                norm("post_feedforward_layernorm_1"),
                norm("post_feedforward_layernorm_2"),
            )
        if spec := self.per_layer_input:
            per_layer_input = spec.load(loader, scope), norm("post_per_layer_input_norm")
        return Gemma4Block(
            **vars(block),
            experts=experts,
            per_layer_input=per_layer_input,
            stream_scale=float(loader.checkpoint.floats(f"{scope.prefix}layer_scalar", 1)),
        )
