"""The images' part of a step: which rows are image tokens, what they see, and their positions.

With M-RoPE (Qwen), a token has three positions: time, height and width. Each of RoPE's frequencies
turns by one of them. For text they are equal, but a tile advances them only by its longer side, so
the text after it uses an earlier row of the RoPE table than its position. An image token's row is
put together for each pass, in spare rows at the end of the table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.models.loaded import Model
from shardline_shard.ops.transfer import upload
from shardline_shard.runner.rows import Rows
from shardline_shard.runner.tile_cache import TileCache

TEXT = -1  # in ImageRows.encoding_rows


class _Span(NamedTuple):
    """A tile's place in a sequence."""

    tile: int
    start: int
    end: int
    columns: int
    rope_start: int  # M-RoPE's position for the tile's first token
    rope_end: int  # and for the token after the tile


class ImageRows(NamedTuple):
    """A pass's inputs, for each of its rows. The last two are empty if all its rows are text."""

    rope_rows: list[int]  # as in Batch
    encoding_rows: list[int]  # the token's row in the TileCache, or TEXT
    last_visible: list[int]  # as in Batch


class SessionImages:
    def __init__(self, model: Model, config: pb.Allocate, rope_tables: Sequence[Tensor]) -> None:
        """With M-RoPE, the tables must have a spare row for each token of a step."""
        assert model.tower
        self._device, sections = model.decoder.ops.device, model.decoder.spec.mrope_sections
        self.cache = TileCache(model.tower, config.image_cache_tokens, self._device)
        self.sees_ahead = model.tower.sees_ahead
        self._spans: dict[int, list[_Span]] = {}  # by slot, if it has any
        self._first_spare_row = config.max_sequence_tokens
        self._mrope_tables = [
            (table, upload(_axes(sections, table.shape[1] // 2), self._device))
            for table in rope_tables
            if sections
        ]

    def apply(self, step: pb.Step) -> None:
        if step.dropped_tiles:
            self.cache.drop(step.dropped_tiles)
        if step.new_tiles:
            self.cache.add(step.new_tiles)
        for sequence in step.new_sequences:
            self._spans.pop(sequence.slot, None)
            if sequence.tiles:
                self._spans[sequence.slot] = _spans_of(sequence)

    def prepare(self, rows: Rows, may_cut_tiles: bool = False) -> ImageRows:
        """Also fills the spare rows of the RoPE tables, so the pass must come next."""
        if not self._spans or self._spans.keys().isdisjoint(rows.slots):
            return ImageRows(rows.positions, [], [])
        result = ImageRows(rows.positions[:], [], [])
        grids: list[NDArray[np.int64]] = []
        spare_row = self._first_spare_row
        for first_row, chunk in rows.with_first_rows():
            offset, end = first_row - chunk.start, chunk.start + chunk.length
            text_end = end
            # From the back, so that decoding looks at only one span.
            for span in reversed(self._spans.get(chunk.slot, ())):
                if span.start >= end:
                    continue
                if (text_start := max(span.end, chunk.start)) < text_end:
                    shift = span.rope_end - span.end
                    shifted = range(text_start + shift, text_end + shift)
                    result.rope_rows[text_start + offset : text_end + offset] = shifted
                if span.end <= chunk.start:
                    break
                if self.sees_ahead and span.end > end and not may_cut_tiles:
                    raise ValueError(f"a chunk ends inside tile {span.tile}")
                part = range(max(span.start, chunk.start), min(span.end, end))
                at, text_end = slice(part.start + offset, part.stop + offset), span.start
                if not result.encoding_rows:
                    result.encoding_rows.extend([TEXT] * len(rows.slots))
                    result.last_visible.extend(rows.positions)
                tokens = np.arange(part.start, part.stop) - span.start
                encoded = self.cache.rows_of(span.tile, span.end - span.start)
                result.encoding_rows[at] = encoded[tokens].tolist()
                result.last_visible[at] = [part[-1]] * len(part)
                result.rope_rows[at] = range(spare_row, spare_row := spare_row + len(part))
                grid = np.column_stack([0 * tokens, *np.divmod(tokens, span.columns)])
                grids.append(span.rope_start + grid)
        if grids and self._mrope_tables:
            self._fill_spare_rows(np.concatenate(grids))
        return result

    def _fill_spare_rows(self, positions: NDArray[np.int64]) -> None:
        """`positions` is [image rows, (time, height, width)]."""
        on_device = upload(positions, self._device)
        for table, axes in self._mrope_tables:
            values = table.gather(0, on_device.index_select(1, axes))
            table[self._first_spare_row :][: len(values)] = values

    def failed_outputs(self, rows: Rows) -> list[int]:
        """The indices of the step's outputs whose sequence has a tile that failed."""
        if not (failed := self.cache.failed):
            return []
        return [
            index
            for index, row in enumerate(rows.output_rows)
            if any(span.tile in failed for span in self._spans.get(rows.slots[row], ()))
        ]


def _spans_of(sequence: pb.NewSequence) -> list[_Span]:
    spans, shift = [], 0
    for tile in sequence.tiles:
        end, rope_start = tile.start + tile.rows * tile.columns, tile.start + shift
        rope_end = rope_start + max(tile.rows, tile.columns)
        spans.append(_Span(tile.tile, tile.start, end, tile.columns, rope_start, rope_end))
        shift = rope_end - end
    return spans


def _axes(sections: Sequence[int], frequencies: int) -> Tensor:
    """Which of the three positions each column of a RoPE table turns by.

    The frequencies take turns among them, until height and width have had their sections.
    """
    axes = [i % 3 if i // 3 < sections[i % 3] else 0 for i in range(frequencies)]
    return torch.tensor(axes * 2)
