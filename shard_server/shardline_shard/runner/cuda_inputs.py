"""A pass's inputs on the GPU. A CUDA graph needs fixed sizes and addresses, so they are padded."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.transfer import staged
from shardline_shard.runner.base import PassInputs
from shardline_shard.runner.rows import Rows

_DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 257, 32), *range(320, 513, 64))
# For passes with prompts. From 256 tokens on, at most a ninth of a bucket is padding. A pass that
# is too large for all of them keeps the GPU busy for longer than Python takes to launch it.
_TOKEN_BUCKETS = (
    16, 32, 48, *range(64, 512, 32), *range(512, 1024, 64), *range(1024, 2049, 128)
)  # fmt: skip
_MIN_HEAD_ROWS = 64  # even with few slots, a draft or a prompt may need many rows of logits


class Shape(NamedTuple):
    rows: int
    tiles: int = 0  # the length of Batch.tiles; 0 if there is none, and each row is a tile


class Buckets:
    """The sizes that a session's passes are padded to."""

    def __init__(self, config: pb.Allocate, tile_tokens: int) -> None:
        self._slots, self.tile_tokens = config.slots, tile_tokens
        self.decode = _up_to(_DECODE_BUCKETS, config.slots)
        self.tokens = _up_to(_TOKEN_BUCKETS, config.max_step_tokens)
        head_rows = max(config.slots, min(config.max_step_tokens, _MIN_HEAD_ROWS))
        self.head = _up_to(_DECODE_BUCKETS, head_rows)
        self.largest = self.tiled(max(config.max_step_tokens, self.tokens[-1], self.decode[-1]))

    def shape_of(self, rows: Rows) -> Shape:
        count = len(rows.slots)
        # A draft's few rows go with the decoding ones, each as if it were a sequence.
        drafts_only = rows.has_drafts and len(rows.output_rows) == count
        if (drafts_only or count == len(rows.lengths)) and count <= self.decode[-1]:
            return Shape(_up_to(self.decode, count)[-1])
        return self.prompt_shape(count)

    def prompt_shape(self, count: int) -> Shape:
        return self.tiled(max(count, _up_to(self.tokens, count)[-1]))

    def tiled(self, rows: int) -> Shape:
        """The most tiles arise when every slot has a row, and one of them has all the others."""
        sequences = min(self._slots, rows)
        return Shape(rows, sequences + (rows - sequences) // self.tile_tokens)

    def head_size(self, num_outputs: int) -> int:
        return _up_to(self.head, num_outputs)[-1]


class InputBuffer:
    """All inputs in one int32 tensor, so that one copy uploads them. Its parts are:

    - `rows`, the PassInputs;
    - `tiles`, whose unused entries have no rows;
    - `outputs`: the row, slot and position of each row that goes through the head.
    """

    def __init__(self, buckets: Buckets, padding_row: list[int], device: torch.device) -> None:
        self._tile_tokens, self._device = buckets.tile_tokens, device
        # Each column starts at a multiple of 16 bytes, which Triton compiles for.
        rows, tiles, outputs = (n + -n % 4 for n in (*buckets.largest, buckets.head[-1]))
        parts = [
            np.repeat(padding_row, rows).reshape(-1, rows),
            np.zeros((tiles, 2)),
            np.repeat([0, *padding_row[:2]], outputs).reshape(-1, outputs),
        ]
        parts[1][0] = 0, 1  # so that a pass of only padding, as in the warm-up, has a tile too
        ends = np.cumsum([part.size for part in parts]).tolist()
        places = [(slice(end - p.size, end), p.shape) for end, p in zip(ends, parts, strict=True)]
        self._padding = np.concatenate(parts, axis=None).astype(np.int32)
        self._host = self._padding.copy()
        self._on_device = torch.from_numpy(self._padding).to(device, copy=True)
        self._rows, self._tiles, self._outputs = (self._host[at].reshape(s) for at, s in places)
        self.rows, self.tiles, self.outputs = (self._on_device[at].view(s) for at, s in places)

    def set_rows(self, inputs: PassInputs, lengths: list[int] | None) -> None:
        """`lengths` are those of the chunks, if the pass has tiles."""
        self._host[:] = self._padding
        self._rows[: len(inputs), : len(inputs[0])] = inputs
        if lengths is not None:
            tiles = _cut_into_tiles(np.array(lengths, np.int64), self._tile_tokens)
            self._tiles[: len(tiles)] = tiles

    def set_outputs(self, output_rows: list[int]) -> None:
        count, picked = len(output_rows), np.array(output_rows, np.int64)
        self._outputs[0, :count], self._outputs[1:, :count] = picked, self._rows[:2, picked]
        self._outputs[:, count:] = self._padding[-self._outputs.size :].reshape(3, -1)[:, count:]

    def upload(self) -> None:
        """Each upload has its own pinned copy, as the GPU may not have read the last one yet."""
        self._on_device.copy_(staged(self._host, self._device), non_blocking=True)

    def of_shape(self, shape: Shape) -> tuple[Sequence[Tensor], Tensor | None]:
        """The PassInputs and the tiles."""
        tiles = self.tiles[: shape.tiles] if shape.tiles else None
        return self.rows[:, : shape.rows].unbind(), tiles


def _cut_into_tiles(lengths: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """[tiles, (first row, row count)], for chunks of these lengths."""
    ends, counts = lengths.cumsum(), -(-lengths // size)
    index_in_chunk = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    first_rows = np.repeat(ends - lengths, counts) + size * index_in_chunk
    return np.column_stack([first_rows, np.minimum(size, np.repeat(ends, counts) - first_rows)])


def _up_to(sizes: Sequence[int], needed: int) -> list[int]:
    """The sizes up to the first that holds `needed` rows, or all of them if none does."""
    return list(sizes[: bisect_left(sizes, needed) + 1])
