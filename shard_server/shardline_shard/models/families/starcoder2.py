from dataclasses import replace

from shardline_shard.models.families.llama import NAMES, llama, windowed
from shardline_shard.models.spec import Spec
from shardline_shard.weights.config import Config


def starcoder2(config: Config) -> Spec:
    config = config.with_defaults(tie_word_embeddings=True, hidden_act="gelu_pytorch_tanh")
    biased = config.get("use_bias", True)
    return replace(
        windowed(llama(config), config),
        names=replace(NAMES, mlp_in=("mlp.c_fc",), mlp_out="mlp.c_proj"),
        norm_eps=config.get("norm_epsilon", 1e-5),
        layer_norm=True,
        norm_bias=True,
        qkv_bias=biased,
        attention_out_bias=biased,
        mlp_bias=biased,
    )
