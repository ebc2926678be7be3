"""Gemma 4: two head sizes, layers that share a KV cache, per-layer embeddings, and experts."""

from dataclasses import replace

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.gemma4_block import Gemma4BlockSpec
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.moe import MoeSpec
from shardline_shard.layers.per_layer_embedding import PerLayerEmbeddingSpec, PerLayerInputSpec
from shardline_shard.layers.vocab import VocabSpec
from shardline_shard.models.families.common import (
    QK_NORMS,
    read_activation,
    read_attention,
    read_layer_types,
    read_routing,
)
from shardline_shard.models.spec import ModelSpec
from shardline_shard.ops.interface import Activation
from shardline_shard.weights.config import Config

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPES = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma4(config: Config) -> ModelSpec:
    config = config.with_defaults(
        head_dim=256, num_attention_heads=8, num_key_value_heads=4, sliding_window=512,
        hidden_size_per_layer_input=256, rope_parameters=_ROPES, vocab_size=262144,
    )  # fmt: skip
    config.require(use_bidirectional_attention="vision")
    count, hidden_size = config.size("num_hidden_layers"), config.size("hidden_size")
    activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    per_layer_size = config.get("hidden_size_per_layer_input", 0)
    experts = _experts(config, activation) if config.get("enable_moe_block", False) else None
    widens = config.get("use_double_wide_mlp", False)
    blocks = [
        Gemma4BlockSpec(
            attention,
            MlpSpec(
                size=config.size("intermediate_size")
                * (2 if widens and attention.kv_source is not None else 1),
                activation=activation,
            ),
            feed_forward_norm="pre_feedforward_layernorm",
            output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
            per_layer_input=PerLayerInputSpec(
                block=index, size=per_layer_size, activation=activation
            )
            if per_layer_size
            else None,
            experts=experts,
        )
        for index, attention in enumerate(_attentions(config, count))
    ]
    per_layer_vocab = config.size("vocab_size_per_layer_input", default=262144)
    return ModelSpec(
        architecture=config.get("model_type", ""),
        context_length=config.size("max_position_embeddings", default=131072),
        hidden_size=hidden_size,
        vocab=VocabSpec(
            config.size("vocab_size"),
            tied=config.get("tie_word_embeddings", True),
            embedding_scale=hidden_size**0.5,
            logit_cap=config.get("final_logit_softcapping", 0.0),
        ),
        blocks=tuple(blocks),
        norm=NormSpec(config.get("rms_norm_eps", 1e-6)),
        per_layer_embedding=PerLayerEmbeddingSpec(per_layer_vocab, count, per_layer_size)
        if per_layer_size
        else None,
        pad_id=config.get("pad_token_id", 0),
    )


def gemma4_unified(config: Config) -> ModelSpec:
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262144)
    lacking = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return gemma4(Config(config.values | lacking, config.source))


def _attentions(config: Config, count: int) -> list[AttentionSpec]:
    default = [_SLIDING if (index + 1) % 6 else _FULL for index in range(count)]
    kinds = [*read_layer_types(config, (_SLIDING, _FULL), default)[:-1], _FULL]
    by_kind = {kind: _attention(config, kind, kinds) for kind in dict.fromkeys(kinds)}
    first_shared = max(0, count - config.get("num_kv_shared_layers", 0))
    sources = {kind: index for index, kind in enumerate(kinds[:first_shared])}
    if sources.keys() != by_kind.keys():
        raise config.error("`num_kv_shared_layers` leaves a type of layer with no cache to read")
    return [
        replace(by_kind[kind], kv_source=sources[kind] if index >= first_shared else None)
        for index, kind in enumerate(kinds)
    ]


def _attention(config: Config, kind: str, kinds: list[str]) -> AttentionSpec:
    values_from_keys = kind == _FULL and config.get("attention_k_eq_v", False)
    own = {"rope_parameters": config.section("rope_parameters").section(kind).values}
    if "per_layer_config" in config.values:  # as transformers saves it, with padded numbers
        listed = config.section("per_layer_config")
        by_index = {key.lstrip("0"): listed.section(key).values for key in listed.values}
        changes = [by_index.get(str(i).lstrip("0"), {}) for i, k in enumerate(kinds) if k == kind]
        known = changes[0].keys() <= {"head_dim", "num_key_value_heads"}
        if not known or any(other != changes[0] for other in changes):
            raise config.error(
                "`per_layer_config` may set only head_dim and num_key_value_heads, and alike for "
                "all layers of one type"
            )
        sizes = changes[0]
    else:
        sizes = {"head_dim": config.size("global_head_dim", default=512)} if kind == _FULL else {}
        if values_from_keys and (kv_heads := config.find(int, "num_global_key_value_heads")):
            sizes["num_key_value_heads"] = kv_heads
    bias = config.get("attention_bias", False)
    return replace(
        read_attention(Config(config.values | own | sizes, config.source)),
        scale=1,
        window=config.size("sliding_window") if kind == _SLIDING else 0,
        sees_ahead=kind == _SLIDING,  # if the tower says that its tiles do
        qk_norms=QK_NORMS,
        value_norm=True,
        values_from_keys=values_from_keys,
        qkv_bias=bias,
        out_bias=bias,
    )


def _experts(config: Config, activation: Activation) -> MoeSpec:
    def separate(parent: str) -> dict[str, object]:
        gate, up, down = (f"{parent}.{{}}.{name}_proj" for name in ("gate", "up", "down"))
        return {"up": (gate, up), "down": down}

    return MoeSpec(
        routing=read_routing(config),
        size=config.size("moe_intermediate_size", "expert_intermediate_size"),
        activation=activation,
        router="router.proj",
        expert_scales="router.per_expert_scale",
        up=("experts.gate_up_proj",) * 2,
        down="experts.down_proj",
        other_layouts=(separate("experts"), separate("moe.experts")),  # as quantizers save them
    )
