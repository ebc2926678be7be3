"""Mistral, Ministral 3 and Mixtral."""

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.models.families.common import (
    read_routing,
    separate_experts,
    with_experts,
    with_sliding_window,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def mistral(config: Config) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096)
    return with_sliding_window(llama(config), config)


def ministral3(config: Config) -> ModelSpec:
    """Its queries grow with the position, to keep attention sharp in a long context."""
    config = config.with_defaults(
        head_dim=128, rms_norm_eps=1e-5, max_position_embeddings=262144, sliding_window=None
    )
    rope = config.section("rope_scaling", "rope_parameters")
    boost = rope.get("llama_4_scaling_beta", 0.0), rope.size("original_max_position_embeddings")
    return mistral(config).with_layers(AttentionSpec, boost=boost)


def mixtral(config: Config) -> ModelSpec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)
    return with_experts(
        with_sliding_window(llama(config), config),
        config,
        read_routing(config),
        **separate_experts("block_sparse_moe", "w1", "w3", "w2"),
        gptq_layout=separate_experts("mlp"),
    )
