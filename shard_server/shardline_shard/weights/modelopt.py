"""Reads the checkpoints of NVIDIA's ModelOpt: NVFP4 and FP8, also mixed in one model."""

from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.fp4 import read_nvfp4
from shardline_shard.weights.fp8 import read_fp8
from shardline_shard.weights.types import NVFP4_BLOCK, QuantizedWeight

_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")


class ModelOpt:
    """The config only serves to refuse early. A module's tensors decide its format."""

    name = "modelopt"

    def __init__(self, config: Config, files: TensorFiles) -> None:
        self._files = files
        # This is how hf_quant_config.json nests its settings, and config.json may hold a copy.
        if "quantization" in config.values:
            config = config.section("quantization")
        if config.get("quant_algo", "").upper() == "MIXED_PRECISION":
            layers = config.section("quantized_layers")
            for module in layers.values:
                _check_supported(layers.section(module), f" in {module}")
        else:
            _check_supported(config)

    def read(self, slice_: Slice) -> QuantizedWeight:
        weight = f"{slice_.module}.weight"
        if self._files.entry(weight).dtype == "U8":
            return read_nvfp4(self._files, slice_, weight, f"{weight}_scale_2", divides=False)
        return read_fp8(self._files, slice_, f"{weight}_scale", None)


def _check_supported(settings: Config, where: str = "") -> None:
    """There is no algorithm if only the KV cache is quantized."""
    algorithm = settings.get("quant_algo", "").upper()
    if algorithm and algorithm not in _ALGORITHMS:
        raise settings.error(
            f"ModelOpt's {algorithm}{where} is not supported; choose an export that has only "
            + ", ".join(_ALGORITHMS)
        )
    if "NVFP4" in algorithm:
        settings.require(group_size=NVFP4_BLOCK)
