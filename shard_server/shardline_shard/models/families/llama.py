"""Llama, from which most other families differ by a few settings."""

from dataclasses import replace

from shardline_shard.layers.block import BlockSpec
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.vocab import VocabSpec
from shardline_shard.models.families.common import (
    read_activation,
    read_attention,
    read_context_length,
)
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def llama(config: Config) -> ModelSpec:
    hidden_size, attention = config.size("hidden_size"), read_attention(config)
    bias = config.get("attention_bias", False)
    attention = replace(attention, qkv_bias=bias, out_bias=bias)
    mlp = MlpSpec(
        size=config.size("intermediate_size"),
        activation=read_activation(config, "hidden_act", "silu"),
        bias=config.get("mlp_bias", False),
    )
    return ModelSpec(
        architecture=config.get("model_type", ""),
        context_length=read_context_length(config, attention.rope, default=2048),
        hidden_size=hidden_size,
        vocab=VocabSpec(config.size("vocab_size"), tied=config.get("tie_word_embeddings", False)),
        blocks=(BlockSpec(attention, mlp),) * config.size("num_hidden_layers"),
        norm=NormSpec(config.get("rms_norm_eps", 1e-6)),
    )
