"""Reads what several towers share of `vision_config` and of the image processor's settings."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shardline_proto.checkpoint_files import is_present
from shardline_shard.common.errors import LoadError
from shardline_shard.models.families import common
from shardline_shard.ops.interface import Activation, Heads
from shardline_shard.weights.config import Config

MAX_PATCH_SIZE = 128  # in pixels, along one side
MAX_WINDOW = 16  # patches along one side of the square that becomes a token
MAX_TILE_SIDE = 1 << 14  # in pixels


class UnsupportedTowerError(Exception):
    """The checkpoint is sound, but its tower cannot be run. The message says why."""


@dataclass(frozen=True)
class Settings:
    model: Config  # all of config.json
    vision: Config  # its `vision_config`
    processor: Config
    hidden_size: int  # the decoder's


def read_processor(folder: Path) -> Config:
    """As in transformers, the newer place comes first."""
    if is_present(path := folder / "processor_config.json"):
        nested = Config.read(path).section("image_processor")
        if nested.values:
            return nested
    if not is_present(path := folder / "preprocessor_config.json"):
        raise UnsupportedTowerError(f"{path} is missing")
    return Config.read(path)


def bounded(config: Config, key: str, default: int, highest: int) -> int:
    if (value := config.size(key, default=default)) > highest:
        raise config.error(f"`{key}` must be from 1 to {highest:,}, not {value:,}")
    return value


def check_fit(processor: Config, key: str, default: int, wanted: int, unit: int = 1) -> None:
    """The router cuts tiles by the processor's settings, so those must suit the tower."""
    if (value := processor.size(key, default=default)) // unit != wanted // unit:
        raise processor.error(f"`{key}` must be {wanted} to fit `vision_config`, not {value}")


def read_activation(config: Config, key: str) -> Activation:
    config.find(str, key)  # a value of another type is a fault, and not an unknown activation
    try:
        return common.read_activation(config, key, "gelu_pytorch_tanh")
    except LoadError as error:
        raise UnsupportedTowerError(str(error)) from None


def read_heads(config: Config, hidden_size: int, key: str, default: int) -> Heads:
    """Heads that divide the hidden size among them."""
    count = bounded(config, key, default, 1024)
    if hidden_size % count:
        raise config.error(f"`{key}` must divide `hidden_size`, {hidden_size}, but is {count}")
    size = config.checked(int, f"hidden_size / {key}", hidden_size // count, range_of="head_dim")
    return Heads(count, count, size, 1)


def read_frequencies(config: Config, head_size: int, size_key: str, default_theta: float) -> Tensor:
    """For axial RoPE, where half of a head turns with the patch's row and half with its column."""
    rope = config.section("rope_parameters", "rope_scaling")
    if (kind := rope.get("rope_type", "axial")) not in ("axial", "default"):
        raise UnsupportedTowerError(f"its `rope_type` {kind!r} is not supported")
    if head_size % 4:
        raise config.error(f"`{size_key}` must be a multiple of 4, not {head_size}")
    theta = rope.get("rope_theta", config.get("rope_theta", default_theta))
    return 1 / theta ** (torch.arange(0, head_size // 2, 2) / (head_size // 2))


def read_colours(processor: Config) -> tuple[Tensor, Tensor]:
    """Gives each channel's gain and offset, which rescale and normalize a byte."""
    rescale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    if not 1e-6 <= rescale <= 1e6:
        raise processor.error(f"`rescale_factor` must be from 1e-06 to 1e+06, not {rescale:g}")
    if not processor.get("do_normalize", True):
        return torch.full((3,), float(rescale)), torch.zeros(3)
    mean, std = _per_channel(processor, "image_mean", -1e6), _per_channel(processor, "image_std")
    return rescale / std, -mean / std


def _per_channel(processor: Config, key: str, lowest: float = 1e-6) -> Tensor:
    given = processor.values.get(key)
    given = 0.5 if given is None else given
    values = [
        processor.checked(float, key, value)
        for value in (given if isinstance(given, list) else [given] * 3)
    ]
    if len(values) != 3 or not all(lowest <= value <= 1e6 for value in values):
        raise processor.error(f"`{key}` must be three numbers from {lowest:g} to 1e+06")
    return torch.tensor(values)
