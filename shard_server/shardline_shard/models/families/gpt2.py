"""GPT-2, and its multi-query descendants SantaCoder and StarCoder."""

from dataclasses import replace

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.block import BlockSpec
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.vocab import VocabSpec
from shardline_shard.models.families.common import (
    read_activation,
    read_head_size,
)
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def gpt2(config: Config) -> ModelSpec:
    kind = config.get("attention_head_type", "multihead")
    if kind not in ("multihead", "multiquery"):
        raise config.error(f"`attention_head_type` {kind!r} is not supported")
    hidden_size, heads = config.size("n_embd"), config.size("n_head")
    head_size = read_head_size(config, "n_embd", "n_head")
    attention = AttentionSpec(
        heads=heads,
        kv_heads=1 if kind == "multiquery" else heads,
        head_size=head_size,
        scale=head_size**-0.5 if config.get("scale_attn_weights", True) else 1.0,
        qkv=("attn.c_attn",) * 3,
        other_layouts=({"qkv": ("attn.q_attn", "attn.kv_attn", "attn.kv_attn")},),
        out="attn.c_proj",
        transposed=True,
        qkv_bias=True,
        out_bias=True,
    )
    mlp = MlpSpec(
        size=config.size("n_inner", default=4 * hidden_size),
        activation=read_activation(config, "activation_function", "gelu_new"),
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        transposed=True,
        bias=True,
    )
    tied = config.get("tie_word_embeddings", True)
    spec = ModelSpec(
        architecture="gpt2",
        context_length=config.size("n_positions"),
        hidden_size=hidden_size,
        vocab=VocabSpec(config.size("vocab_size"), tied, embedding="wte", positions="wpe"),
        blocks=(BlockSpec(attention, mlp, "ln_1", "ln_2"),) * config.size("n_layer"),
        norm=NormSpec(config.get("layer_norm_epsilon", 1e-5), layer_norm=True, bias=True),
        prefixes=("transformer.",),
        blocks_name="h",
        final_norm="ln_f",
    )
    if not config.get("scale_attn_by_inverse_layer_idx", False):
        return spec
    return spec.map_layers(
        AttentionSpec, lambda index, layer: replace(layer, scale=layer.scale / (index + 1))
    )


def gpt_bigcode(config: Config) -> ModelSpec:
    config = config.with_defaults(activation_function="gelu_pytorch_tanh")
    config.require(scale_attn_by_inverse_layer_idx=False)
    spec, multi_query = gpt2(config), config.get("multi_query", True)
    # Checkpoints converted from SantaCoder's own code keep GPT-2's class name and its transposes.
    transposed = str((config.find(list, "architectures") or [""])[0]).startswith("GPT2")
    spec = spec.with_layers(
        AttentionSpec,
        kv_heads=1 if multi_query else config.size("n_head"),
        qkv_by_head=not multi_query,
        transposed=transposed,
    )
    return replace(spec.with_layers(MlpSpec, transposed=transposed), architecture="gpt_bigcode")
