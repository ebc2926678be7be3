"""Llama, from which most other families differ by a few settings."""

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.block import BlockSpec
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.rope import Rope
from shardline_shard.layers.vocab import VocabSpec
from shardline_shard.models.families.common import read_activation, read_head_size
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def llama(config: Config) -> ModelSpec:
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.find(int, "head_dim") or read_head_size(
        config, "hidden_size", "num_attention_heads"
    )
    rope = Rope.from_config(config, head_size)
    attention = AttentionSpec(
        heads=heads,
        kv_heads=config.size("num_key_value_heads", default=heads),
        head_size=head_size,
        scale=head_size**-0.5,
        rope=rope,
        qkv_bias=config.get("attention_bias", False),
        out_bias=config.get("attention_bias", False),
    )
    mlp = MlpSpec(
        size=config.size("intermediate_size"),
        activation=read_activation(config, "hidden_act", "silu"),
        bias=config.get("mlp_bias", False),
    )
    stated_context = config.size("max_position_embeddings", default=2048)
    return ModelSpec(
        architecture=config.get("model_type", ""),
        context_length=max(stated_context, rope.context_length),
        hidden_size=hidden_size,
        vocab=VocabSpec(config.size("vocab_size"), tied=config.get("tie_word_embeddings", False)),
        blocks=(BlockSpec(attention, mlp),) * config.size("num_hidden_layers"),
        norm=NormSpec(config.get("rms_norm_eps", 1e-6)),
    )
