"""Reads the settings that several families share."""

import math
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
    "relu2": "relu2",
}
_OLD_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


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


def read_context_length(config: Config, rope: Rope | None, default: int) -> int:
    """RoPE scaling may extend the context past the length that the config states."""
    stated = config.size("max_position_embeddings", default=default)
    return max(stated, rope.context_length if rope else 0)


def with_mrope(spec: ModelSpec, config: Config, default: list[int]) -> ModelSpec:
    """For text, M-RoPE's three positions are equal, which leaves plain RoPE."""
    settings = config.section("rope_parameters").values | config.section("rope_scaling").values
    rope = Config({"mrope_section": default} | settings, config.source)
    rope.require(mrope_interleaved=True)
    return replace(spec, mrope_sections=tuple(map(int, rope.numbers("mrope_section", 3))))


def read_activation(config: Config, key: str, default: str) -> Activation:
    name = config.get(key, default)
    if name not in _ACTIVATIONS:
        raise config.error(f"`{key}` {name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_layer_types(config: Config, allowed: tuple[str, ...], default: list[str]) -> list[str]:
    """One of `allowed` for each block."""
    listed = config.find(list, "layer_types", "layers_block_type") or default
    kinds = [_OLD_LAYER_TYPES.get(str(kind), str(kind)) for kind in listed]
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


def read_routing(config: Config, sigmoid: bool = False, renormalize: bool = True) -> Routing:
    count = config.size("num_local_experts", "num_experts", "n_routed_experts")
    top_k = config.size("num_experts_per_tok", "experts_per_token", "top_k_experts")
    if top_k > count:
        raise config.error(f"`num_experts_per_tok` is {top_k}, but there are only {count} experts")
    return Routing(count, top_k, sigmoid, renormalize)


def read_grouped_routing(config: Config) -> Routing:
    """DeepSeek V3's, which several later families have too."""
    config.require(scoring_func="sigmoid", topk_method="noaux_tc")
    routing = read_routing(config, True, config.get("norm_topk_prob", True))
    groups, top_groups = config.size("n_group", default=1), config.size("topk_group", default=1)
    size, left_over = divmod(routing.experts, groups)
    if top_groups < groups and (left_over or size < 2 or top_groups * size < routing.top_k):
        raise config.error(
            f"`n_group` {groups} and `topk_group` {top_groups} do not fit a choice of "
            f"{routing.top_k} among {routing.experts} experts"
        )
    return (
        replace(routing, groups=groups, top_groups=top_groups) if top_groups < groups else routing
    )


def shared_expert(module: str, size: int, activation: Activation) -> MlpSpec:
    up = f"{module}.gate_proj", f"{module}.up_proj"
    return MlpSpec(size=size, activation=activation, up=up, down=f"{module}.down_proj")


def with_experts(
    spec: ModelSpec,
    config: Config,
    routing: Routing,
    *,
    sparse: Callable[[int], bool] = lambda _: True,
    **fields: Any,
) -> ModelSpec:
    """Replaces the MLP of each `sparse` block by experts. `fields` are MoeSpec's."""
    mlp = next(spec.layers(MlpSpec))
    defaults: dict[str, Any] = {
        "activation": mlp.activation,
        "bias": mlp.bias,
        "other_layouts": (STACKED_EXPERTS,),
    }
    size = config.size("moe_intermediate_size", "intermediate_size")
    moe = MoeSpec(routing=routing, size=size, **defaults | fields)
    return spec.map_layers(MlpSpec, lambda index, dense: moe if sparse(index) else dense)


def read_step_limits(config: Config) -> tuple[float, float]:
    """Of Mamba2. JSON has no infinity, so transformers writes an object for it."""
    listed = config.find(list, "time_step_limit", "mamba_dt_limit") or [0, math.inf]
    limits = [math.inf if x == {"__float__": "Infinity"} else x for x in listed]
    if [type(x) in (int, float) for x in limits] != [True] * 2 or not 0 <= limits[0] <= limits[1]:
        raise config.error("`time_step_limit` must be two rising numbers, from 0 on")
    return float(min(limits[0], 1e30)), float(min(limits[1], 1e30))
