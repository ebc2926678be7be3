import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.weights.config import Config


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [rotated dimensions / 2]

    @classmethod
    def from_config(cls, config: Config, head_size: int) -> "Rope":
        own = config.section("rope_scaling", "rope_parameters")
        theta = own.get("rope_theta", config.get("rope_theta", 10000.0))
        if own.get("partial_rotary_factor", config.get("partial_rotary_factor", 1.0)) != 1:
            raise config.error("`partial_rotary_factor` is not supported")
        if head_size % 2:
            raise config.error(f"RoPE needs an even head size, not {head_size}")
        frequencies = 1 / theta ** (torch.arange(0, head_size, 2) / head_size)
        kind = own.find(str, "rope_type", "type") or "default"
        if kind == "linear":
            frequencies /= own.get("factor", 1.0)
        elif kind == "llama3":
            # Slow waves are stretched, fast ones kept, and those between blended.
            low, high = own.get("low_freq_factor", 1.0), own.get("high_freq_factor", 4.0)
            turns = own.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies *= kept + (1 - kept) / own.get("factor", 1.0)
        elif kind != "default":
            raise config.error(f"RoPE scaling {kind!r} is not supported, only linear and llama3")
        return cls(frequencies)

    def table(self, length: int) -> Tensor:
        """[position, cosines | sines]"""
        angles = torch.arange(length)[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)
