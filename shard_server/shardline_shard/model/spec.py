from dataclasses import dataclass

from shardline_shard.model.rope import Rope
from shardline_shard.ops.interface import Activation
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
    """Modules in the checkpoint. Those from `attention_norm` on are under `layers`.i."""

    prefix: str  # of all but the head; some writers leave it out
    embedding: str
    final_norm: str
    layers: str
    attention_norm: str
    qkv: tuple[str, ...]  # three modules, or one that stacks them
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # gate and up, or one module
    mlp_out: str
    head: str = "lm_head"
    positions: str | None = None  # learned position embeddings
    transposed: bool = False  # the layers' float matrices are [inputs, outputs]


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
    attention_scales: tuple[float, ...]  # by layer
    norm_eps: float
    activation: Activation
    gated: bool
    tied: bool
    rope: Rope | None = None
    centered_norm: bool = False
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def layers(self) -> int:
        return len(self.attention_scales)


def read_activation(config: Config, key: str, default: str) -> Activation:
    name = config.get(key, default)
    if name not in _ACTIVATIONS:
        raise config.error(f"`{key}` {name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
