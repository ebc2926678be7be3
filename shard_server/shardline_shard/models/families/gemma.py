from dataclasses import replace

from shardline_shard.models.families.llama import NAMES, QK_NORMS, llama, windowed
from shardline_shard.models.rope import Rope
from shardline_shard.models.spec import Spec, read_activation
from shardline_shard.weights.config import Config

_NAMES = replace(
    NAMES,
    prefixes=("language_model.", "model."),
    mlp_norm="pre_feedforward_layernorm",
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)


def gemma(config: Config) -> Spec:
    config = config.with_defaults(head_dim=256, tie_word_embeddings=True, hidden_act="gelu")
    config.require(use_bidirectional_attention=False)
    spec = llama(config)
    # The first configs say "gelu", and mean its tanh form.
    activation = "gelu_tanh" if spec.activation == "gelu" else spec.activation
    return replace(
        spec, activation=activation, norm_offset=1, embedding_scale=spec.hidden_size**0.5
    )


def _second_generation(config: Config) -> Spec:
    spec, scale = gemma(config), config.get("query_pre_attn_scalar", 256.0) ** -0.5
    return replace(
        spec,
        names=_NAMES,
        layers=tuple(replace(layer, scale=scale) for layer in spec.layers),
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        score_cap=config.get("attn_logit_softcapping", 0.0),
        logit_cap=config.get("final_logit_softcapping", 0.0),
    )


def gemma2(config: Config) -> Spec:
    config = config.with_defaults(
        sliding_window=4096, attn_logit_softcapping=50, final_logit_softcapping=30
    )
    return windowed(_second_generation(config), config, lambda layer: layer % 2 == 0)


def gemma3(config: Config) -> Spec:
    """Of a checkpoint that also sees images, only the text model."""
    if "text_config" in config.values:
        config = config.section("text_config")
    config = config.with_defaults(
        model_type="gemma3_text", vocab_size=262208, num_attention_heads=8, num_key_value_heads=4,
        max_position_embeddings=131072, sliding_window=4096, rope_theta=1e6,
    )  # fmt: skip
    config.require(attn_logit_softcapping=None)
    ropes = config.section("rope_parameters")
    full = config.values | {"rope_parameters": ropes.section("full_attention").values}
    local = {
        "rope_theta": config.get("rope_local_base_freq", 10000.0),
        "rope_parameters": ropes.section("sliding_attention").values,
    }
    period = config.size("sliding_window_pattern", default=6)
    spec = _second_generation(Config(full, config.source))
    spec = windowed(spec, config, lambda layer: (layer + 1) % period != 0)
    rope = Rope.from_config(Config(local, config.source), spec.head_size)
    layers = tuple(replace(x, rope=rope) if x.window else x for x in spec.layers)
    return replace(spec, names=replace(_NAMES, qk_norms=QK_NORMS), layers=layers)
