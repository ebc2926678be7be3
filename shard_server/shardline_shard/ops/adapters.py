"""Adapters as the kernels see them.

A LoRA, an X-LoRA and a control vector are all, for each of some modules,

    y = y * (1 + w * gain) + w * shift + w * up @ (scalings * (down @ x))

for a request's weight w. Several on one request add up. A module is a piece of a fused matrix,
the embedding, the head, or the end of a layer.
"""

from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

MAX_ADAPTERS_PER_SEQUENCE = 4  # adapters on one request
MAX_RANK = 512
MAX_XLORA_EXPERTS = 16
UNIT = 16  # values: ranks are multiples of it, and so are places in the pool
PANEL = 32  # outputs
# An entry of the table. The first four are places in the pool, in units, or -1:
#   down [rank / UNIT, inputs, UNIT], up [outputs / PANEL, rank, PANEL], gain and shift [outputs].
# With `each` above 0, an X-LoRA's experts have that much of the rank each.
FIELDS = ("down", "up", "gain", "shift", "rank", "each")
NO_CHANGE = (-1, -1, -1, -1, 0, 0)


@dataclass(frozen=True)
class LoraTarget:
    """The modules that make up one operation's output."""

    layer: int
    first: int  # the first one's number
    widths: tuple[int, ...]
    inputs: int
    first_id: int = 0  # for the embedding: where this shard's part of the vocabulary starts

    @property
    def edges(self) -> list[int]:
        return list(accumulate(self.widths, initial=0))


@dataclass(frozen=True)
class AdapterTables:
    pool: Tensor  # [values]
    table: Tensor  # int32 [adapters, modules, FIELDS]
    terms: Tensor  # int32 [all slots, TERMS, (adapter_index or -1, first layer, last layer)]
    weights: Tensor  # float32 [all slots, TERMS]
    scalings: Tensor  # float32 [rows, modules, MOST_EXPERTS]; read only for an X-LoRA's rows
