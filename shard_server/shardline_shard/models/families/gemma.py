"""Gemma 1, 2 and 3."""

from dataclasses import replace

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.rope import Rope
from shardline_shard.models.families.common import (
    QK_NORMS,
    read_activation,
    with_sliding_window,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def gemma(config: Config) -> ModelSpec:
    config = config.with_defaults(head_dim=256, tie_word_embeddings=True, hidden_act="gelu")
    config.require(use_bidirectional_attention=False)
    spec = llama(config)
    if config.get("hidden_act", "") == "gelu":  # the first configs mean its tanh form
        spec = spec.with_layers(MlpSpec, activation="gelu_tanh")
    return replace(
        spec,
        norm=replace(spec.norm, weight_offset=1),
        vocab=replace(spec.vocab, embedding_scale=spec.hidden_size**0.5),
    )


def _gemma2_or_3(config: Config) -> ModelSpec:
    spec = gemma(config).with_blocks(
        feed_forward_norm="pre_feedforward_layernorm",
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    )
    spec = spec.with_layers(
        AttentionSpec,
        scale=config.get("query_pre_attn_scalar", 256.0) ** -0.5,
        score_cap=config.get("attn_logit_softcapping", 0.0),
    )
    activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    return replace(
        spec.with_layers(MlpSpec, activation=activation),
        vocab=replace(spec.vocab, logit_cap=config.get("final_logit_softcapping", 0.0)),
    )


def gemma2(config: Config) -> ModelSpec:
    config = config.with_defaults(
        sliding_window=4096, attn_logit_softcapping=50, final_logit_softcapping=30
    )
    return with_sliding_window(_gemma2_or_3(config), config, lambda index: index % 2 == 0)


def gemma3(config: Config) -> ModelSpec:
    config = config.with_defaults(
        model_type="gemma3_text", vocab_size=262208, num_attention_heads=8, num_key_value_heads=4,
        max_position_embeddings=131072, sliding_window=4096, rope_theta=1e6,
    )  # fmt: skip
    config.require(attn_logit_softcapping=None)
    # Full and sliding layers have different RoPE settings.
    ropes = config.section("rope_parameters")
    full = config.values | {"rope_parameters": ropes.section("full_attention").values}
    sliding = {
        "rope_theta": config.get("rope_local_base_freq", 10000.0),
        "rope_parameters": ropes.section("sliding_attention").values,
    }
    period = config.size("sliding_window_pattern", default=6)
    spec = _gemma2_or_3(Config(full, config.source))
    spec = spec.with_layers(AttentionSpec, qk_norms=QK_NORMS, sees_ahead=True)
    spec = with_sliding_window(spec, config, lambda index: (index + 1) % period != 0)
    head_size = next(spec.layers(AttentionSpec)).head_size
    rope = Rope.from_config(Config(sliding, config.source), head_size)
    return spec.map_layers(
        AttentionSpec, lambda _, layer: replace(layer, rope=rope) if layer.window else layer
    )
