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
        for what, present in refused.items():
            if present:
                raise config.error(f"AWQ with {what} is not supported; use a 4-bit GEMM export")

    def read(self, part: Slice) -> QuantizedWeight:
        files, name, (outputs, inputs) = self._files, part.module, part.shape
        rows, columns = part.rows, part.columns
        group_size = self._group_size if self._group_size > 0 else inputs
        count = -(-inputs // group_size)
        words, wanted = words_for(rows, 4)
        codes = files.read(f"{name}.qweight", (inputs, outputs // 8), columns, words, types=["I32"])
        zeros = files.read(
            f"{name}.qzeros", (count, outputs // 8), range(count), words, types=["I32"]
        )
        scales = files.read(f"{name}.scales", (count, outputs), range(count), rows)
        return QuantizedWeight(
            codes=_in_order(codes)[:, wanted].T,
            scales=scales.T.float(),
            zeros=_in_order(zeros)[:, wanted].T,
            groups=torch.arange(columns.start, columns.stop) // group_size,
            bits=4,
        )


def _in_order(words: Tensor) -> Tensor:
    """A word holds its four even outputs, then its four odd ones."""
    return unpack(words, 4).view(len(words), -1, 2, 4).transpose(2, 3).reshape(len(words), -1)
