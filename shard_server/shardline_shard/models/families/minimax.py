"""MiniMax-M2: sigmoid routing, and a QK norm over all heads at once."""

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.models.families.common import (
    QK_NORMS,
    STACKED_EXPERTS,
    read_routing,
    separate_experts,
    with_experts,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def minimax_m2(config: Config) -> ModelSpec:
    config = config.with_defaults(head_dim=128, rope_theta=5e6)
    config.require(
        scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_layer",
        shared_intermediate_size=0, sliding_window=None,
    )  # fmt: skip
    return with_experts(
        llama(config).with_layers(AttentionSpec, qk_norms=QK_NORMS, qk_norm_spans_heads=True),
        config,
        read_routing(config, sigmoid=True),
        **separate_experts("block_sparse_moe", "w1", "w3", "w2"),
        score_correction_bias="block_sparse_moe.e_score_correction_bias",
        other_layouts=(STACKED_EXPERTS | {"score_correction_bias": "mlp.e_score_correction_bias"},),
    )
