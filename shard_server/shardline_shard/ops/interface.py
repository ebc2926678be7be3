"""The kernel interface, which every back end implements. A layer computes with nothing else."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor

from shardline_shard.ops.adapters import AdapterTables, LoraTarget
from shardline_shard.ops.sampling import SampleBatch, Samples
from shardline_shard.weights.rotated import RotatedWeight
from shardline_shard.weights.types import Weight

BLOCK_SIZE = 16  # tokens in a block of the KV cache
# In Batch.state_in, in place of a block: the row goes on from the row before it, or from zeros.
CONTINUE_STATE, ZERO_STATE = -1, -2
NO_BLOCK = -1  # in Batch.state_out

Activation: TypeAlias = Literal[
    "silu", "gelu", "gelu_tanh", "relu", "clamped_silu", "relu2", "sigmoid"
]
Matrix = TypeVar("Matrix")


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    layer_norm: bool  # LayerNorm, not RMSNorm


@dataclass(frozen=True)
class Heads:
    """One shard's attention heads. Query head h reads KV head (h + skipped) // queries_per_kv."""

    query: int
    kv: int
    size: int
    queries_per_kv: int
    skipped: int = 0  # query heads of the first KV head that are on another shard
    latent: int = 0  # if not 0, no values are stored: a key's last `latent` dimensions serve as one

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def qkv_width(self) -> int:
        return (self.query + (1 if self.latent else 2) * self.kv) * self.size


@dataclass(frozen=True)
class QkNorm:
    """An RMSNorm of a row's first heads, which are usually its queries and keys."""

    weight: Tensor  # [those heads * head size]
    eps: float
    # If one norm spans all heads: the width of the queries and of the keys, over all shards.
    widths: tuple[int, int] | None


@dataclass(frozen=True)
class AttentionParams:
    """A score is scaled, soft-capped, given ALiBi's bias and masked, in that order."""

    heads: Heads
    scale: float
    window: int = 0  # keys that a query sees, its own included; 0 is all
    cap: float = 0  # Gemma 2's soft cap; 0 is none
    sinks: Tensor | None = None  # [query heads]: one more score in the softmax, with no value
    slopes: Tensor | None = None  # [query heads]: ALiBi
    kv_scales: Tensor | None = None  # [keys | values, KV heads], for an FP8 cache
    stores_kv: bool = True  # if not, the layer has only queries, and reads another layer's cache
    # Ministral 3 multiplies a query by 1 + boost * ln(1 + position // boost_period).
    boost: float = 0
    boost_period: int = 1
    # Whether the layer obeys `Batch.last_visible`. The window still counts back from the row's own
    # position, and hides nothing ahead of it.
    sees_ahead: bool = False


@dataclass(frozen=True)
class KvFormat:
    """How the KV cache stores a value. An integer format has a scale for each token and head."""

    name: str  # a float type, fp8_e4m3fn, fp8_e5m2, int8, int4, or on `cpu` int16
    rotation: int = 0  # the size of a Hadamard matrix, which spreads outliers over a head

    @classmethod
    def of(cls, name: str, head_size: int) -> "KvFormat":
        power = head_size & -head_size
        return cls(name, power if cls(name).levels and power >= 16 else 0)

    @property
    def levels(self) -> int:
        """How many values int8 or int4 has, evenly spaced around zero; 0 for other formats."""
        return {"int8": 256, "int4": 16}.get(self.name, 0)

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.levels or "fp8" in self.name else getattr(torch, self.name)

    def block_bytes(self, heads: Heads) -> int:
        """The size of one layer's keys, values and scales in one block."""
        planes = 1 if self.levels == 16 or heads.latent else 2
        values = planes * (heads.size + -heads.size % 16) * self.dtype.itemsize
        return BLOCK_SIZE * heads.kv * (values + (8 if "int" in self.name else 0))


@dataclass(frozen=True)
class KvCache:
    """One layer's KV cache, in the back end's own layout. The first axis is the block."""

    format: KvFormat
    data: Tensor
    scales: Tensor | None = None  # of an integer format, unless `data` has them
    hadamard: Tensor | None = None  # the matrix of `format.rotation`


@dataclass(frozen=True)
class Routing:
    """How an MoE chooses the experts for a token."""

    experts: int
    top_k: int
    sigmoid: bool = False  # scores come from a sigmoid, not a softmax
    renormalize: bool = True  # the chosen experts' weights sum to 1
    # Experts are chosen only from the best `top_groups` of this many equal groups. A group scores
    # the sum of its two best experts.
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Router:
    """The float32 weights with which an MoE chooses its experts."""

    routing: Routing
    weight: Tensor
    bias: Tensor | None = None
    score_correction_bias: Tensor | None = None  # affects the choice, but not the routing weights
    scales: Tensor | None = None  # [experts]: multiplies the routing weights


class Experts(Protocol):
    def __call__(self, x: Tensor, router_input: Tensor, /) -> Tensor:
        """Routes each row by `router_input`, which is usually x too, and sums its experts."""


@dataclass(frozen=True)
class Batch:
    """A step's tokens, one in each row. The rows of one sequence are consecutive and in order."""

    positions: Tensor  # int32 [rows]
    slots: Tensor  # int32 [rows]
    block_tables: Tensor  # int32 [all slots, max blocks], or [all slots, groups, max blocks]
    # Only for `cuda`, int32 [tiles, (first row, row count)]: the rows of one sequence that a
    # Triton program takes together. Without it, each row is a tile.
    tiles: Tensor | None = None
    adapters: AdapterTables | None = None
    # For recurrent layers, int32 [rows]: the block with the state before each row, and the block
    # that gets the state after it. No two rows write the same block.
    state_in: Tensor | None = None
    state_out: Tensor | None = None
    # int32 [rows]: the row of the RoPE table to use, where that is not the position (M-RoPE).
    rope_rows: Tensor | None = None
    # int32 [rows]: the last key position that a row sees in a layer that `sees_ahead`. It is at
    # least the row's own, never falls along a sequence, and is the position of a row in this step.
    last_visible: Tensor | None = None
    # What `cuda` works out in one attention layer and uses in the rest, so a Batch serves one pass.
    attention_plans: dict[tuple[int, ...], Tensor] = field(default_factory=dict, kw_only=True)

    @property
    def rope_indices(self) -> Tensor:
        return self.positions if self.rope_rows is None else self.rope_rows

    def last_keys(self, params: AttentionParams) -> Tensor:
        """int32 [rows]: the position of the last key that each row sees in that layer."""
        ahead = self.last_visible if params.sees_ahead else None
        return self.positions if ahead is None else ahead

    def of_group(self, group: int) -> "Batch":
        return replace(self, block_tables=self.block_tables[:, group])


@dataclass(frozen=True)
class ConvParams:
    """A causal convolution over time, for each channel by itself."""

    weight: Tensor  # float32 [kernel size, channels]; the last tap is for the current token
    bias: Tensor | None  # float32 [channels]
    gated: bool = True  # by LFM2's two gates; otherwise SiLU follows


@dataclass(frozen=True)
class ScanParams:
    """The recurrence of a gated delta net or of Mamba2. Each head has a state S [keys, values].

    For each token, step = softplus(a + step_bias) and S *= exp(decay_rate * step). Then

        delta rule   S += k (sigmoid(b) * (v - S.T @ k)).T   and out = S.T @ q / sqrt(key_size)
        Mamba2       S += k (step * v).T                     and out = S.T @ q + skip * v

    The delta rule first brings q and k to length 1. Mamba2 calls q, k and v by the names C, B and
    x. Equal runs of heads share a query and a key.
    """

    key_heads: int
    key_size: int
    value_size: int
    decay_rates: Tensor  # float32 [heads], below 0
    step_bias: Tensor  # float32 [heads]
    skip: Tensor | None = None  # float32 [heads] for Mamba2; None selects the delta rule
    step_limits: tuple[float, float] = (0, math.inf)

    @property
    def heads(self) -> int:
        return len(self.decay_rates)


@dataclass(frozen=True)
class CudaSettings:
    """The flags that only the `cuda` back end reads."""

    graphs: bool = True
    deterministic: bool = False  # a row's result has the same bits in any batch
    fp8_activations: bool = False  # FP8 weights multiply with activations rounded to FP8


class Collectives(Protocol):
    """What the kernels need of a tensor-parallel group."""

    size: int
    native: Any  # the C++ extension's own group, if it can run the all-reduce without Python

    def all_reduce(self, x: Tensor, exact: bool = False) -> None: ...


class Ops(ABC, Generic[Matrix]):
    """A back end. Activations are [rows, width], and `Matrix` is its own packed form of a weight.

    On `cpu`, a forward operation computes nothing when it is called: it records a kernel launch,
    and gives the buffer that a replay will fill. So a layer never looks at an activation's values.
    """

    name: str
    device = torch.device("cpu")
    dtype = torch.float32  # of activations
    adapter_dtype = torch.float32
    # The 16-bit KV cache on a CPU. float16 has three more bits than bfloat16, and enough range.
    compact_kv_type = "float16"
    fallbacks: set[str]  # kernels that failed their self-check
    # On `cuda`: for each matrix shape and range of rows, the matmul that was timed as the fastest.
    kernel_choices: dict[str, str]

    @property
    @abstractmethod
    def progress(self) -> int:
        """Grows while a step runs, which tells a long step from a hang. Read from any thread."""

    # Loading

    @abstractmethod
    def quantize_rows(self, weights: Tensor, smoothing: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gives a RotatedWeight's codes, sub-scales and scales, for rotate(weights * smoothing)."""

    @abstractmethod
    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        """Packs weights that share their input, and whose outputs are concatenated."""

    @abstractmethod
    def rotated_matrix(self, weight: RotatedWeight, bias: Tensor | None) -> Matrix: ...

    @abstractmethod
    def encoder_matrix(self, weight: Tensor, bias: Tensor | None, int8: bool = False) -> Matrix:
        """Packs a float weight of an encoder or a vision tower, which always has many rows.

        It trades precision for speed: `cpu` multiplies in int16, which is several times as precise
        as bfloat16. With `int8`, the back end quantizes in a way of its own.
        """

    def table(self, weight: Weight) -> Matrix:
        """A matrix that `embed` can look rows up in too."""
        return self.matrix([weight])

    @abstractmethod
    def head_matrices(self, weights: Tensor) -> Any:
        """Packs float weights [heads, outputs, inputs] for `head_linear`."""

    @abstractmethod
    def moe(
        self,
        router: Router,
        experts: Sequence[tuple[Matrix, Matrix]],
        activation: Activation,
        gated: bool = True,
    ) -> Experts:
        """Gives the forward operation of an MoE, whose experts are MLPs as (up, down)."""

    def allocate_kv_memory(self, blocks: int, block_bytes: int) -> Tensor:
        """uint8 [blocks, block_bytes]. On a CPU it takes memory only as it is written."""
        return torch.empty(blocks, block_bytes, dtype=torch.uint8, device=self.device)

    @abstractmethod
    def kv_cache_in(self, memory: Tensor, heads: Heads, format: KvFormat) -> KvCache:
        """One layer's cache, in `format.block_bytes` columns of what `allocate_kv_memory` gave."""

    def allocate_kv_cache(self, blocks: int, heads: Heads, format: KvFormat) -> KvCache:
        memory = self.allocate_kv_memory(blocks, format.block_bytes(heads))
        return self.kv_cache_in(memory, heads, format)

    def scan_state_shape(self, params: ScanParams) -> tuple[int, ...]:
        return params.heads, params.key_size, params.value_size

    def allocate_state(self, blocks: int, shape: tuple[int, ...]) -> Tensor:
        """One recurrent layer's states: float32 [blocks, *shape], with arbitrary contents."""
        return torch.empty(blocks, *shape, device=self.device)

    def end_warm_up(self) -> None:
        """Says that requests come next, so that there is no more time for tuning."""

    @abstractmethod
    def record(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        """Gives replay(rows), which runs forward() on the first `rows` rows of `inputs`.

        The caller refills `inputs` between replays, and each result lasts until the next replay.
        The forward operations below work only inside `forward`.
        """

    # Forward

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1) -> Tensor:
        """table[ids - first] * scale, or zeros where that is outside the table."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix) -> Tensor: ...

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        """A matmul whose result is float32. bfloat16 would round a logit of 20 by up to 0.06."""
        return self.linear(x, weight)

    @abstractmethod
    def head_linear(
        self, x: Tensor, weights: Any, kept: int = 0, appended: Tensor | None = None
    ) -> Tensor:
        """Multiplies each head of x by its own matrix, from `head_matrices`.

        The first `kept` values of each head are not inputs, and are copied before its outputs.
        `appended` is copied after the last head.
        """

    def as_activations(self, residual: Tensor) -> Tensor:
        """Lets a matmul read the residual stream, which is always float32."""
        return residual

    @abstractmethod
    def apply_adapters(
        self, y: Tensor, x: Tensor | None, target: LoraTarget, batch: Batch, adapters: AdapterTables
    ) -> None:
        """Adds each row's adapters, in place, to y, the base model's output for x.

        For the embedding x is token ids, and for a block's output it is None.
        """

    @abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        """Adds `delta` to `residual` in place, and gives the sum's norm."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """A norm whose result is added to the residual stream, and so has that stream's type."""
        return self.add_norm(x, None, norm)

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Adds y to x, in place."""

    @abstractmethod
    def put_rows(self, x: Tensor, source: Tensor, index: Tensor, add: bool = False) -> Tensor:
        """In place, x[row] becomes source[index[row]], or gains it, wherever the index is >= 0.

        `index` is int32 [rows]. `source` is float32 with any number of rows, and may be some
        columns of a tensor. It is read on every replay.
        """

    @abstractmethod
    def clamp(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """In place. The bounds are float32 [width], and may be infinite."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float) -> Tensor:
        """Multiplies x by `factor`, in place."""

    @abstractmethod
    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        """x * activation(gate). Each may be some columns of a tensor, and `gate` only one."""

    @abstractmethod
    def activate(
        self, x: Tensor, kind: Activation, gated: bool, gain: Tensor | None = None
    ) -> Tensor:
        """If `gated`, x is [a | u], and this gives activation(a) * u. `gain` scales the result.

        clamped_silu is gpt-oss's: a * sigmoid(1.702 a) * (u + 1), for a <= 7 and -7 <= u <= 7.
        """

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap), in place."""

    @abstractmethod
    def mean_squares(self, qkv: Tensor, heads: Heads, widths: tuple[int, int]) -> Tensor:
        """float32 [rows, queries | keys]: this shard's sums of squares, divided by `widths`.

        A KV head that several shards hold is counted only by the first, so the all-reduce of the
        results is the mean square.
        """

    @abstractmethod
    def qk_norm(self, qkv: Tensor, heads: Heads, norm: QkNorm, means: Tensor | None) -> None:
        """In place. `means` are the mean squares over all heads; without them it works by head."""

    @abstractmethod
    def store_kv(
        self,
        qkv: Tensor,
        params: AttentionParams,
        cache: KvCache,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        """Applies RoPE, and writes every row's key and value to the cache.

        `rope` is [position, cosines | sines]. `qkv` may be the first columns of a tensor, and may
        be overwritten. The result is `qkv` with RoPE applied, and must be passed on to `attend`.
        `cpu` fuses the two, and writes only then.
        """

    @abstractmethod
    def attend(
        self, queries: Tensor, params: AttentionParams, cache: KvCache, batch: Batch
    ) -> Tensor:
        """Attention over the cache up to `batch.last_keys`, to [rows, query heads * value size].

        No block is read that lies wholly before the window of a sequence's first row.
        """

    @abstractmethod
    def full_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        segments: Tensor,
        rope: Tensor | None = None,
        bias: Tensor | None = None,
        exact: bool = True,
    ) -> Tensor:
        """Attention of each row to all rows of its segment, to [rows, query heads * head size].

        `segments` is int32 [rows, (first row, end row)], and divides all the rows into runs. `rope`
        is float32 [rows, cosines | sines], each row's own; dimension i pairs with i + half of that
        width. `bias` is float32 [query heads, 2 * reach + 1], and a scaled score gains the entry
        reach + clamp(key's row - query's row, -reach, reach). `qkv` may be overwritten.

        Unless `exact`, `cpu` multiplies in int16, with about the precision of `encoder_matrix`.
        """

    @abstractmethod
    def short_conv(self, x: Tensor, params: ConvParams, states: Tensor, batch: Batch) -> Tensor:
        """If gated, x is [B | C | u] and this gives C * conv(B * u). Otherwise it gives
        silu(conv(x)) of x's first columns. Either result is [rows, channels].

        `states` is [blocks, kernel size - 1, channels]: the latest inputs, oldest first. All is
        computed in float32, in one order, so a row's result does not depend on the chunking. A
        sequence may write the block that it starts from, but no other sequence then reads it.
        """

    @abstractmethod
    def scan(
        self, qkv: Tensor, gates: Tensor, params: ScanParams, states: Tensor, batch: Batch
    ) -> Tensor:
        """Runs the recurrence, to [rows, heads * value size], under the rules of `short_conv`.

        `gates` is [b | a] for the delta rule and [a] for Mamba2, and may be some columns of a
        tensor. A block of `states` has the `scan_state_shape`.
        """

    @abstractmethod
    def all_reduce(self, x: Tensor, group: Collectives, exact: bool = False) -> Tensor:
        """Sums x over the shards, and may overwrite it. `exact` keeps the terms in float32."""

    # After the forward pass

    @abstractmethod
    def sample(self, logits: Tensor, batch: SampleBatch) -> Samples: ...
