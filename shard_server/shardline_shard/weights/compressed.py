"""Reads llm-compressor's compressed-tensors format: packed integers and FP8."""

import re

import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.bits import unpack, words_for
from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.fp8 import read_fp8, scale_block_shape
from shardline_shard.weights.types import QuantizedWeight

# For each supported format: the type of its weights, their bit widths, and its strategies.
_SCHEMES = {
    "pack-quantized": ("int", (2, 3, 4, 8), ("tensor", "channel", "group")),
    "float-quantized": ("float", (8,), ("tensor", "channel", "group", "block")),
    "naive-quantized": ("float", (8,), ("tensor", "channel", "group", "block")),
}


class CompressedTensors:
    """Activation quantization is ignored, because a higher precision is always safe."""

    name = "compressed-tensors"

    def __init__(self, config: Config, files: TensorFiles) -> None:
        self._config, self._files = config, files
        if config.section("sparsity_config").get("format", "dense") != "dense":
            raise config.error("compressed-tensors with a `sparsity_config` is not supported")
        if config.section("transform_config").values:
            raise config.error("compressed-tensors with a `transform_config` is not supported")
        self._targets: list[tuple[str, Config]] = []
        groups = config.section("config_groups")
        for group in map(groups.section, groups.values):
            if (weights := group.section("weights")).values:
                _check_supported(group.find(str, "format") or config.get("format", ""), weights)
                self._targets += [
                    (str(name), weights) for name in group.find(list, "targets") or []
                ]

    def _scheme(self, tensor: str) -> Config:
        """Finds a tensor's settings. A target name wins over a regex, and that over `Linear`."""
        module = self._files.entry(tensor).key.rpartition(".")[0]
        try:
            matches = [
                *(scheme for name, scheme in self._targets if name == module),
                *(s for n, s in self._targets if n.startswith("re:") and re.match(n[3:], module)),
                *(scheme for name, scheme in self._targets if name == "Linear"),
            ]
        except re.error as error:
            raise self._config.error(f"`targets` has a bad pattern: {error}") from None
        if not matches:
            raise self._config.error(f"{module} is quantized, but is in no group's `targets`")
        return matches[0]

    def read(self, slice_: Slice) -> QuantizedWeight:
        if (packed := f"{slice_.module}.weight_packed") in self._files:
            return self._read_integers(slice_, self._scheme(packed))
        scheme = self._scheme(f"{slice_.module}.weight")
        block = scale_block_shape(scheme, "block_structure")
        if scheme.get("strategy", "") == "group":
            block = 1, scheme.size("group_size")
        return read_fp8(self._files, slice_, f"{slice_.module}.weight_scale", block)

    def _read_integers(self, slice_: Slice, scheme: Config) -> QuantizedWeight:
        files, name, (outputs, inputs) = self._files, f"{slice_.module}.weight", slice_.shape
        rows, columns = slice_.rows, slice_.columns
        bits, strategy = scheme.size("num_bits"), scheme.get("strategy", "")
        group_size = scheme.size("group_size") if strategy == "group" else inputs
        num_groups = -(-inputs // group_size)

        words, in_words = words_for(columns, bits)
        shape = (outputs, -(-inputs * bits // 32))
        codes = unpack(files.read(f"{name}_packed", shape, rows, words, types=["I32"]), bits)
        if strategy == "tensor":
            scales = files.read(f"{name}_scale", (1,)).expand(len(rows), 1)
        else:
            scales = files.read(f"{name}_scale", (outputs, num_groups), rows)

        zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
        if scheme.get("symmetric", True):
            pass
        elif strategy == "tensor":
            zeros += files.read(f"{name}_zero_point", (1,), types=["I8"]).view(torch.uint8)
        else:
            zero_words, in_zero_words = words_for(rows, bits)
            shape = (-(-outputs * bits // 32), num_groups)
            packed = files.read(f"{name}_zero_point", shape, zero_words, types=["I32"])
            zeros = unpack(packed.T, bits)[:, in_zero_words].T

        groups = torch.arange(columns.start, columns.stop) // group_size
        if f"{name}_g_idx" in files:
            g_idx = files.read(f"{name}_g_idx", (inputs,), types=["I32", "I64"]).long()
            if g_idx.max() >= num_groups:
                raise LoadError(f"{files.path}: {name}_g_idx names a group past {num_groups - 1}")
            # A g_idx of -1 is a placeholder, saved when there is no act-order.
            groups = groups if g_idx.min() < 0 else g_idx[columns.start : columns.stop]
        return QuantizedWeight(
            codes[:, in_words], scales.float(), zeros, groups, bits=8 if bits == 8 else 4
        )


def _check_supported(layout: str, weights: Config) -> None:
    kind, bits = weights.get("type", "int"), weights.size("num_bits")
    strategy, symmetric = weights.get("strategy", ""), weights.get("symmetric", True)
    supported_kind, widths, strategies = _SCHEMES.get(layout, ("", (), ()))
    if (
        kind != supported_kind
        or bits not in widths
        or strategy not in strategies
        or not (symmetric or kind == "int")
    ):
        raise weights.error(
            f"compressed-tensors {layout!r} with {bits}-bit {kind} weights by {strategy} is not "
            "supported, only pack-quantized integers of 2, 3, 4 or 8 bits, and symmetric FP8"
        )
