"""Granite, which is Llama with four multipliers, and Granite 4's hybrid of Mamba2 and attention."""

from dataclasses import replace

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.mamba2 import Mamba2Spec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.models.families.common import (
    read_layer_types,
    read_routing,
    read_step_limits,
    separate_experts,
    with_experts,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config

_MOE = "block_sparse_moe"


def granite(config: Config) -> ModelSpec:
    spec = llama(config).with_layers(AttentionSpec, scale=config.get("attention_multiplier", 1.0))
    vocab = replace(
        spec.vocab,
        embedding_scale=config.get("embedding_multiplier", 1.0),
        logit_scale=1 / config.get("logits_scaling", 1.0),
    )
    spec = spec.with_blocks(output_scale=config.get("residual_multiplier", 1.0))
    return replace(spec, vocab=vocab)


def granitemoehybrid(config: Config) -> ModelSpec:
    config.require(hidden_act="silu")
    spec = granite(config).with_blocks(feed_forward_created_first=True)
    if config.get("position_embedding_type", "") != "rope":
        spec = spec.with_layers(AttentionSpec, rope=None)
    linear = "linear_attention"
    kinds = read_layer_types(config, (linear, "full_attention"), [linear] * len(spec.blocks))
    spec = spec.map_layers(
        AttentionSpec, lambda index, full: _mamba(config) if kinds[index] == linear else full
    )
    apart = {"up": ("shared_mlp.gate_proj", "shared_mlp.up_proj")}  # as GGUF has them
    shared = MlpSpec(
        size=config.size("shared_intermediate_size", default=1024),
        activation="silu",
        up=("shared_mlp.input_linear",) * 2,
        down="shared_mlp.output_linear",
        other_layouts=(apart,),
    )
    if config.values.get("num_local_experts", 8) in (0, None):
        return spec.map_layers(MlpSpec, lambda *_: shared)
    router, stacked = f"{_MOE}.router", f"{_MOE}.experts"
    return with_experts(
        spec,
        config,
        read_routing(config),
        router=f"{router}.layer",
        up=(f"{_MOE}.input_linear.weight",) * 2,
        down=f"{_MOE}.output_linear.weight",
        shared=shared,
        other_layouts=(
            {
                "router": router,
                "up": (f"{stacked}.gate_up_proj",) * 2,
                "down": f"{stacked}.down_proj",
            },
            separate_experts(_MOE) | {"shared": shared.layouts()[1]},
        ),
    )


def _mamba(config: Config) -> Mamba2Spec:
    width = config.size("mamba_expand", default=2) * config.size("hidden_size")
    heads, groups = (
        config.size("mamba_n_heads", default=128),
        config.size("mamba_n_groups", default=1),
    )
    if width % heads or heads % groups:
        raise config.error(
            "`mamba_expand` * `hidden_size` must be a multiple of `mamba_n_heads`, and that of "
            "`mamba_n_groups`"
        )
    formula = "mamba_expand * hidden_size / mamba_n_heads"
    return Mamba2Spec(
        heads=heads,
        head_size=config.checked(int, formula, width // heads, "mamba_d_head"),
        groups=groups,
        state_size=config.size("mamba_d_state", default=256),
        kernel_size=config.size("mamba_d_conv", default=4),
        step_limits=read_step_limits(config),
        module="mamba",
        bias=config.get("mamba_proj_bias", False),
        conv_bias=config.get("mamba_conv_bias", True),
    )
