from shardline_shard.model.spec import Names, Spec, read_activation
from shardline_shard.weights.config import Config

NAMES = Names(
    prefix="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    transposed=True,
)


def gpt2(config: Config) -> Spec:
    if config.get("attention_head_type", "multihead") != "multihead":
        raise config.error("multi-query GPT-2 (`attention_head_type`) is not supported")
    hidden_size, heads = config.size("n_embd"), config.size("n_head")
    scale = (hidden_size // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
    by_layer = config.get("scale_attn_by_inverse_layer_idx", False)
    return Spec(
        architecture="gpt2",
        names=NAMES,
        vocab_size=config.size("vocab_size"),
        context_length=config.size("n_positions"),
        hidden_size=hidden_size,
        mlp_size=config.size("n_inner", default=4 * hidden_size),
        heads=heads,
        kv_heads=heads,
        head_size=hidden_size // heads,
        attention_scales=tuple(
            scale / (layer + 1 if by_layer else 1) for layer in range(config.size("n_layer"))
        ),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        activation=read_activation(config, "activation_function", "gelu_new"),
        gated=False,
        tied=config.get("tie_word_embeddings", True),
        centered_norm=True,
        norm_bias=True,
        attention_bias=True,
        mlp_bias=True,
    )
