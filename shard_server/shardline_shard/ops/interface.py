"""The kernel interface. The model calls nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from shardline_shard.parallel.group import Group
from shardline_shard.sampling import SampleBatch, Samples
from shardline_shard.weights.types import Weight

BLOCK_SIZE = 16  # tokens in a KV page

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]
Matrix = TypeVar("Matrix")


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm, not RMSNorm


@dataclass(frozen=True)
class Heads:
    """Query head h reads KV head (h + skipped) // group."""

    query: int
    kv: int
    size: int
    group: int
    skipped: int = 0  # query heads of the first KV head that are on another shard


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens are. One sequence's tokens are neighbours, in order."""

    positions: Tensor  # int32 [rows]
    seats: Tensor  # int32 [rows]
    block_tables: Tensor  # int32 [all seats, max blocks]
    tiles: Tensor | None = None  # for `cuda`: int32 [n, (first row, rows)]; by default one a row


class Ops(ABC, Generic[Matrix]):
    """Activations are [rows, width], and `Matrix` is the back end's packed weight."""

    name: str
    device = torch.device("cpu")
    dtype = torch.float32  # of activations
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
    def kv_pages(self, blocks: int, heads: Heads, dtype: torch.dtype) -> Tensor:
        """One layer's cache. It takes memory only as it is written."""

    @abstractmethod
    def record(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        """Gives replay(rows), which is forward() of the first rows that `inputs` then hold.

        The forward operations below work only inside `forward`. A result lasts until the next
        replay.
        """

    # Forward

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor, first: int = 0) -> Tensor:
        """table[ids - first], or zeros where that is outside the table."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix) -> Tensor: ...

    @abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        """Adds `delta` to `residual` in place, and gives the sum's norm."""

    @abstractmethod
    def activate(self, x: Tensor, kind: Activation, gated: bool) -> Tensor:
        """If gated, x is the gate, then what it multiplies."""

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        pages: Tensor,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        """Rotates queries and keys, stores every row's key and value, then attends causally.

        `rope` is [position, cosines | sines]. `qkv` may be overwritten.
        """

    @abstractmethod
    def all_reduce(self, x: Tensor, group: Group) -> Tensor:
        """Sums the shards' parts. `x` may be overwritten."""

    # After the forward pass

    @abstractmethod
    def sample(self, logits: Tensor, batch: SampleBatch) -> Samples: ...
