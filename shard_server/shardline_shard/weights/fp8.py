"""Reads FP8 (e4m3) weights, with a scale for the tensor, for each output or for each block."""

from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.scales import read_by_block, scale_block_shape
from shardline_shard.weights.types import QuantizedWeight


class Fp8:
    name = "fp8"

    def __init__(self, config: Config, files: TensorFiles) -> None:
        self._files, self._block = files, scale_block_shape(config, "weight_block_size")
        if (kind := config.get("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
            raise config.error(f"FP8 with `fmt` {kind!r} is not supported, only e4m3")

    def read(self, slice_: Slice) -> QuantizedWeight:
        # Despite its name, `weight_scale_inv` multiplies the codes, as `weight_scale` does.
        inverse = f"{slice_.module}.weight_scale_inv"
        name = inverse if self._block or inverse in self._files else f"{slice_.module}.weight_scale"
        return read_fp8(self._files, slice_, name, self._block)


class FbgemmFp8(Fp8):
    """Meta's name for FP8 with a scale for each output."""

    name = "fbgemm_fp8"


def read_fp8(
    files: TensorFiles, slice_: Slice, scale_name: str, block: tuple[int, int] | None
) -> QuantizedWeight:
    """If `block` is None, there is one scale for the tensor, or one for each output."""
    name, rows, columns = f"{slice_.module}.weight", slice_.rows, slice_.columns
    codes = files.read(name, slice_.shape, rows, columns, types=["F8_E4M3"])
    scales, groups = read_by_block(files, slice_, scale_name, block)
    return QuantizedWeight.of_floats(codes, scales.float(), groups, bits=8)
