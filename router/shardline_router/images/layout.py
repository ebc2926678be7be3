"""How one image becomes tiles and prompt text, and the cutting itself."""

import hashlib
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from PIL import Image

from shardline_router.core.tiles import Tile

Size: TypeAlias = tuple[int, int]  # width and height


class Cut(NamedTuple):
    """One tile. It is cropped at `corner`, or without one it is the whole image, resized."""

    size: Size
    rows: int
    columns: int
    corner: tuple[int, int] | None = None

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class Layout(NamedTuple):
    """It follows from the image's size alone, so a prompt can be counted without any decoding."""

    cuts: list[Cut]
    text: str  # replaces the chat template's placeholder, and has each cut's tokens in turn
    resizes: tuple[Size, ...] = ()  # that the image goes through before it is cut

    @property
    def num_tokens(self) -> int:
        return sum(cut.num_tokens for cut in self.cuts)

    @property
    def tile_bytes(self) -> int:
        return sum(3 * cut.size[0] * cut.size[1] for cut in self.cuts)

    def resizing_bytes(self, size: Size) -> int:
        """The peak for an image of this size. Pillow resizes the rows first, and then the rest."""
        steps = [size, *self.resizes, self.cuts[-1].size]
        return max(8 * width * (height + before[1]) for before, (width, height) in pairwise(steps))

    def tiles(self, image: Image.Image, resample: Image.Resampling, salt: bytes) -> list[Tile]:
        """Only tiles with the same `salt` share their encodings."""
        for size in self.resizes:
            image = image.resize(size, resample)
        tiles = []
        for (width, height), rows, columns, corner in self.cuts:
            if corner:
                piece = image.crop((*corner, corner[0] + width, corner[1] + height))
            else:
                piece = image.resize((width, height), resample)
            digest = hashlib.sha256(salt + width.to_bytes(4) + height.to_bytes(4))
            digest.update(rgb := piece.tobytes())
            tiles.append(Tile(digest.digest(), width, height, rows, columns, rgb))
        return tiles
