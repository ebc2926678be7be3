"""Adapters as the kernels see them.

A LoRA, an X-LoRA and a control vector all change the output y of some modules, for input x, to

    y * (1 + w * gain) + w * shift + w * up @ (scalings * (down @ x))

where w is the weight that the request gives the adapter. `down` and `up` are LoRA's A and B, `gain`
comes from DoRA, `shift` from a control vector, and `scalings` from X-LoRA. The changes of several
adapters add up. A module is one weight of the checkpoint (a fused matmul has several), the
embedding, the head, or a block's output.
"""

from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

MAX_ADAPTERS_PER_SEQUENCE = 4
MAX_RANK = 512
MAX_XLORA_EXPERTS = 16
MAX_SLICES = 5  # modules in one LoraTarget
UNIT = 16  # ranks are padded to a multiple of it, and offsets into the pool count in it
PANEL = 32  # outputs are padded to a multiple of it
# What the table says about one module. The first four are offsets into the pool, or -1, of:
#   down [rank / UNIT, inputs, UNIT], up [outputs / PANEL, rank, PANEL], gain and shift [outputs].
# `expert_rank` is how much of the rank each expert of an X-LoRA has, and otherwise 0.
FIELDS = ("down", "up", "gain", "shift", "rank", "expert_rank")
NO_CHANGE = (-1, -1, -1, -1, 0, 0)


@dataclass(frozen=True)
class LoraTarget:
    """One operation that adapters can change: consecutive modules, with outputs side by side."""

    layer: int
    first_module: int  # its number in the adapter table
    widths: tuple[int, ...]  # of each module's output
    inputs: int
    first_id: int = 0  # for the embedding: where this shard's part of the vocabulary starts

    @property
    def edges(self) -> list[int]:
        return list(accumulate(self.widths, initial=0))


@dataclass(frozen=True)
class AdapterTables:
    """The adapters on the device, and which of them each slot uses."""

    pool: Tensor  # the weights of all adapters, end to end
    table: Tensor  # int32 [adapters, modules, FIELDS]
    # int32 [slots, MAX_ADAPTERS_PER_SEQUENCE, (adapter index or -1, first layer, last layer)]
    slot_adapters: Tensor
    weights: Tensor  # float32 [slots, MAX_ADAPTERS_PER_SEQUENCE]: the formula's w
    scalings: Tensor  # float32 [rows, modules, MAX_XLORA_EXPERTS]; read only for an X-LoRA's rows
