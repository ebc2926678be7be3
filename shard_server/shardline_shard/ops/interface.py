"""The kernel interface. The model calls nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor

from shardline_shard.ops.adapters import AdapterTables, LoraTarget
from shardline_shard.ops.sampling import SampleBatch, Samples
from shardline_shard.weights.types import Weight

BLOCK_SIZE = 16  # tokens in a KV page
# In Batch.state_in, in place of a block: the row goes on from the row before it, or from zeros.
CONTINUE_STATE, ZERO_STATE = -1, -2
NO_BLOCK = -1  # in Batch.state_out

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "clamped_silu"]
Matrix = TypeVar("Matrix")


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    layer_norm: bool  # LayerNorm, not RMSNorm


@dataclass(frozen=True)
class Heads:
    """Query head h reads KV head (h + skipped) // group."""

    query: int
    kv: int
    size: int
    group: int
    skipped: int = 0  # query heads of the first KV head that are on another shard


@dataclass(frozen=True)
class QkNorm:
    """An RMSNorm of queries and keys."""

    weight: Tensor  # [(query heads + KV heads) * head size]
    eps: float
    widths: tuple[int, int] | None  # of all shards' queries and keys, if it spans all their heads


@dataclass(frozen=True)
class AttentionParams:
    """Scores are scaled, capped, sloped and masked, in that order."""

    heads: Heads
    scale: float
    window: int = 0  # keys that a query sees, its own included; 0 is all
    cap: float = 0
    sinks: Tensor | None = None  # [query heads]: the score of a key that has no value
    slopes: Tensor | None = None  # [query heads]: ALiBi
    kv_scales: Tensor | None = None  # [keys | values, KV heads], for an FP8 cache


@dataclass(frozen=True)
class KvFormat:
    """Integers have a scale for each token and head, and levels spaced evenly around zero."""

    name: str  # a float type, fp8_e4m3fn, fp8_e5m2, int8 or int4
    rotation: int = 0  # the size of a Hadamard matrix, which spreads outliers over a head

    @classmethod
    def of(cls, name: str, head_size: int) -> "KvFormat":
        power = head_size & -head_size
        return cls(name, power if cls(name).levels and power >= 16 else 0)

    @property
    def levels(self) -> int:
        return {"int8": 256, "int4": 16}.get(self.name, 0)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.name) if "float" in self.name else torch.uint8

    def token_bytes(self, head_size: int) -> int:
        """Of one head's key and value."""
        planes, padded = 1 if self.levels == 16 else 2, head_size + -head_size % 16
        return planes * padded * self.dtype.itemsize + (8 if self.levels else 0)


@dataclass(frozen=True)
class KvCache:
    """One layer's KV cache, in the back end's own layout."""

    format: KvFormat
    data: Tensor
    scales: Tensor | None = None
    hadamard: Tensor | None = None


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    sigmoid: bool = False  # not softmax
    renormalize: bool = True  # the chosen experts' weights sum to 1


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens are. One sequence's tokens are neighbours, in order."""

    positions: Tensor  # int32 [rows]
    slots: Tensor  # int32 [rows]
    block_tables: Tensor  # int32 [all slots, max blocks], or [all slots, groups, max blocks]
    tiles: Tensor | None = None  # for `cuda`: int32 [n, (first row, rows)]; by default one a row
    adapters: AdapterTables | None = None
    # For recurrent layers, int32 [rows]: the block with the state before each row, and the block
    # that gets the state after it.
    state_in: Tensor | None = None
    state_out: Tensor | None = None

    def of_group(self, group: int) -> "Batch":
        return replace(self, block_tables=self.block_tables[:, group])


@dataclass(frozen=True)
class ConvParams:
    """A causal convolution over time, for each channel by itself."""

    weight: Tensor  # float32 [kernel size, channels]; the last tap is for the current token
    bias: Tensor | None  # float32 [channels]


class Collectives(Protocol):
    """What the kernels need of a tensor-parallel group."""

    size: int
    native: Any  # the C++ extension's own group, if it can run the all-reduce without Python

    def all_reduce(self, x: Tensor, exact: bool = False) -> None: ...


class Ops(ABC, Generic[Matrix]):
    """Activations are [rows, width], and `Matrix` is the back end's packed weight."""

    name: str
    device = torch.device("cpu")
    dtype = torch.float32  # of activations
    adapter_dtype = torch.float32
    fallbacks: set[str]  # kernels that failed their self-check

    @property
    @abstractmethod
    def progress(self) -> int:
        """Grows while a step runs, which tells a long step from a hang. Read from any thread."""

    # Loading

    @abstractmethod
    def quantize_groups(
        self, weights: Tensor, importance: Tensor, bits: int, zero_step: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Codes, scales and zero points of weights [groups, size]; `importance` repeats."""

    @abstractmethod
    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        """Packs weights that share their input, and whose outputs lie side by side."""

    @abstractmethod
    def moe(
        self,
        routing: Routing,
        router: Tensor,
        bias: Tensor | None,
        score_correction_bias: Tensor | None,
        experts: Sequence[tuple[Matrix, Matrix]],
        activation: Activation,
    ) -> Callable[[Tensor], Tensor]:
        """Gives the forward operation of gated MLPs, each as (up, down), behind a float32 router.

        `preference` is added to the router's scores only to choose.
        """

    @abstractmethod
    def allocate_kv_cache(self, blocks: int, heads: Heads, format: KvFormat) -> KvCache:
        """One layer's cache. It takes memory only as it is written."""

    def allocate_state(self, blocks: int, shape: tuple[int, ...]) -> Tensor:
        """One recurrent layer's states: float32 [blocks, *shape], with arbitrary contents."""
        return torch.empty(blocks, *shape, device=self.device)

    @abstractmethod
    def record(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        """Gives replay(rows), which is forward() of the first rows that `inputs` then hold.

        The forward operations below work only inside `forward`. A result lasts until the next
        replay.
        """

    # Forward

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1) -> Tensor:
        """table[ids - first] * scale, or zeros where that is outside the table."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix) -> Tensor: ...

    @abstractmethod
    def adapt(
        self, y: Tensor, x: Tensor | None, site: LoraTarget, batch: Batch, adapters: AdapterTables
    ) -> None:
        """Adds each row's adapters to y, the base's result for x. The embedding's x is ids."""

    @abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        """Adds `delta` to `residual` in place, and gives the sum's norm."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """For what will be added to the residual, so in its type."""
        return self.add_norm(x, None, norm)

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """In place."""

    @abstractmethod
    def activate(
        self, x: Tensor, kind: Activation, gated: bool, gain: Tensor | None = None
    ) -> Tensor:
        """If gated, x is the gate, then what it multiplies.

        clamped_silu is gpt-oss's: a * sigmoid(1.702 a) * (u + 1), for a <= 7 and -7 <= u <= 7.
        """

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap), in place."""

    @abstractmethod
    def mean_squares(self, qkv: Tensor, heads: Heads, widths: tuple[int, int]) -> Tensor:
        """float32 [rows, queries | keys]: this shard's part of the means over those widths.

        A KV head that several shards hold is counted by the first.
        """

    @abstractmethod
    def qk_norm(self, qkv: Tensor, heads: Heads, norm: QkNorm, means: Tensor | None) -> None:
        """In place. Without the mean squares of all heads, each head has its own."""

    def store_kv(
        self,
        qkv: Tensor,
        params: AttentionParams,
        cache: KvCache,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        """Applies RoPE, and writes every row's key and value to the cache.

        `rope` is [position, cosines | sines]. `qkv` may be overwritten. The result starts with the
        queries, and is only for `attend`. A back end may put the writing off until that call.
        """
        raise NotImplementedError

    def attend(
        self, queries: Tensor, params: AttentionParams, cache: KvCache, batch: Batch
    ) -> Tensor:
        """Causal attention over the cache, to [rows, query heads * head size].

        No block is read that lies wholly before the window of a sequence's first row.
        """
        raise NotImplementedError

    def attention(  # TRANSITIONAL
        self,
        qkv: Tensor,
        attention: AttentionParams,
        pages: KvCache,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        return self.attend(
            self.store_kv(qkv, attention, pages, batch, rope), attention, pages, batch
        )

    def short_conv(self, x: Tensor, params: ConvParams, states: Tensor, batch: Batch) -> Tensor:
        """For x = [B | C | u], gives C * conv(B * u), as [rows, channels].

        `states` is [blocks, kernel size - 1, channels]: the latest B * u, oldest first. All is
        computed in float32, in one order, so a row's result does not depend on the chunking. A
        sequence may write the block that it starts from, but no other sequence then reads it.
        """
        raise NotImplementedError

    @abstractmethod
    def all_reduce(self, x: Tensor, group: Collectives, exact: bool = False) -> Tensor:
        """Sums the shards' parts, in float32 if exact. `x` may be overwritten."""

    # After the forward pass

    @abstractmethod
    def sample(self, logits: Tensor, batch: SampleBatch) -> Samples: ...
