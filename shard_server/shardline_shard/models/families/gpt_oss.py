"""gpt-oss: attention sinks, a window on every other layer, and experts with biases."""

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.models.families.common import (
    STACKED_EXPERTS,
    read_routing,
    separate_experts,
    with_experts,
    with_sliding_window,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Config) -> ModelSpec:
    config = config.with_defaults(
        head_dim=64, sliding_window=128, rms_norm_eps=1e-5, attention_bias=True, rope_theta=150000,
        rope_parameters=_YARN,
    )  # fmt: skip
    config.require(swiglu_limit=7, swiglu_alpha=1.702)
    spec = with_sliding_window(llama(config), config, lambda index: index % 2 == 0)
    return with_experts(
        spec.with_layers(AttentionSpec, sinks="self_attn.sinks"),
        config,
        read_routing(config),
        router="mlp.router",
        up=STACKED_EXPERTS["up"],
        down=STACKED_EXPERTS["down"],
        other_layouts=(separate_experts("mlp") | {"router": "mlp.router", "interleaved": False},),
        interleaved=True,
        activation="clamped_silu",
        bias=True,
    )
