"""All of a batch's adapters in two launches: inputs to ranks, then ranks to outputs.

A program takes a tile of one sequence's rows, and looks up what that sequence uses.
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
_TERMS, _RANK, _EXPERTS = map(
    tl.constexpr, (layout.MAX_ADAPTERS_PER_SEQUENCE, layout.MAX_RANK, layout.MAX_XLORA_EXPERTS)
)
_NUMBERS = ["layer", "first_module", "modules", "rows"]


def adapt(
    y: Tensor,
    x: Tensor | None,
    site: LoraTarget,
    batch: Batch,
    adapters: AdapterTables,
    processors: int,
) -> None:
    rows, pieces = len(y), len(site.widths)
    tiles = rows if batch.tiles is None else len(batch.tiles)
    shared = (
        adapters.pool, adapters.table, adapters.terms, batch.slots, batch.tiles,
        site.layer, site.first, adapters.table.shape[1],
    )  # fmt: skip
    sizes: dict[str, Any] = {"PIECES": pieces, "BLOCK_M": 16 if batch.tiles is None else 64}
    thin, splits = None, 1
    if x is not None:
        # Few rows leave the GPU idle unless the inputs are split.
        splits = max(1, min(8, 2 * processors // rows)) if x.is_floating_point() else 1
        shape = (splits, rows, pieces, layout.MAX_ADAPTERS_PER_SEQUENCE, layout.MAX_RANK)
        thin = y.new_empty(shape, dtype=torch.float32)
        launch(
            _shrink, (tiles, pieces, splits), x, thin, *shared, site.first_id, rows,
            K=site.inputs, LOOK_UP=not x.is_floating_point(), **sizes,
        )  # fmt: skip
    widths = (*site.widths, 0, 0)
    launch(
        _expand, (tiles, pieces, triton.cdiv(max(widths), _BLOCK_N)), y, thin, *shared,
        adapters.weights, adapters.scalings, splits, rows,
        WIDTH_0=widths[0], WIDTH_1=widths[1], WIDTH_2=widths[2], BLOCK_N=_BLOCK_N, **sizes,
    )  # fmt: skip


@triton.jit
def _tile(tiles: tl.tensor, slots: tl.tensor, BLOCK_M: tl.constexpr) -> Any:
    if tiles is None:
        first, count = tl.program_id(0), 1
    else:
        first = tl.load(tiles + 2 * tl.program_id(0))
        count = tl.load(tiles + 2 * tl.program_id(0) + 1)
    m = tl.arange(0, BLOCK_M)[:, None]
    return (first + m).to(tl.int64), m < count, tl.load(slots + first)


@triton.jit
def _field(
    table: tl.tensor, term: tl.tensor, layer: tl.tensor, module: tl.tensor, modules: tl.tensor,
    FIELD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the table's entry; -1 if the term is empty, or leaves this layer out."""
    adapter_index = tl.load(term)
    active = (adapter_index >= 0) & (tl.load(term + 1) <= layer) & (layer <= tl.load(term + 2))
    return tl.load(table + (adapter_index * modules + module) * 6 + FIELD, active, -1)


@triton.jit(do_not_specialize=[*_NUMBERS, "first_id"])
def _shrink(
    x: tl.tensor, thin: tl.tensor, pool: tl.tensor, table: tl.tensor, terms: tl.tensor,
    slots: tl.tensor, tiles: tl.tensor, layer: tl.tensor, first_module: tl.tensor,
    modules: tl.tensor, first_id: tl.tensor, rows: tl.tensor,
    K: tl.constexpr, LOOK_UP: tl.constexpr, PIECES: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    row, real, slot = _tile(tiles, slots, BLOCK_M)
    piece, split, r = tl.program_id(1), tl.program_id(2), tl.arange(0, 16)[None, :]
    span = tl.cdiv(tl.cdiv(K, 128), tl.num_programs(2)) * 128
    for index in range(_TERMS):
        term, module = terms + (slot * _TERMS + index) * 3, first_module + piece
        down = pool + _field(table, term, layer, module, modules, 0).to(tl.int64) * 16
        for first in range(0, _field(table, term, layer, module, modules, 4), 16):
            own = down + (first + tl.zeros([], tl.int64)) * K + r
            if LOOK_UP:
                id = tl.load(x + row, real, -1) - first_id
                total = tl.load(own + id * 16, real & (id >= 0) & (id < K), 0.0).to(tl.float32)
            else:
                total = tl.zeros([BLOCK_M, 16], tl.float32)
                for base in range(split * span, tl.minimum(K, (split + 1) * span), 128):
                    k = base + tl.arange(0, 128)
                    inputs = tl.load(x + row * K + k[None, :], real & (k < K)[None, :], 0.0)
                    total = tl.dot(
                        inputs, tl.load(own + k[:, None] * 16, (k < K)[:, None], 0.0), total
                    )
            at = (((split * rows + row) * PIECES + piece) * _TERMS + index) * _RANK
            tl.store(thin + at + first + r, total, real)


@triton.jit(do_not_specialize=[*_NUMBERS, "splits"])
def _expand(
    y: tl.tensor, thin: tl.tensor, pool: tl.tensor, table: tl.tensor, terms: tl.tensor,
    slots: tl.tensor, tiles: tl.tensor, layer: tl.tensor, first_module: tl.tensor,
    modules: tl.tensor, weights: tl.tensor, scalings: tl.tensor, splits: tl.tensor, rows: tl.tensor,
    WIDTH_0: tl.constexpr, WIDTH_1: tl.constexpr, WIDTH_2: tl.constexpr, PIECES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    row, real, slot = _tile(tiles, slots, BLOCK_M)
    if tl.max(tl.load(terms + (slot * _TERMS + tl.arange(0, _TERMS)) * 3)) < 0:
        return
    piece, n = tl.program_id(1), tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    start = tl.where(piece > 0, WIDTH_0, 0) + tl.where(piece > 1, WIDTH_1, 0)
    width = tl.where(piece == 0, WIDTH_0, tl.where(piece == 1, WIDTH_1, WIDTH_2))
    inside = n < width
    y += row * (WIDTH_0 + WIDTH_1 + WIDTH_2) + start + n
    before = tl.load(y, real & inside, 0.0).to(tl.float32)
    total, module, r = before, first_module + piece, tl.arange(0, 16)
    for index in range(_TERMS):
        term = terms + (slot * _TERMS + index) * 3
        weight = tl.load(weights + slot * _TERMS + index)
        gain = _field(table, term, layer, module, modules, 2).to(tl.int64)
        shift = _field(table, term, layer, module, modules, 3).to(tl.int64)
        gains = tl.load(pool + gain * 16 + n, n < tl.where(gain >= 0, width, 0), 0.0)
        shifts = tl.load(pool + shift * 16 + n, n < tl.where(shift >= 0, width, 0), 0.0)
        total += weight * (before * gains.to(tl.float32) + shifts.to(tl.float32))
        if thin is not None:
            up = pool + _field(table, term, layer, module, modules, 1).to(tl.int64) * 16
            rank = _field(table, term, layer, module, modules, 4)
            each = _field(table, term, layer, module, modules, 5)
            for first in range(0, rank, 16):
                own = tl.zeros([BLOCK_M, 16], tl.float32)
                for split in range(splits):
                    at = (((split * rows + row) * PIECES + piece) * _TERMS + index) * _RANK
                    own += tl.load(thin + at + first + r[None, :], real, 0.0)
                expert = tl.minimum((first + r[None, :]) // tl.maximum(each, 1), _EXPERTS - 1)
                at = (row * modules + module) * _EXPERTS + expert
                own *= weight * tl.load(scalings + at, real & (each + 0 * expert > 0), 1.0)
                matrix = tl.load(
                    up + (n // 32 * rank + first + r[:, None]) * 32 + n % 32, inside, 0.0
                )
                total = tl.dot(own.to(matrix.dtype), matrix, total)
    tl.debug_barrier()  # several warps may hold one element; all read before any writes
    tl.store(y, total, real & inside)
