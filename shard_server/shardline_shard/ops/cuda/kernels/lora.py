"""Applies all of a batch's adapters in two launches, as Punica does: shrink, then expand.

Shrink computes `low_rank`, the inputs times a LoRA's A. Expand multiplies that by B and adds it to
the output. A program takes a tile of one sequence's rows and one slice of the fused output, and
looks up that sequence's adapters. ops/adapters.py has the formula and the tables' layout.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops import adapters as layout
from shardline_shard.ops.adapters import AdapterTables, LoraTarget
from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.interface import Batch

_BLOCK_N = 128
_MAX_ADAPTERS, _MAX_RANK, _MAX_EXPERTS = map(
    tl.constexpr, (layout.MAX_ADAPTERS_PER_SEQUENCE, layout.MAX_RANK, layout.MAX_XLORA_EXPERTS)
)
# The fields of a table entry, in the order of `layout.FIELDS`.
_DOWN, _UP, _GAIN, _SHIFT, _RANK, _EXPERT_RANK = map(tl.constexpr, range(6))
# Triton must not specialize on these, or a new value could compile a kernel during a request.
_RUNTIME_INTS = ["layer", "first_module", "modules", "rows"]


def apply_adapters(
    y: Tensor,
    x: Tensor | None,
    target: LoraTarget,
    batch: Batch,
    adapters: AdapterTables,
    num_sms: int,
    deterministic: bool,
) -> None:
    rows, slices = len(y), len(target.widths)
    tiles = rows if batch.tiles is None else len(batch.tiles)
    common_args = (
        adapters.pool, adapters.table, adapters.slot_adapters, batch.slots, batch.tiles,
        target.layer, target.first_module, adapters.table.shape[1],
    )  # fmt: skip
    block_m = 16 if batch.tiles is None and not deterministic else 64
    sizes: dict[str, Any] = {"SLICES": slices, "BLOCK_M": block_m}
    low_rank, splits = None, 1
    if x is not None:
        if x.is_floating_point() and not deterministic:
            splits = max(1, min(8, 2 * num_sms // rows))  # few rows would leave the GPU idle
        shape = (splits, rows, slices, layout.MAX_ADAPTERS_PER_SEQUENCE, layout.MAX_RANK)
        low_rank = y.new_empty(shape, dtype=torch.float32)
        launch(
            _shrink, (tiles, slices, splits), x, low_rank, *common_args, target.first_id, rows,
            K=target.inputs, LOOK_UP=not x.is_floating_point(), **sizes,
        )  # fmt: skip
    launch(
        _expand, (tiles, slices, triton.cdiv(max(target.widths), _BLOCK_N)), y, low_rank,
        *common_args, adapters.weights, adapters.scalings, splits, rows,
        EDGES=tuple(target.edges), BLOCK_N=_BLOCK_N, **sizes,
    )  # fmt: skip


@triton.jit
def _tile(tiles: tl.tensor, slots: tl.tensor, BLOCK_M: tl.constexpr) -> Any:
    """Gives this program's rows, a mask of those in its tile, and their slot."""
    if tiles is None:
        first, count = tl.program_id(0), 1
    else:
        first = tl.load(tiles + 2 * tl.program_id(0))
        count = tl.load(tiles + 2 * tl.program_id(0) + 1)
    m = tl.arange(0, BLOCK_M)[:, None]
    return (first + m).to(tl.int64), m < count, tl.load(slots + first)


@triton.jit
def _field(
    table: tl.tensor, adapter: tl.tensor, layer: tl.tensor, module: tl.tensor, modules: tl.tensor,
    FIELD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Reads a field of one adapter's table entry for this module.

    `adapter` points at (adapter index, first layer, last layer) in a slot's adapter set. The result
    is -1 if no adapter is there, or if it does not apply to this layer.
    """
    adapter_index = tl.load(adapter)
    active = (
        (adapter_index >= 0) & (tl.load(adapter + 1) <= layer) & (layer <= tl.load(adapter + 2))
    )
    return tl.load(table + (adapter_index * modules + module) * 6 + FIELD, active, -1)


@triton.jit(do_not_specialize=[*_RUNTIME_INTS, "first_id"])
def _shrink(
    x: tl.tensor, low_rank: tl.tensor, pool: tl.tensor, table: tl.tensor, slot_adapters: tl.tensor,
    slots: tl.tensor, tiles: tl.tensor, layer: tl.tensor, first_module: tl.tensor,
    modules: tl.tensor, first_id: tl.tensor, rows: tl.tensor,
    K: tl.constexpr, LOOK_UP: tl.constexpr, SLICES: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    row, valid, slot = _tile(tiles, slots, BLOCK_M)
    slice_id, split, r = tl.program_id(1), tl.program_id(2), tl.arange(0, 16)[None, :]
    span = tl.cdiv(tl.cdiv(K, 128), tl.num_programs(2)) * 128
    for index in range(_MAX_ADAPTERS):
        adapter, module = (
            slot_adapters + (slot * _MAX_ADAPTERS + index) * 3,
            first_module + slice_id,
        )
        down = pool + _field(table, adapter, layer, module, modules, _DOWN).to(tl.int64) * 16
        for first_rank in range(0, _field(table, adapter, layer, module, modules, _RANK), 16):
            lora_a = down + (first_rank + tl.zeros([], tl.int64)) * K + r
            if LOOK_UP:  # the embedding: x holds token ids
                id = tl.load(x + row, valid, -1) - first_id
                acc = tl.load(lora_a + id * 16, valid & (id >= 0) & (id < K), 0.0).to(tl.float32)
            else:
                acc = tl.zeros([BLOCK_M, 16], tl.float32)
                for base in range(split * span, tl.minimum(K, (split + 1) * span), 128):
                    k = base + tl.arange(0, 128)
                    inputs = tl.load(x + row * K + k[None, :], valid & (k < K)[None, :], 0.0)
                    acc = tl.dot(
                        inputs, tl.load(lora_a + k[:, None] * 16, (k < K)[:, None], 0.0), acc
                    )
            at = (((split * rows + row) * SLICES + slice_id) * _MAX_ADAPTERS + index) * _MAX_RANK
            tl.store(low_rank + at + first_rank + r, acc, valid)


@triton.jit(do_not_specialize=[*_RUNTIME_INTS, "splits"])
def _expand(
    y: tl.tensor, low_rank: tl.tensor, pool: tl.tensor, table: tl.tensor, slot_adapters: tl.tensor,
    slots: tl.tensor, tiles: tl.tensor, layer: tl.tensor, first_module: tl.tensor,
    modules: tl.tensor, weights: tl.tensor, scalings: tl.tensor, splits: tl.tensor, rows: tl.tensor,
    EDGES: tl.constexpr, SLICES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    row, valid, slot = _tile(tiles, slots, BLOCK_M)
    if (
        tl.max(tl.load(slot_adapters + (slot * _MAX_ADAPTERS + tl.arange(0, _MAX_ADAPTERS)) * 3))
        < 0
    ):
        return
    slice_id, n = tl.program_id(1), tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    start, width = slice_id * 0, slice_id * 0
    for i in tl.static_range(SLICES):
        start = tl.where(slice_id == i, EDGES[i], start)
        width = tl.where(slice_id == i, EDGES[i + 1] - EDGES[i], width)
    inside = n < width
    y += row * EDGES[SLICES] + start + n
    before = tl.load(y, valid & inside, 0.0).to(tl.float32)
    acc, module, r = before, first_module + slice_id, tl.arange(0, 16)
    for index in range(_MAX_ADAPTERS):
        adapter = slot_adapters + (slot * _MAX_ADAPTERS + index) * 3
        weight = tl.load(weights + slot * _MAX_ADAPTERS + index)
        gain = _field(table, adapter, layer, module, modules, _GAIN).to(tl.int64)
        shift = _field(table, adapter, layer, module, modules, _SHIFT).to(tl.int64)
        gains = tl.load(pool + gain * 16 + n, n < tl.where(gain >= 0, width, 0), 0.0)
        shifts = tl.load(pool + shift * 16 + n, n < tl.where(shift >= 0, width, 0), 0.0)
        acc += weight * (before * gains.to(tl.float32) + shifts.to(tl.float32))
        if low_rank is not None:
            up = pool + _field(table, adapter, layer, module, modules, _UP).to(tl.int64) * 16
            rank = _field(table, adapter, layer, module, modules, _RANK)
            expert_rank = _field(table, adapter, layer, module, modules, _EXPERT_RANK)
            for first_rank in range(0, rank, 16):
                shrunk = tl.zeros([BLOCK_M, 16], tl.float32)
                for split in range(splits):
                    at = ((split * rows + row) * SLICES + slice_id) * _MAX_ADAPTERS + index
                    shrunk += tl.load(
                        low_rank + at * _MAX_RANK + first_rank + r[None, :], valid, 0.0
                    )
                # An X-LoRA scales each of its experts for each row. Other adapters scale by 1.
                expert = (first_rank + r[None, :]) // tl.maximum(expert_rank, 1)
                expert = tl.minimum(expert, _MAX_EXPERTS - 1)
                at = (row * modules + module) * _MAX_EXPERTS + expert
                is_xlora = expert_rank + 0 * expert > 0  # broadcast to the shape of `expert`
                shrunk *= weight * tl.load(scalings + at, valid & is_xlora, 1.0)
                lora_b = tl.load(
                    up + (n // 32 * rank + first_rank + r[:, None]) * 32 + n % 32, inside, 0.0
                )
                acc = tl.dot(shrunk.to(lora_b.dtype), lora_b, acc)
    tl.debug_barrier()  # warps may share an element, so all read before any writes
    tl.store(y, acc, valid & inside)
