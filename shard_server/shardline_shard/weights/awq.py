"""Reads AutoAWQ's 4-bit GEMM format."""

import torch
from torch import Tensor

from shardline_shard.weights.bits import unpack, words_for
from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.types import QuantizedWeight


class Awq:
    name = "awq"

    def __init__(self, config: Config, files: TensorFiles) -> None:
        self._files = files
        self._group_size = config.find(int, "group_size", "q_group_size") or -1
        version = (config.find(str, "version", "format") or "gemm").lower()
        bits = config.size("bits", "w_bit")
        refused = {
            f"version {version!r}": version != "gemm",
            f"{bits} bits": bits != 4,
            "the llm-awq backend": config.get("backend", "").lower() == "llm-awq",
            "`zero_point` false": not config.get("zero_point", True),
        }
        for feature, present in refused.items():
            if present:
                raise config.error(f"AWQ with {feature} is not supported; use a 4-bit GEMM export")

    def read(self, slice_: Slice) -> QuantizedWeight:
        files, name, (outputs, inputs) = self._files, slice_.module, slice_.shape
        rows, columns = slice_.rows, slice_.columns
        group_size = self._group_size if self._group_size > 0 else inputs
        num_groups = -(-inputs // group_size)
        words, in_words = words_for(rows, 4)
        codes = files.read(f"{name}.qweight", (inputs, outputs // 8), columns, words, types=["I32"])
        zeros = files.read(
            f"{name}.qzeros", (num_groups, outputs // 8), range(num_groups), words, types=["I32"]
        )
        scales = files.read(f"{name}.scales", (num_groups, outputs), range(num_groups), rows)
        return QuantizedWeight(
            codes=_unpack_in_order(codes)[:, in_words].T,
            scales=scales.T.float(),
            zeros=_unpack_in_order(zeros)[:, in_words].T,
            groups=torch.arange(columns.start, columns.stop) // group_size,
            bits=4,
        )


def _unpack_in_order(words: Tensor) -> Tensor:
    """AWQ packs eight outputs in a word: the four even ones, then the four odd ones."""
    return unpack(words, 4).view(len(words), -1, 2, 4).transpose(2, 3).reshape(len(words), -1)
