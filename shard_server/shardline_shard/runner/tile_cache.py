"""The encodings of image tiles on the device. The router decides which tiles it holds."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from shardline_proto import shard_pb2 as pb
from shardline_shard.models.vision import Tower
from shardline_shard.ops.transfer import upload

log = logging.getLogger(__name__)


class TileCache:
    """One pool with a row for each image token. A tile takes any free rows, so none is wasted."""

    def __init__(self, tower: Tower, num_tokens: int, device: torch.device) -> None:
        self._tower, self._device = tower, device
        self.encodings = torch.empty(num_tokens, tower.token_bytes // 4, device=device)
        self._free = np.arange(num_tokens)
        self._rows: dict[int, NDArray[np.int64]] = {}
        # Tiles whose encoding was not finite. They stay listed once they are dropped, because a
        # prefix hit can still cover them.
        self.failed: set[int] = set()

    def rows_of(self, tile: int, num_tokens: int) -> NDArray[np.int64]:
        """Where the tile's tokens are in `encodings`."""
        if (found := len(rows := self._rows.get(tile, self._free[:0]))) != num_tokens:
            raise ValueError(f"tile {tile} has {found} encoded tokens, and not {num_tokens}")
        return rows

    def drop(self, tiles: Sequence[int]) -> None:
        # Freed rows are used first, so a host's pool takes memory only as it fills.
        freed = [self._rows.pop(tile) for tile in tiles if tile in self._rows]
        self._free = np.concatenate([*freed, self._free])

    def add(self, tiles: Sequence[pb.Tile]) -> None:
        """Runs the tower, and waits for it."""
        self.drop([tile.id for tile in tiles])
        are_finite = []
        for tile, encoding in zip(tiles, self._tower.encode([*map(_pixels, tiles)]), strict=True):
            if len(encoding) > len(self._free):
                raise ValueError(f"tile {tile.id} does not fit in the image cache")
            self._rows[tile.id], self._free = np.split(self._free, [len(encoding)])
            are_finite.append(encoding.isfinite().all())
            # A NaN in the decoder would spoil the rest of its chunk, such as a system prompt whose
            # blocks other requests share.
            rows = upload(self._rows[tile.id], self._device)
            self.encodings.index_copy_(0, rows, encoding.nan_to_num_(0, 0, 0))
        for tile, is_finite in zip(tiles, torch.stack(are_finite).tolist(), strict=True):
            if not is_finite:
                log.warning("the vision tower overflowed on an image; its requests fail")
                self.failed.add(tile.id)


def _pixels(tile: pb.Tile) -> torch.Tensor:
    return torch.frombuffer(bytearray(tile.rgb), dtype=torch.uint8).view(tile.height, tile.width, 3)
