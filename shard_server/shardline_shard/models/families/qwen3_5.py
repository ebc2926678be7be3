"""Qwen3.5 and its successors, and Qwen3-Next: most blocks have a gated delta net."""

from dataclasses import replace

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.delta_net import DeltaNetSpec
from shardline_shard.models.families.common import (
    QK_NORMS,
    read_layer_types,
    shared_expert,
    with_mrope,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.families.qwen import with_qwen_experts
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config

_LINEAR, _FULL = "linear_attention", "full_attention"


def qwen3_5(config: Config) -> ModelSpec:
    config = config.with_defaults(
        head_dim=256, partial_rotary_factor=0.25, max_position_embeddings=32768
    )
    config.require(attn_output_gate=True, output_gate_type="swish", hidden_act="silu")
    delta_net = DeltaNetSpec(
        heads=config.size("linear_num_value_heads", default=32),
        key_heads=config.size("linear_num_key_heads", default=16),
        key_size=config.size("linear_key_head_dim", default=128),
        value_size=config.size("linear_value_head_dim", default=128),
        kernel_size=config.size("linear_conv_kernel_dim", default=4),
    )
    if delta_net.heads % delta_net.key_heads:
        raise config.error("`linear_num_value_heads` must be a multiple of `linear_num_key_heads`")
    spec = llama(config).with_layers(AttentionSpec, qk_norms=QK_NORMS, gated=True)
    period = config.size("full_attention_interval", default=4)
    default = [_LINEAR if (index + 1) % period else _FULL for index in range(len(spec.blocks))]
    kinds = read_layer_types(config, (_LINEAR, _FULL), default)
    spec = spec.map_layers(AttentionSpec, lambda i, full: full if kinds[i] == _FULL else delta_net)
    spec = with_mrope(spec, config, [11, 11, 10])
    return replace(spec, norm=replace(spec.norm, weight_offset=1))


def qwen3_5_moe(config: Config) -> ModelSpec:
    size = config.size("shared_expert_intermediate_size", default=512)
    config = config.with_defaults(intermediate_size=size, norm_topk_prob=True)
    return with_qwen_experts(
        qwen3_5(config),
        config,
        shared=shared_expert("mlp.shared_expert", size, "silu"),
        shared_gate="mlp.shared_expert_gate",
    )


def qwen3_next(config: Config) -> ModelSpec:
    return qwen3_5_moe(config).with_layers(
        DeltaNetSpec,
        qkvz=("linear_attn.in_proj_qkvz",) * 4,
        gates=("linear_attn.in_proj_ba",) * 2,
        qkvz_by_head=True,
        gates_by_head=True,
        out_created_first=False,
        other_layouts=({"qkvz": DeltaNetSpec.qkvz, "qkvz_by_head": False},),  # GGUF's
    )
