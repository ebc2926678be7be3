"""Mistral and Mixtral."""

from shardline_shard.models.families.common import (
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


def mixtral(config: Config) -> ModelSpec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)
    return with_experts(
        with_sliding_window(llama(config), config),
        config,
        **separate_experts("block_sparse_moe", "w1", "w3", "w2"),
        gptq_layout=separate_experts("mlp"),
    )
