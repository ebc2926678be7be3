"""Llama, which most other families are a few changes to."""

from collections.abc import Callable
from dataclasses import replace

from shardline_shard.models.rope import Rope
from shardline_shard.models.spec import LayerSpec, Names, Spec, read_activation, read_head_size
from shardline_shard.weights.config import Config

NAMES = Names(
    prefixes=("model.",),
    embedding="embed_tokens",
    final_norm="norm",
    layers="layers",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
)
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def llama(config: Config) -> Spec:
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.find(int, "head_dim") or read_head_size(
        config, "hidden_size", "num_attention_heads"
    )
    rope = Rope.from_config(config, head_size)
    layer = LayerSpec(head_size**-0.5, rope)
    stated_context = config.size("max_position_embeddings", default=2048)
    return Spec(
        architecture=config.get("model_type", ""),
        names=NAMES,
        vocab_size=config.size("vocab_size"),
        context_length=max(stated_context, rope.context_length),
        hidden_size=hidden_size,
        mlp_size=config.size("intermediate_size"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", default=heads),
        head_size=head_size,
        layers=(layer,) * config.size("num_hidden_layers"),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        activation=read_activation(config, "hidden_act", "silu"),
        tied=config.get("tie_word_embeddings", False),
        qkv_bias=config.get("attention_bias", False),
        attention_out_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
    )


def windowed(spec: Spec, config: Config, slides: Callable[[int], bool] = lambda _: True) -> Spec:
    """`slides` says which layers have the window, where the config does not."""
    count = len(spec.layers)
    kinds = config.find(list, "layer_types") or [
        "sliding_attention" if slides(i) else "full_attention" for i in range(count)
    ]
    if len(kinds) < count or any(k not in ("sliding_attention", "full_attention") for k in kinds):
        raise config.error(
            f"`layer_types` must be sliding_attention or full_attention for each of {count} layers"
        )
    window = config.size("sliding_window") if config.get("sliding_window", 0) else 0
    layers = [
        replace(layer, window=window if kind == "sliding_attention" else 0)
        for layer, kind in zip(spec.layers, kinds, strict=False)
    ]
    return replace(spec, layers=tuple(layers))
