from dataclasses import replace

from shardline_shard.models.families.gpt2 import NAMES
from shardline_shard.models.spec import LayerSpec, Spec, read_head_size
from shardline_shard.weights.config import Config

_NAMES = replace(
    NAMES,
    positions=None,
    qkv=("attn.q", "attn.kv", "attn.kv"),
    mlp_in=("mlp.gate_up_proj",) * 2,
    transposed=False,
)
_EARLY = replace(
    _NAMES, qkv=("attn.q", "attn.k", "attn.v"), mlp_in=("mlp.linear_1", "mlp.linear_3")
)


def refact(config: Config) -> Spec:
    hidden_size, heads = config.size("n_embd"), config.size("n_head")
    head_size = read_head_size(config, "n_embd", "n_head")
    config.require(multi_query=True)
    return Spec(
        architecture="gpt_refact",
        names=_NAMES,
        other_names=(_EARLY,),
        vocab_size=config.size("vocab_size"),
        context_length=config.size("n_positions"),
        hidden_size=hidden_size,
        mlp_size=-(-(8 * hidden_size // 3) // 256) * 256,
        heads=heads,
        kv_heads=1,
        head_size=head_size,
        layers=(LayerSpec(head_size**-0.5),) * config.size("n_layer"),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        activation="silu",
        tied=False,
        layer_norm=True,  # as the model was trained, though llama.cpp runs RMSNorm
        alibi=True,
    )
