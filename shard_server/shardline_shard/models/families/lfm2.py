"""LFM2 and its MoE: most blocks have a short convolution in place of attention."""

from dataclasses import replace

from shardline_shard.layers.block import BlockSpec
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.short_conv import ShortConvSpec
from shardline_shard.layers.vocab import VocabSpec
from shardline_shard.models.families.common import (
    read_attention,
    read_context_length,
    read_layer_types,
    read_routing,
    separate_experts,
    with_experts,
)
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def lfm2(config: Config) -> ModelSpec:
    config = config.with_defaults(rope_theta=1e6)
    hidden_size = config.size("hidden_size")
    attention = replace(
        read_attention(config, default_kv_heads=8),
        out="self_attn.out_proj",
        qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    )
    kernel_size = config.size("conv_L_cache", default=3)
    conv = ShortConvSpec(kernel_size=kernel_size, bias=config.get("conv_bias", False))
    mlp = MlpSpec(
        size=_mlp_size(config),
        activation="silu",
        up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
    )
    # The first configs spell some keys differently, and those spellings win.
    tied = config.find(bool, "tie_embedding", "tie_word_embeddings") is not False
    return ModelSpec(
        architecture=config.get("model_type", ""),
        context_length=read_context_length(config, attention.rope, default=128_000),
        hidden_size=hidden_size,
        vocab=VocabSpec(config.size("vocab_size"), tied),
        blocks=tuple(
            BlockSpec(conv if kind == "conv" else attention, mlp, "operator_norm", "ffn_norm")
            for kind in _layer_types(config)
        ),
        norm=NormSpec(config.get("norm_eps", 1e-5)),
        final_norm="embedding_norm",
    )


def lfm2_moe(config: Config) -> ModelSpec:
    experts, dense = "feed_forward.experts", config.get("num_dense_layers", 2)
    has_bias = config.get("use_expert_bias", True)
    return with_experts(
        lfm2(Config(config.values | {"block_auto_adjust_ff_dim": False}, config.source)),
        config,
        read_routing(config, sigmoid=True, renormalize=config.get("norm_topk_prob", True)),
        sparse=lambda index: index >= dense,
        **separate_experts("feed_forward", "w1", "w3", "w2"),
        score_correction_bias="feed_forward.expert_bias" if has_bias else None,
        scale=config.get("routed_scaling_factor", 1.0),
        other_layouts=({"up": (f"{experts}.gate_up_proj",) * 2, "down": f"{experts}.down_proj"},),
    )


def _layer_types(config: Config) -> list[str]:
    indices = range(config.size("num_hidden_layers"))
    listed = config.find(list, "full_attn_idxs")
    default = ["full_attention" if listed is None or i in listed else "conv" for i in indices]
    return read_layer_types(config, ("conv", "full_attention"), default)


def _mlp_size(config: Config) -> int:
    """The config states a larger size, from which the real one follows."""
    size = config.size("block_ff_dim", "intermediate_size")
    if not config.get("block_auto_adjust_ff_dim", True):
        return size
    size, config = 2 * size // 3, config.with_defaults(block_ffn_dim_multiplier=1.0)
    if (multiplier := config.find(float, "block_ffn_dim_multiplier")) is not None:
        size = int(multiplier * size)
        size += -size % config.size("block_multiple_of", default=256)
    formula = "intermediate_size * block_ffn_dim_multiplier * 2/3"
    return config.checked(int, formula, size, range_of="intermediate_size")
