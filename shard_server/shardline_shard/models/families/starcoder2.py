"""StarCoder2: Llama with LayerNorm, biases and an MLP without a gate."""

from dataclasses import replace

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.models.families.common import (
    with_sliding_window,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def starcoder2(config: Config) -> ModelSpec:
    config = config.with_defaults(tie_word_embeddings=True, hidden_act="gelu_pytorch_tanh")
    bias = config.get("use_bias", True)
    spec = (
        with_sliding_window(llama(config), config)
        .with_layers(AttentionSpec, qkv_bias=bias, out_bias=bias)
        .with_layers(MlpSpec, up=("mlp.c_fc",), down="mlp.c_proj", bias=bias)
    )
    return replace(
        spec, norm=NormSpec(config.get("norm_epsilon", 1e-5), layer_norm=True, bias=True)
    )
