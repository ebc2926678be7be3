"""Lays an image out for each family of vision models, with the settings of the checkpoint.

The sizes and the text must equal those of transformers' processors to the pixel and the token, as
the models were trained on them. So the arithmetic here rounds in the same places.
"""

import math
from pathlib import Path
from typing import Any

from PIL.Image import Resampling

from shardline_router.core.errors import StartupError
from shardline_router.images.layout import Cut, Layout, Size
from shardline_router.text.files import read_settings

Settings = dict[str, Any]


class Processor:
    placeholder: str  # what the chat template writes for an image
    image_token: str  # stands at each position of a tile
    resample = Resampling.BICUBIC

    def __init__(self, settings: Settings, config: Settings) -> None:
        """`settings` has the processor's and the image processor's. `config` is config.json."""
        self.resample = Resampling(settings.get("resample", self.resample))

    def layout(self, width: int, height: int) -> Layout:
        raise NotImplementedError

    def limit_tokens(self, max_tokens: int) -> None:
        """Lowers the resolution to about this many tokens for an image, if the family can."""


class _Idefics3(Processor):
    """Square tiles in a grid, and then the whole image as one more."""

    placeholder = image_token = "<image>"
    resample = Resampling.LANCZOS
    _EDGE, _MAX_SIDE = "<fake_token_around_image>", 4096

    def __init__(self, settings: Settings, config: Settings) -> None:
        super().__init__(settings, config)
        self._side = _count(settings.get("max_image_size", {}), "longest_edge", 364)
        self._longest = _count(settings.get("size", {}), "longest_edge", 4 * 364)
        self._resizes = settings.get("do_resize", True)
        self._splits = settings.get("do_image_splitting", True)
        patches = self._side // _count(config["vision_config"], "patch_size", 32)
        self._grid = patches // _count(config, "scale_factor", 2)

    def limit_tokens(self, max_tokens: int) -> None:
        tiles_across = math.isqrt(max(1, max_tokens // self._grid**2 - 1))
        self._longest, self._resizes = min(self._longest, tiles_across * self._side), True

    def layout(self, width: int, height: int) -> Layout:
        side, grid = self._side, self._grid
        long, short = max(width, height), min(width, height)
        is_wide, resizes = width >= height, []

        def oriented(long: int, short: int) -> Size:
            return (long, short) if is_wide else (short, long)

        def short_side_for(new_long: int) -> int:
            return int(new_long / (long / short) if is_wide else new_long * (short / long))

        if self._resizes:
            short = short_side_for(self._longest)
            long, short = self._longest, max(1, short + short % 2)
            if long > self._MAX_SIDE:
                long, short = self._MAX_SIDE, max(1, short_side_for(self._MAX_SIDE))
            resizes.append(size := oriented(long, short))
            long, short, is_wide = max(size), min(size), size[0] >= size[1]
        rows = columns = 1
        if self._splits:
            along = math.ceil(long / side)
            columns, rows = oriented(along, max(1, math.ceil(short_side_for(along * side) / side)))
            resizes.append((columns * side, rows * side))

        tokens, cuts, text = self.image_token * grid**2, [], ""
        if rows * columns > 1:
            for row in range(rows):
                for column in range(columns):
                    cuts.append(Cut((side, side), grid, grid, (column * side, row * side)))
                    text += f"{self._EDGE}<row_{row + 1}_col_{column + 1}>{tokens}"
                text += "\n"
            text += "\n"
        text += f"{self._EDGE}<global-img>{tokens}{self._EDGE}"
        return Layout([*cuts, Cut((side, side), grid, grid)], text, tuple(resizes))


class _Qwen(Processor):
    """One tile, as near to the image's own size as whole tokens and the bounds on area allow."""

    placeholder = image_token = "<|image_pad|>"

    def __init__(self, settings: Settings, config: Settings) -> None:
        super().__init__(settings, config)
        self._unit = _count(settings, "patch_size", 14) * _count(settings, "merge_size", 2)
        size = settings.get("size", {})
        self._min_area = _count(settings, "min_pixels", size.get("shortest_edge", 56 * 56))
        self._max_area = _count(settings, "max_pixels", size.get("longest_edge", 28 * 28 * 1280))

    def limit_tokens(self, max_tokens: int) -> None:
        self._max_area = min(self._max_area, max_tokens * self._unit**2)
        self._min_area = min(self._min_area, self._max_area // 4)  # Growing rounds up.

    def layout(self, width: int, height: int) -> Layout:
        unit, sides = self._unit, (height, width)
        rows, columns = (round(side / unit) for side in sides)
        if rows * columns * unit**2 > self._max_area:
            shrink = math.sqrt(width * height / self._max_area)
            rows, columns = (max(1, math.floor(side / shrink / unit)) for side in sides)
        elif rows * columns * unit**2 < self._min_area:
            grow = math.sqrt(self._min_area / (width * height))
            rows, columns = (math.ceil(side * grow / unit) for side in sides)
        cut = Cut((columns * unit, rows * unit), rows, columns)
        return Layout([cut], self.image_token * cut.num_tokens)


class _Gemma3(Processor):
    """One square tile, whatever the image's shape."""

    placeholder, image_token = "<start_of_image>", "<image_soft_token>"
    resample = Resampling.BILINEAR

    def __init__(self, settings: Settings, config: Settings) -> None:
        super().__init__(settings, config)
        size = settings.get("size", {})
        grid = math.isqrt(_count(config, "mm_tokens_per_image", 256))
        self._cut = Cut((_count(size, "width", 224), _count(size, "height", 224)), grid, grid)

    def layout(self, width: int, height: int) -> Layout:
        tokens = self.image_token * self._cut.num_tokens
        return Layout([self._cut], f"\n\n{self.placeholder}{tokens}<end_of_image>\n\n")


class _Gemma4(Processor):
    """One tile of the image's shape, as large as a fixed number of tokens allows."""

    placeholder = image_token = "<|image|>"

    def __init__(self, settings: Settings, config: Settings) -> None:
        super().__init__(settings, config)
        self._unit = _count(settings, "patch_size", 16) * _count(settings, "pooling_kernel_size", 3)
        self._max_tokens = _count(settings, "max_soft_tokens", 280)

    def limit_tokens(self, max_tokens: int) -> None:
        self._max_tokens = min(self._max_tokens, max_tokens)

    def layout(self, width: int, height: int) -> Layout:
        unit = self._unit
        scale = math.sqrt(self._max_tokens * unit**2 / (width * height))
        rows, columns = (math.floor(scale * side / unit) for side in (height, width))
        if not rows and width >= height:
            rows, columns = 1, min(width // height, self._max_tokens)
        elif not (rows and columns):
            rows, columns = min(height // width, self._max_tokens), 1
        cut = Cut((columns * unit, rows * unit), rows, columns)
        return Layout([cut], f"<|image>{self.image_token * cut.num_tokens}<image|>")


_BY_MODEL_TYPE: dict[str, type[Processor]] = {
    "idefics3": _Idefics3,
    "smolvlm": _Idefics3,
    "qwen3_vl": _Qwen,
    "qwen3_vl_moe": _Qwen,
    "qwen3_5": _Qwen,
    "qwen3_5_moe": _Qwen,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
}


def takes_images(path: Path) -> bool:
    """Whether the checkpoint describes a vision model of a known family."""
    config = read_settings(path / "config.json") if path.is_dir() else {}
    return str(config.get("model_type")) in _BY_MODEL_TYPE and bool(config.get("vision_config"))


def load_processor(path: Path) -> Processor | None:
    """None for a text model. Raises `StartupError` if the processor's files cannot be used."""
    if not takes_images(path):
        return None
    config = read_settings(path / "config.json")
    settings = read_settings(file := path / "processor_config.json").get("image_processor")
    if not (settings := settings or read_settings(file := path / "preprocessor_config.json")):
        raise StartupError(f"{file.name} is missing")
    try:
        given = {name: value for name, value in settings.items() if value is not None}
        return _BY_MODEL_TYPE[config["model_type"]](given, config)
    except (ValueError, TypeError, AttributeError) as error:
        raise StartupError(f"{file.name} cannot be used: {error}") from None


def _count(settings: Settings, name: str, default: int) -> int:
    if type(value := settings.get(name, default)) is not int or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return value
