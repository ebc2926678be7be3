"""Nemotron-H and Nemotron 3: a block is only Mamba2, attention, an MLP or an MoE."""

from dataclasses import replace

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.block import BlockSpec
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.mamba2 import Mamba2Spec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.moe import MoeSpec
from shardline_shard.layers.vocab import VocabSpec
from shardline_shard.models.families.common import (
    read_activation,
    read_grouped_routing,
    read_layer_types,
    read_step_limits,
)
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config

_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


def nemotron_h(config: Config) -> ModelSpec:
    config.require(mamba_hidden_act="silu", attention_bias=False, mlp_bias=False)
    listed = config.find(list, "layer_types", "layers_block_type") or [
        _KINDS.get(letter, letter) for letter in config.get("hybrid_override_pattern", "")
    ]
    config.checked(int, "the length of hybrid_override_pattern", len(listed), "num_hidden_layers")
    kinds = read_layer_types(config, tuple(_KINDS.values()), listed)
    blocks = {kind: _block(config, kind) for kind in dict.fromkeys(kinds)}
    tied = config.get("tie_word_embeddings", False)
    return ModelSpec(
        architecture="nemotron_h",
        context_length=config.size("max_position_embeddings", default=4096),
        hidden_size=config.size("hidden_size"),
        vocab=VocabSpec(config.size("vocab_size"), tied, embedding="embeddings"),
        blocks=tuple(blocks[kind] for kind in kinds),
        norm=NormSpec(config.get("layer_norm_epsilon", 1e-5)),
        prefixes=("model.", "backbone."),
        final_norm="norm_f",
    )


def _block(config: Config, kind: str) -> BlockSpec:
    if kind in ("mlp", "moe"):
        return BlockSpec(None, _mlp(config) if kind == "mlp" else _moe(config), "norm", None)
    mixer = _attention(config) if kind == "full_attention" else _mamba(config)
    return BlockSpec(mixer, None, "norm", None)


def _attention(config: Config) -> AttentionSpec:
    """It has no RoPE, whatever the config says."""
    head_size = config.size("head_dim", "attention_head_dim", default=128)
    return AttentionSpec(
        heads=config.size("num_attention_heads"),
        kv_heads=config.size("num_key_value_heads", "num_attention_heads"),
        head_size=head_size,
        scale=head_size**-0.5,
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        out="mixer.o_proj",
    )


def _mamba(config: Config) -> Mamba2Spec:
    heads = config.size("mamba_num_heads", default=128)
    groups = config.size("mamba_n_groups", "n_groups", default=8)
    if heads % groups:
        raise config.error("`mamba_num_heads` must be a multiple of `n_groups`")
    return Mamba2Spec(
        heads=heads,
        head_size=config.size("mamba_head_dim", default=64),
        groups=groups,
        state_size=config.size("ssm_state_size", default=128),
        kernel_size=config.size("mamba_d_conv", "conv_kernel", default=4),
        step_limits=read_step_limits(config),
        module="mixer",
        bias=config.get("use_bias", False),
        conv_bias=config.find(bool, "mamba_conv_bias", "use_conv_bias") is not False,
    )


def _mlp(config: Config, size_key: str = "intermediate_size") -> MlpSpec:
    return MlpSpec(
        size=config.size(size_key),
        activation=read_activation(config, "mlp_hidden_act", "relu2"),
        up=("mixer.up_proj",),
        down="mixer.down_proj",
    )


def _moe(config: Config) -> MoeSpec:
    shared, module = _mlp(config, "moe_shared_expert_intermediate_size"), "mixer.shared_experts"
    return MoeSpec(
        routing=read_grouped_routing(config),
        size=config.size("moe_intermediate_size"),
        activation=shared.activation,
        scale=config.get("routed_scaling_factor", 1.0),
        latent_size=config.find(int, "moe_latent_size"),
        router="mixer.gate",
        score_correction_bias="mixer.gate.e_score_correction_bias",
        up=("mixer.experts.{}.up_proj",),
        down="mixer.experts.{}.down_proj",
        shared=replace(shared, up=(f"{module}.up_proj",), down=f"{module}.down_proj"),
        other_layouts=({"up": ("mixer.experts.up_proj",), "down": "mixer.experts.down_proj"},),
    )
