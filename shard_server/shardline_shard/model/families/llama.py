from shardline_shard.model.rope import Rope
from shardline_shard.model.spec import Names, Spec, read_activation
from shardline_shard.weights.config import Config

NAMES = Names(
    prefix="model.",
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


def llama(config: Config) -> Spec:
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.size("head_dim", default=hidden_size // heads)
    return Spec(
        architecture="llama",
        names=NAMES,
        vocab_size=config.size("vocab_size"),
        context_length=config.size("max_position_embeddings", default=2048),
        hidden_size=hidden_size,
        mlp_size=config.size("intermediate_size"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", default=heads),
        head_size=head_size,
        attention_scales=(head_size**-0.5,) * config.size("num_hidden_layers"),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        activation=read_activation(config, "hidden_act", "silu"),
        gated=True,
        tied=config.get("tie_word_embeddings", False),
        rope=Rope.from_config(config, head_size),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
    )
