"""GPT-2, and its multi-query descendants SantaCoder and StarCoder."""

from dataclasses import replace

from shardline_shard.models.spec import LayerSpec, Names, Spec, read_activation, read_head_size
from shardline_shard.weights.config import Config

NAMES = Names(
    prefixes=("transformer.",),
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",) * 3,
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    transposed=True,
)
_APART = ("attn.q_attn", "attn.kv_attn", "attn.kv_attn")


def gpt2(config: Config) -> Spec:
    kind = config.get("attention_head_type", "multihead")
    if kind not in ("multihead", "multiquery"):
        raise config.error(f"`attention_head_type` {kind!r} is not supported")
    hidden_size, heads = config.size("n_embd"), config.size("n_head")
    head_size = read_head_size(config, "n_embd", "n_head")
    scale = head_size**-0.5 if config.get("scale_attn_weights", True) else 1.0
    by_layer = config.get("scale_attn_by_inverse_layer_idx", False)
    return Spec(
        architecture="gpt2",
        names=NAMES,
        other_names=(replace(NAMES, qkv=_APART),),
        vocab_size=config.size("vocab_size"),
        context_length=config.size("n_positions"),
        hidden_size=hidden_size,
        mlp_size=config.size("n_inner", default=4 * hidden_size),
        heads=heads,
        kv_heads=1 if kind == "multiquery" else heads,
        head_size=head_size,
        layers=tuple(
            LayerSpec(scale / (layer + 1 if by_layer else 1))
            for layer in range(config.size("n_layer"))
        ),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        activation=read_activation(config, "activation_function", "gelu_new"),
        tied=config.get("tie_word_embeddings", True),
        layer_norm=True,
        norm_bias=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


def gpt_bigcode(config: Config) -> Spec:
    config = config.with_defaults(activation_function="gelu_pytorch_tanh")
    config.require(scale_attn_by_inverse_layer_idx=False)
    spec, shared = gpt2(config), config.get("multi_query", True)
    # Checkpoints converted from SantaCoder's own code keep its class name, and its matrices.
    converted = str((config.find(list, "architectures") or [""])[0]).startswith("GPT2")
    names = replace(NAMES, transposed=converted, qkv_by_head=not shared)
    return replace(
        spec,
        architecture="gpt_bigcode",
        names=names,
        other_names=(replace(names, qkv=_APART),),
        kv_heads=1 if shared else spec.heads,
    )
