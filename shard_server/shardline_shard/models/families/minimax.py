from dataclasses import replace

from shardline_shard.models.families.llama import NAMES, QK_NORMS, llama
from shardline_shard.models.families.moe import with_experts
from shardline_shard.models.spec import Spec
from shardline_shard.weights.config import Config


def minimax_m2(config: Config) -> Spec:
    config = config.with_defaults(head_dim=128, rope_theta=5e6)
    config.require(
        scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_layer",
        shared_intermediate_size=0, sliding_window=None,
    )  # fmt: skip
    names = replace(
        NAMES, qk_norms=QK_NORMS, score_correction_bias="block_sparse_moe.e_score_correction_bias"
    )
    spec = replace(llama(config), names=names, qk_norm_spans_heads=True)
    return with_experts(spec, config, "block_sparse_moe", ("w1", "w3", "w2"), sigmoid=True)
