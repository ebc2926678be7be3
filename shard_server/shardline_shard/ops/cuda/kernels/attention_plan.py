"""Shares a step's attention out among programs, so that a long context does not hold up the rest.

The plan is made on the device, once for all layers with the same window, so a CUDA graph can hold
it. It is a table of work items. The first items are the tiles themselves, or their first splits. A
fixed number of extra items follow, for the further splits of whichever tiles need them.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch
from shardline_shard.ops.interface import BLOCK_SIZE, AttentionParams, Batch

# With --deterministic, each run of this many keys has its own softmax, whoever computes it.
KV_PARTITION = 512
_PROGRAMS_PER_SM = 2
_MIN_SPAN, _MAX_SPLITS = 64, 64  # keys of a split, and splits of a tile
_ALIGNMENT = tl.constexpr(64)  # of the first key of a split
_FIELDS = tl.constexpr(8)


def plan(batch: Batch, params: AttentionParams, num_sms: int, deterministic: bool) -> Tensor:
    """Gives int32 [tiles + extra items, fields]; `read_item` names the fields."""
    tiles = len(batch.positions if batch.tiles is None else batch.tiles)
    wanted = extra = max(1, _PROGRAMS_PER_SM * num_sms // params.heads.kv)
    if deterministic:  # enough for the longest context to have an item for each partition
        extra = max(extra, batch.block_tables.shape[-1] * BLOCK_SIZE // KV_PARTITION)
    items = batch.positions.new_empty(tiles + extra, _FIELDS.value)
    launch(
        _plan, (len(items),), items, batch.tiles, batch.positions, batch.last_keys(params),
        batch.slots, tiles, wanted, WINDOW=params.window,
        PARTITION=KV_PARTITION if deterministic else 0, MIN_SPAN=_MIN_SPAN, MAX_SPLITS=_MAX_SPLITS,
        BLOCK=512,
    )  # fmt: skip
    return items


@triton.jit
def read_item(items: tl.tensor, index: tl.tensor) -> Any:
    """Gives the tile's first row, row count, first position and slot; the item's first key and the
    end of its keys; the tile's number of splits, and where the item's partial result goes.

    The row count is 0 if the item has nothing to do.
    """
    at = items + index * _FIELDS
    return (
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.multiple_of(tl.load(at + 4), _ALIGNMENT), tl.load(at + 5), tl.load(at + 6),
        tl.load(at + 7),
    )  # fmt: skip


@triton.jit
def _read_tiles(
    tiles: tl.tensor, positions: tl.tensor, last_keys: tl.tensor, tile: tl.tensor,
    num_tiles: tl.tensor, WINDOW: tl.constexpr,
) -> Any:  # fmt: skip
    """Gives each tile's first row and row count, and the start and the end of its keys."""
    inside = tile < num_tiles
    if tiles is None:
        first_row, count = tile, inside.to(tl.int32)
    else:
        first_row = tl.load(tiles + 2 * tile, inside, 0)
        count = tl.load(tiles + 2 * tile + 1, inside, 0)
    position = tl.load(positions + first_row, count > 0, 0)
    start = tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else position * 0
    end = tl.load(last_keys + first_row + count - 1, count > 0, -1) + 1
    return first_row, count, start // _ALIGNMENT * _ALIGNMENT, end


@triton.jit(do_not_specialize=["last_keys", "num_tiles", "wanted"])
def _plan(
    items: tl.tensor, tiles: tl.tensor, positions: tl.tensor, last_keys: tl.tensor,
    slots: tl.tensor, num_tiles: tl.tensor, wanted: tl.tensor, WINDOW: tl.constexpr,
    PARTITION: tl.constexpr, MIN_SPAN: tl.constexpr, MAX_SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each program works out the whole plan, and writes one item of it."""
    await_inputs(PDL)
    item, capacity = tl.program_id(0), tl.num_programs(0) - num_tiles
    total = tl.zeros([], tl.int64)
    for base in range(0, num_tiles, BLOCK):
        tile = base + tl.arange(0, BLOCK)
        _, _, starts, ends = _read_tiles(tiles, positions, last_keys, tile, num_tiles, WINDOW)
        total += tl.sum((ends - starts).to(tl.int64))
    fair_share = tl.maximum(total // wanted, MIN_SPAN).to(tl.int32)

    # Finds this item's tile, that tile's splits, and its first extra item.
    owner, splits = tl.full([], -1, tl.int32), tl.zeros([], tl.int32)
    first_extra, taken = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for base in range(0, num_tiles, BLOCK):
        tile = base + tl.arange(0, BLOCK)
        _, _, starts, ends = _read_tiles(tiles, positions, last_keys, tile, num_tiles, WINDOW)
        extras = tl.minimum(tl.maximum((ends - starts) // fair_share, 1), MAX_SPLITS) - 1
        if PARTITION:
            extras = tl.where(extras > 0, (ends - 1) // PARTITION - starts // PARTITION, 0)
        before = taken + tl.cumsum(extras, 0) - extras
        taken += tl.sum(extras)
        extras = tl.where(before + extras <= capacity, extras, 0)
        within = (before <= item - num_tiles) & (item - num_tiles < before + extras)
        found = within | ((tile == item) & (tile < num_tiles))
        owner = tl.maximum(owner, tl.max(tl.where(found, tile, -1)))
        splits += tl.sum(tl.where(found, extras + 1, 0))
        first_extra += tl.sum(tl.where(found, before, 0))

    tile_or_none = tl.where(owner < 0, num_tiles, owner)
    first_row, count, start, end = _read_tiles(
        tiles, positions, last_keys, tile_or_none, num_tiles, WINDOW
    )
    split = tl.where(item < num_tiles, 0, item - num_tiles - first_extra + 1)
    if splits > 1:
        if PARTITION:
            edge = (start // PARTITION + split) * PARTITION
            start, end = tl.maximum(start, edge), tl.minimum(end, edge + PARTITION)
        else:
            span = tl.cdiv(end - start, splits * _ALIGNMENT) * _ALIGNMENT
            start += split * span
            end = tl.minimum(end, start + span)
    at = items + item * _FIELDS
    tl.store(at, first_row)
    tl.store(at + 1, count)
    tl.store(at + 2, tl.load(positions + first_row, count > 0, 0))
    tl.store(at + 3, tl.load(slots + first_row, count > 0, 0))
    tl.store(at + 4, start)
    tl.store(at + 5, end)
    tl.store(at + 6, splits)
    # A tile with e extra items has e + 1 partial results, which is at most 2 e.
    tl.store(at + 7, 2 * first_extra + split)
