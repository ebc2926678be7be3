"""Cuts tiles into patches, which are the rows of a tower's activations.

A *window* is the square of patches that becomes one token. Rows go window by window, so that
merging or pooling a window's patches needs no copy. Attention does not depend on that order.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Patches:
    size: int  # in pixels, along one side
    window: int  # in patches, along one side
    gain: Tensor  # float32 [channels], with `offset`: from a byte to the tower's input
    offset: Tensor
    max_count: int  # in the largest tile that the checkpoint's processor makes

    @property
    def width(self) -> int:
        return 3 * self.size**2

    @property
    def window_size(self) -> tuple[int, int]:
        """In pixels."""
        return self.size * self.window, self.size * self.window

    def grid(self, tile: Tensor) -> tuple[int, int]:
        """Rows and columns of patches. As in a convolution, leftover pixels are dropped."""
        height, width, _ = tile.shape
        rows, columns = height // self.size, width // self.size
        if not rows or not columns or rows % self.window or columns % self.window:
            raise ValueError(
                f"a tile of {width} x {height} pixels is not made of squares of "
                f"{self.size * self.window}"
            )
        return rows, columns

    def cut(self, tile: Tensor, out: Tensor) -> None:
        """Fills `out` [patches, width]. A patch's values go by row, column and then channel."""
        (rows, columns), size = self.grid(tile), self.size
        pixels = tile.to(out.device)[: rows * size, : columns * size]
        pixels = pixels.reshape(rows, size, columns, 3 * size).transpose(1, 2)
        gain, offset = (x.to(out.device).repeat(size**2) for x in (self.gain, self.offset))
        out.copy_(self.by_window(pixels)).mul_(gain).add_(offset)

    def by_window(self, grid: Tensor) -> Tensor:
        """From [rows, columns, ...] to [patches, values]."""
        windows = torch.unflatten(torch.unflatten(grid, 1, (-1, self.window)), 0, (-1, self.window))
        return windows.transpose(1, 2).flatten(0, 3).flatten(1)

    def axial_rope(self, rows: int, columns: int, frequencies: Tensor) -> Tensor:
        """[patches, cosines | sines], each for the row's frequencies and then the column's."""
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        angles = self.by_window(places.view(rows, columns, 2, 1) * frequencies)
        return torch.cat([angles.cos(), angles.sin()], 1)
