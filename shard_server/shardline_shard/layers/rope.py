"""Rotary position embeddings, and the scalings that extend their context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.weights.config import MAX_CONTEXT, Config

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # [rotated dimensions / 2]
    gain: float = 1  # of the cosines and sines
    long: tuple[int, Tensor] | None = None  # LongRoPE: other frequencies, for a longer context
    context_length: int = 0  # the extended context, if the scaling states one
    # The kernels rotate dimension i of a head with i + len(frequencies). If the checkpoint pairs
    # others, queries and keys are loaded in this order, which changes no score.
    order: Tensor | None = None

    @classmethod
    def from_config(cls, config: Config, head_size: int) -> "Rope":
        """Newer configs have all settings in `rope_parameters`, and older ones at the top."""
        parameters = config.section("rope_parameters").values
        section = config.find(dict, "rope_scaling") or parameters
        # `rope_scaling` may have been added by hand to a config of the newer kind.
        unscaled = {key: parameters.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        given = {k: v for source in (unscaled, section) for k, v in source.items() if v is not None}
        merged = Config(config.values | given, config.source)
        kind = Config(section, config.source).find(str, "rope_type", "type") or "default"
        rotated = merged.size(
            "rotary_dim", default=int(head_size * merged.get("partial_rotary_factor", 1.0))
        )
        if rotated % 2 or (kind == "proportional" and head_size % 2) or rotated > head_size:
            raise config.error(
                f"RoPE cannot rotate {rotated} of a head's {head_size} dimensions; "
                "check `head_dim`, `rotary_dim` and `partial_rotary_factor`"
            )
        theta = merged.get("rope_theta", 10000.0)
        if kind == "proportional":
            return _proportional(theta, rotated, head_size, merged.get("factor", 1.0))
        frequencies = 1 / theta ** (torch.arange(0, rotated, 2) / rotated)
        if "divisors" in section:
            frequencies /= torch.tensor(merged.numbers("divisors", rotated // 2))
        if kind in ("su", "yarn") and "long_factor" in section:
            kind = "longrope"  # Phi-3's earlier names for it
        if kind not in _KINDS:
            raise config.error(
                f"RoPE scaling {kind!r} is not supported, only {', '.join(_KINDS)}, proportional"
            )
        return _KINDS[kind](merged, frequencies)

    def table(self, length: int) -> Tensor:
        """[position, cosines | sines], for a server whose context has this length."""
        frequencies = self.long[1] if self.long and length > self.long[0] else self.frequencies
        angles = torch.arange(length)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.gain


def _proportional(theta: float, rotated: int, head_size: int, factor: float) -> Rope:
    """The RoPE of a whole head, of which only the first pairs turn."""
    halves, pairs = torch.arange(head_size).view(2, -1), rotated // 2
    order = torch.cat([halves[:, :pairs].flatten(), halves[:, pairs:].flatten()])
    return Rope(1 / theta ** (torch.arange(0, rotated, 2) / head_size) / factor, order=order)


def _lengths(config: Config) -> tuple[int, float]:
    """The context that the model was first trained for, and by how much it was stretched."""
    original = config.size(_ORIGINAL, "max_position_embeddings")
    stretched = config.size("max_position_embeddings", default=original)
    return original, config.get("factor", stretched / original)


def _llama3(config: Config, frequencies: Tensor) -> Rope:
    """Divides low frequencies by `factor`, keeps high ones, and blends those in between."""
    low, high = config.get("low_freq_factor", 1.0), config.get("high_freq_factor", 4.0)
    rotations = config.size(_ORIGINAL) * frequencies / (2 * math.pi)
    kept = ((rotations - low) / (high - low)).clamp(0, 1)
    return Rope(frequencies * (kept + (1 - kept) / config.get("factor", 1.0)))


def _yarn(config: Config, frequencies: Tensor) -> Rope:
    """Like Llama 3's, but it blends by dimension, and also scales the attention scores."""
    (original, factor), count = _lengths(config), len(frequencies)

    def dimension_that_makes(rotations: float) -> float:
        theta = config.get("rope_theta", 10000.0)
        return count * math.log(original / (2 * math.pi * rotations)) / math.log(theta)

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, factor))

    low = dimension_that_makes(config.get("beta_fast", 0.0) or 32)
    high = dimension_that_makes(config.get("beta_slow", 0.0) or 1)
    if config.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * count - 1)
    stretched = ((torch.arange(count) - low) / (high - low or 0.001)).clamp(0, 1)
    over, under = config.get("mscale", 0.0), config.get("mscale_all_dim", 0.0)
    gain = mscale(over) / mscale(under) if over and under else mscale(1)
    if original * factor > MAX_CONTEXT:
        raise config.error(
            f"YaRN's `factor` times `{_ORIGINAL}` must be at most {MAX_CONTEXT:,}, "
            f"not {original * factor:,.0f}"
        )
    return Rope(
        frequencies * (1 - stretched + stretched / factor),
        config.get("attention_factor", gain),
        context_length=round(original * factor),
    )


def _longrope(config: Config, frequencies: Tensor) -> Rope:
    config.require(long_mscale=None, short_mscale=None)
    original, factor = _lengths(config)
    short, long = (
        frequencies / torch.tensor(config.numbers(key, len(frequencies)))
        for key in ("short_factor", "long_factor")
    )
    gain = math.sqrt(1 + math.log(max(1, factor)) / math.log(max(2, original)))
    return Rope(short, config.get("attention_factor", gain), (original, long))


_KINDS: dict[str, Callable[[Config, Tensor], Rope]] = {
    "default": lambda _, frequencies: Rope(frequencies),
    "linear": lambda config, frequencies: Rope(frequencies / config.get("factor", 1.0)),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
