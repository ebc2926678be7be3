from dataclasses import replace

from shardline_shard.models.families.llama import NAMES, llama, windowed
from shardline_shard.models.spec import Spec
from shardline_shard.weights.config import Config


def phi2(config: Config) -> Spec:
    config = config.with_defaults(partial_rotary_factor=0.5, hidden_act="gelu_new")
    config.require(qk_layernorm=False)
    names = replace(
        NAMES, final_norm="final_layernorm", attention_out="self_attn.dense", mlp_norm=None,
        mlp_in=("mlp.fc1",), mlp_out="mlp.fc2",
    )  # fmt: skip
    return replace(
        llama(config), names=names, norm_eps=config.get("layer_norm_eps", 1e-5), layer_norm=True,
        norm_bias=True, qkv_bias=True, attention_out_bias=True, mlp_bias=True, head_bias=True,
    )  # fmt: skip


def phi3(config: Config) -> Spec:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    names = replace(
        NAMES,
        qkv=("self_attn.qkv_proj",) * 3,
        mlp_in=("mlp.gate_up_proj",) * 2,
        attention_out_first=True,
    )
    apart = replace(names, mlp_in=NAMES.mlp_in, for_gptq=True)
    return replace(windowed(llama(config), config), names=names, other_names=(apart,))
