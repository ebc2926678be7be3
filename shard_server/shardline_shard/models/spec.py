from dataclasses import dataclass

from shardline_shard.models.rope import Rope
from shardline_shard.ops.interface import Activation, Routing
from shardline_shard.weights.config import Config

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class Names:
    """Modules in the checkpoint. Those from `attention_norm` on are under `layers`.i.

    Where one module is named for several parts, it stacks them in that order.
    """

    prefixes: tuple[str, ...]  # which some writers leave out
    embedding: str
    final_norm: str
    layers: str
    attention_norm: str
    qkv: tuple[str, str, str]
    attention_out: str
    mlp_norm: str | None  # without one, the MLP runs beside the attention, on the same input
    mlp_in: tuple[str, ...]  # gate and up, or only up
    mlp_out: str
    qk_norms: tuple[str, str] | None = None
    post_norms: tuple[str, str] | None = None  # of the attention's output, and of the MLP's
    sinks: str | None = None
    router: str = ""
    score_correction_bias: str | None = None  # a bias that only picks the experts
    expert_in: tuple[str, ...] = ()  # with {} for the expert's number, or one tensor for all
    expert_out: str = ""
    head: str = "lm_head"
    positions: str | None = None  # learned position embeddings
    transposed: bool = False  # the layers' float matrices are [inputs, outputs]
    attention_out_first: bool = False  # transformers creates it before the queries
    qkv_by_head: bool = False  # stacked head by head, not part by part
    experts_interleaved: bool = False  # gate and up take turns, in a tensor [inputs, outputs]
    for_gptq: bool = False  # the only layout that GPTQModel loads, and so the one to write


@dataclass(frozen=True)
class MoeSpec:
    routing: Routing
    size: int  # of one expert's MLP


@dataclass(frozen=True)
class LayerSpec:
    scale: float  # of attention scores
    rope: Rope | None = None
    window: int = 0
    moe: MoeSpec | None = None


@dataclass(frozen=True)
class Spec:
    """All that the decoder needs to know of a model."""

    architecture: str
    names: Names
    vocab_size: int
    context_length: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    activation: Activation
    tied: bool
    other_names: tuple[Names, ...] = ()  # of the same model, as other writers lay it out
    layer_norm: bool = False
    norm_offset: float = 0  # added to every norm's weight
    norm_bias: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False  # also of routers and experts
    head_bias: bool = False
    qk_norm_spans_heads: bool = False
    alibi: bool = False
    embedding_scale: float = 1
    score_cap: float = 0
    logit_cap: float = 0


def read_head_size(config: Config, hidden_key: str, heads_key: str) -> int:
    """For a config that does not state it."""
    size = config.size(hidden_key) // config.size(heads_key)
    return config.checked(int, f"{hidden_key} / {heads_key}", size, range_of="head_dim")


def read_activation(config: Config, key: str, default: str) -> Activation:
    name = config.get(key, default)
    if name not in _ACTIVATIONS:
        raise config.error(f"`{key}` {name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
