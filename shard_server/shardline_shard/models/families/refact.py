"""Refact: multi-query attention with ALiBi, under GPT-2's names."""

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.block import BlockSpec
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.vocab import VocabSpec
from shardline_shard.models.families.common import read_head_size
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def refact(config: Config) -> ModelSpec:
    hidden_size, heads = config.size("n_embd"), config.size("n_head")
    head_size = read_head_size(config, "n_embd", "n_head")
    config.require(multi_query=True)
    # The other layouts are those of its first release.
    attention = AttentionSpec(
        heads=heads,
        kv_heads=1,
        head_size=head_size,
        scale=head_size**-0.5,
        alibi=True,
        qkv=("attn.q", "attn.kv", "attn.kv"),
        other_layouts=({"qkv": ("attn.q", "attn.k", "attn.v")},),
        out="attn.c_proj",
    )
    mlp = MlpSpec(
        size=-(-(8 * hidden_size // 3) // 256) * 256,
        activation="silu",
        up=("mlp.gate_up_proj",) * 2,
        other_layouts=({"up": ("mlp.linear_1", "mlp.linear_3")},),
        down="mlp.c_proj",
    )
    return ModelSpec(
        architecture="gpt_refact",
        context_length=config.size("n_positions"),
        hidden_size=hidden_size,
        vocab=VocabSpec(config.size("vocab_size"), tied=False, embedding="wte"),
        blocks=(BlockSpec(attention, mlp, "ln_1", "ln_2"),) * config.size("n_layer"),
        # LayerNorm, as the model was trained, though llama.cpp runs it with RMSNorm.
        norm=NormSpec(config.get("layer_norm_epsilon", 1e-5), layer_norm=True),
        prefixes=("transformer.",),
        blocks_name="h",
        final_norm="ln_f",
    )
