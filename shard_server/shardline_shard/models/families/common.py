"""Reads the settings that several families share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.moe import MoeSpec
from shardline_shard.layers.rope import Rope
from shardline_shard.models.spec import ModelSpec
from shardline_shard.ops.interface import Activation, Routing
from shardline_shard.weights.config import Config

QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
# How transformers holds experts in memory, and saves them if it is told to.
STACKED_EXPERTS: dict[str, Any] = {
    "router": "mlp.gate",
    "up": ("mlp.experts.gate_up_proj",) * 2,
    "down": "mlp.experts.down_proj",
}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def read_head_size(config: Config, hidden_key: str, heads_key: str) -> int:
    """For a config that does not state it."""
    size = config.size(hidden_key) // config.size(heads_key)
    return config.checked(int, f"{hidden_key} / {heads_key}", size, range_of="head_dim")


def read_attention(config: Config, default_kv_heads: int | None = None) -> AttentionSpec:
    """Attention with RoPE, from Llama's keys. By default each query head has a KV head."""
    heads = config.size("num_attention_heads")
    head_size = config.find(int, "head_dim") or read_head_size(
        config, "hidden_size", "num_attention_heads"
    )
    return AttentionSpec(
        heads=heads,
        head_size=head_size,
        scale=head_size**-0.5,
        rope=Rope.from_config(config, head_size),
        kv_heads=config.size("num_key_value_heads", default=default_kv_heads or heads),
    )


def read_context_length(config: Config, attention: AttentionSpec, default: int) -> int:
    """RoPE scaling may extend the context past the length that the config states."""
    stated = config.size("max_position_embeddings", default=default)
    return max(stated, attention.rope.context_length if attention.rope else 0)


def read_activation(config: Config, key: str, default: str) -> Activation:
    name = config.get(key, default)
    if name not in _ACTIVATIONS:
        raise config.error(f"`{key}` {name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_layer_types(config: Config, allowed: tuple[str, ...], default: list[str]) -> list[str]:
    """One of `allowed` for each block."""
    kinds = config.find(list, "layer_types") or default
    if len(kinds) < len(default) or any(kind not in allowed for kind in kinds):
        raise config.error(
            f"`layer_types` must be {' or '.join(allowed)} for each of {len(default)} layers"
        )
    return kinds[: len(default)]


def with_sliding_window(
    spec: ModelSpec, config: Config, slides: Callable[[int], bool] = lambda _: True
) -> ModelSpec:
    """`slides` says which blocks have the window, unless the config lists them."""
    sliding, full = "sliding_attention", "full_attention"
    default = [sliding if slides(index) else full for index in range(len(spec.blocks))]
    kinds = read_layer_types(config, (sliding, full), default)
    window = config.size("sliding_window") if config.get("sliding_window", 0) else 0
    return spec.map_layers(
        AttentionSpec, lambda i, layer: replace(layer, window=window if kinds[i] == sliding else 0)
    )


def separate_experts(
    parent: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, Any]:
    """The layout in which each expert has its own modules, under `parent`.experts.N."""
    gate, up, down = (f"{parent}.experts.{{}}.{module}" for module in (gate, up, down))
    return {"router": f"{parent}.gate", "up": (gate, up), "down": down}


def with_experts(
    spec: ModelSpec,
    config: Config,
    *,
    sparse: Callable[[int], bool] = lambda _: True,
    sigmoid: bool = False,
    renormalize: bool = True,
    **fields: Any,
) -> ModelSpec:
    """Replaces the MLP of each `sparse` block by experts. `fields` are MoeSpec's."""
    count = config.size("num_local_experts", "num_experts")
    top_k = config.size("num_experts_per_tok", "experts_per_token")
    if top_k > count:
        raise config.error(f"`num_experts_per_tok` is {top_k}, but there are only {count} experts")
    mlp = next(spec.layers(MlpSpec))
    defaults: dict[str, Any] = {
        "activation": mlp.activation,
        "bias": mlp.bias,
        "other_layouts": (STACKED_EXPERTS,),
    }
    moe = MoeSpec(
        routing=Routing(count, top_k, sigmoid, renormalize),
        size=config.size("moe_intermediate_size", "intermediate_size"),
        **defaults | fields,
    )
    return spec.map_layers(MlpSpec, lambda index, dense: moe if sparse(index) else dense)
