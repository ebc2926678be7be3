"""The rows and columns that llama.cpp's converter reorders, to suit its own kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from shardline_shard.weights.config import Config
from shardline_shard.weights.types import Weight

_PAIRED_ROPE = {
    "llama", "granite", "granitehybrid", "mistral3", "nemotron_h", "nemotron_h_moe", "smollm3",
}  # fmt: skip
_BY_VALUE_HEAD = ("in_proj_qkv", "in_proj_z", "conv1d", "out_proj")
_ONE_FOR_EACH_HEAD = ("in_proj_a", "in_proj_b", "A_log", "dt_bias")


class Orders:
    """Each method gives the file's index for each of transformers', or None if they are equal."""

    def __init__(self, architecture: str, config: Config) -> None:
        self._config, self._pairs_rope = config, architecture in _PAIRED_ROPE
        heads = [config.get(f"linear_num_{kind}_heads", 0) for kind in ("key", "value")]
        self._tiles_heads = architecture.startswith("qwen35") and heads[0] != heads[1]

    def of_rows(self, module: str, count: int) -> Tensor | None:
        last = module.rpartition(".")[2]
        if self._pairs_rope and last in ("q_proj", "k_proj"):
            # RoPE's pairs are side by side, where transformers has them half a head apart.
            default = self._config.size("hidden_size") // self._config.size("num_attention_heads")
            half = self._config.size("head_dim", default=default) // 2
            return torch.arange(count).view(-1, half, 2).mT.flatten()
        return None if last == "out_proj" else self._of_value_heads(module, count)

    def of_columns(self, module: str, count: int) -> Tensor | None:
        return self._of_value_heads(module, count) if module.endswith("out_proj") else None

    def _of_value_heads(self, module: str, count: int) -> Tensor | None:
        """The file has each key head's first value head, then each one's second, and so on."""
        last = module.rpartition("linear_attn.")[2]
        if not self._tiles_heads or last not in _BY_VALUE_HEAD + _ONE_FOR_EACH_HEAD:
            return None
        config, order = self._config, torch.arange(count)
        size = config.size("linear_value_head_dim") if last in _BY_VALUE_HEAD else 1
        values = order[-config.size("linear_num_value_heads") * size :]  # after queries and keys
        values[:] = (
            values.view(-1, config.size("linear_num_key_heads"), size).transpose(0, 1).flatten()
        )
        return order


def take_columns(weight: Weight, columns: Tensor) -> Weight:
    """Groups are numbered anew, so that the kernels find them in order. A K-quant's scales stay
    with their groups, but no longer form super-blocks."""
    if isinstance(weight, Tensor):
        return weight[:, columns]
    sources, groups = weight.groups[columns].unique_consecutive(return_inverse=True)
    return replace(
        weight,
        codes=weight.codes[:, columns],
        scales=weight.scales[:, sources],
        zeros=weight.zeros[:, sources],
        groups=groups,
        super_scales=None,
    )
