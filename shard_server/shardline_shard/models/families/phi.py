"""Phi-2, whose attention and MLP run in parallel, and Phi-3, which has fused matrices."""

from dataclasses import replace

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.models.families.common import (
    with_sliding_window,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def phi2(config: Config) -> ModelSpec:
    config = config.with_defaults(partial_rotary_factor=0.5, hidden_act="gelu_new")
    config.require(qk_layernorm=False)
    spec = (
        llama(config)
        .with_blocks(feed_forward_norm=None)
        .with_layers(AttentionSpec, out="self_attn.dense", qkv_bias=True, out_bias=True)
        .with_layers(MlpSpec, up=("mlp.fc1",), down="mlp.fc2", bias=True)
    )
    return replace(
        spec,
        norm=NormSpec(config.get("layer_norm_eps", 1e-5), layer_norm=True, bias=True),
        vocab=replace(spec.vocab, head_bias=True),
        final_norm="final_layernorm",
    )


def phi3(config: Config) -> ModelSpec:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    return (
        with_sliding_window(llama(config), config)
        .with_layers(AttentionSpec, qkv=("self_attn.qkv_proj",) * 3, out_created_first=True)
        .with_layers(MlpSpec, up=("mlp.gate_up_proj",) * 2, gptq_layout={"up": MlpSpec.up})
    )
