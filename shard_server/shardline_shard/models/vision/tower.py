"""A vision transformer and its projectors, which every family builds from the same parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from shardline_shard.models.vision.block import Block, BlockSpec
from shardline_shard.models.vision.patches import Patches
from shardline_shard.models.vision.projector import Projector
from shardline_shard.ops.interface import Norm, Ops

# On a GPU, tiles of one size share a pass of up to this many patches. On a CPU one tile keeps the
# cores busy, and more would only overflow their caches.
_GPU_PASS_PATCHES = 8192
# The buffers of a pass up to this size are kept for the next tile. Larger ones are freed at once.
_MAX_KEPT_PATCHES = 1024


@dataclass(kw_only=True)
class Tower:
    """Every shard has all of it, so it needs no collectives."""

    ops: Ops[Any]
    hidden_size: int  # the decoder's
    sees_ahead: bool = False  # in the decoder, a tile's tokens see each other

    patches: Patches
    patch_embedding: Any
    # From a grid's rows and columns to its position embeddings, float32 [rows, columns, width].
    positions: Callable[[int, int], Tensor]
    rope_frequencies: Tensor | None = None
    block_spec: BlockSpec
    blocks: list[Block]
    final_norm: Norm | None
    projector: Projector
    # By a block's index, in order: the projector of that block's output. Level i of an encoding is
    # added to the decoder's residual stream after its block i.
    deepstack: dict[int, Projector] = field(default_factory=dict)
    example_size: tuple[int, int]  # the height and width of a small tile that it takes

    _last_pass: "_Pass | None" = field(default=None, init=False)

    @property
    def deepstack_levels(self) -> int:
        return len(self.deepstack)

    @property
    def token_bytes(self) -> int:
        """The size of one token's encoding."""
        return 4 * (1 + self.deepstack_levels) * self.hidden_size

    @property
    def working_bytes(self) -> int:
        """The most device memory that `encode` needs for the processor's tiles, results aside."""
        spec, patches, levels = self.block_spec, self.patches, self.deepstack_levels
        floats = patches.width + spec.heads.size + (7 + 2 * levels) * spec.hidden_size
        activations = patches.width + 2 * spec.heads.qkv_width + 3 * spec.mlp.size
        row_bytes = 4 * floats + self.ops.dtype.itemsize * activations
        row_bytes += 2 * self.token_bytes // patches.window**2
        return max(patches.max_count, self._pass_patches) * row_bytes

    @property
    def _pass_patches(self) -> int:
        return _GPU_PASS_PATCHES if self.ops.name.startswith("cuda") else 0

    def encode(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        """From uint8 [height, width, 3] on the host, to float32 [tokens, (1 + deepstack levels) *
        hidden size] on the device. The first `hidden_size` columns replace the token's embedding,
        after any scaling of that. A tile of a size that the tower cannot take raises ValueError.
        """
        encodings: list[Tensor] = []
        for (rows, columns), group in groupby(tiles, self.patches.grid):
            alike, step = list(group), max(1, self._pass_patches // (rows * columns))
            for start in range(0, len(alike), step):
                encodings += self._run(alike[start : start + step], rows, columns)
        if self._last_pass and self._last_pass.patch_count > _MAX_KEPT_PATCHES:
            self._last_pass = None
        return encodings

    def _run(self, tiles: list[Tensor], rows: int, columns: int) -> list[Tensor]:
        shape = len(tiles), rows, columns
        if not self._last_pass or self._last_pass.shape != shape:
            self._last_pass = None  # so that two never take memory at once
            self._last_pass = _Pass(self, *shape)
        return self._last_pass.run(tiles)


class _Pass:
    """The buffers and recordings for some tiles of one size."""

    def __init__(self, tower: Tower, count: int, rows: int, columns: int) -> None:
        ops, patches, width = tower.ops, tower.patches, tower.block_spec.hidden_size
        self.shape, self.patch_count = (count, rows, columns), count * rows * columns
        self._patches = patches
        self._positions = patches.by_window(tower.positions(rows, columns))
        empty = partial(torch.empty, self.patch_count, device=ops.device)
        self._pixels, self._residual = empty(patches.width), empty(width)
        self._taps = {index: empty(width) for index in tower.deepstack}
        edges = torch.arange(count + 1, dtype=torch.int32, device=ops.device) * (rows * columns)
        segments = edges.unfold(0, 2, 1).repeat_interleave(rows * columns, 0)
        rope = None
        if tower.rope_frequencies is not None:
            rope = patches.axial_rope(rows, columns, tower.rope_frequencies)
            rope = rope.to(ops.device).repeat(count, 1)

        # A pass always has all its rows, so the forward pass can use these tensors directly.
        residual, taps = self._residual, self._taps

        def forward(pixels: Tensor) -> Tensor:
            delta = ops.linear(ops.as_activations(pixels), tower.patch_embedding)
            for index, block in enumerate(tower.blocks):
                delta = block.forward(ops, residual, delta, segments, rope)
                if index in taps:
                    ops.add(ops.add(taps[index], residual), delta)
            ops.add(residual, delta)
            return ops.norm(residual, tower.final_norm) if tower.final_norm else residual

        self._kept = segments, rope  # a recording holds only their addresses
        self._replay = ops.record(forward, self._pixels)
        self._projectors = []
        for projector in (tower.projector, *tower.deepstack.values()):
            merged_width = width if projector.pools else width * patches.window**2
            merged = residual.new_empty(self.patch_count // patches.window**2, merged_width)
            replay = ops.record(partial(projector.forward, ops), merged)
            self._projectors.append((projector, merged, replay))

    def run(self, tiles: list[Tensor]) -> list[Tensor]:
        for tile, pixels in zip(tiles, self._pixels.chunk(len(tiles)), strict=True):
            self._patches.cut(tile, pixels)
        self._residual.view(len(tiles), *self._positions.shape).copy_(self._positions)
        for tap in self._taps.values():
            tap.zero_()
        outputs, levels = [self._replay(self.patch_count), *self._taps.values()], []
        for output, (projector, merged, replay) in zip(outputs, self._projectors, strict=True):
            merged.copy_(projector.merge(output.view(len(merged), -1, output.shape[1])))
            levels.append(replay(len(merged)).chunk(len(tiles)))
        # Each encoding has memory of its own, since a cache frees them one by one.
        return [torch.cat(parts, 1).float() for parts in zip(*levels, strict=True)]
