import re

import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.bits import unpack, words_for
from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.fp8 import block_of, read_fp8
from shardline_shard.weights.types import QuantizedWeight

# Format: its type, bits and strategies.
_SCHEMES = {
    "pack-quantized": ("int", (2, 3, 4, 8), ("tensor", "channel", "group")),
    "float-quantized": ("float", (8,), ("tensor", "channel", "group", "block")),
    "naive-quantized": ("float", (8,), ("tensor", "channel", "group", "block")),
}


class CompressedTensors:
    """Activations run at a higher precision than the config allows, which is always right."""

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
                _check(group.find(str, "format") or config.get("format", ""), weights)
                self._targets += [
                    (str(name), weights) for name in group.find(list, "targets") or []
                ]

    def _scheme(self, tensor: str) -> Config:
        """A module's own name wins over a pattern, and a pattern over its class."""
        module = self._files.entry(tensor).key.rpartition(".")[0]
        try:
            found = [
                *(scheme for name, scheme in self._targets if name == module),
                *(s for n, s in self._targets if n.startswith("re:") and re.match(n[3:], module)),
                *(scheme for name, scheme in self._targets if name == "Linear"),
            ]
        except re.error as error:
            raise self._config.error(f"`targets` has a bad pattern: {error}") from None
        if not found:
            raise self._config.error(f"{module} is quantized, but is in no group's `targets`")
        return found[0]

    def read(self, part: Slice) -> QuantizedWeight:
        if (packed := f"{part.module}.weight_packed") in self._files:
            return self._integers(part, self._scheme(packed))
        scheme = self._scheme(f"{part.module}.weight")
        block = block_of(scheme, "block_structure")
        if scheme.get("strategy", "") == "group":
            block = 1, scheme.size("group_size")
        return read_fp8(self._files, part, f"{part.module}.weight_scale", block)

    def _integers(self, part: Slice, scheme: Config) -> QuantizedWeight:
        files, name, (outputs, inputs) = self._files, f"{part.module}.weight", part.shape
        rows, columns = part.rows, part.columns
        bits, strategy = scheme.size("num_bits"), scheme.get("strategy", "")
        size = scheme.size("group_size") if strategy == "group" else inputs
        count = -(-inputs // size)

        words, wanted = words_for(columns, bits)
        shape = (outputs, -(-inputs * bits // 32))
        codes = unpack(files.read(f"{name}_packed", shape, rows, words, types=["I32"]), bits)
        if strategy == "tensor":
            scales = files.read(f"{name}_scale", (1,)).expand(len(rows), 1)
        else:
            scales = files.read(f"{name}_scale", (outputs, count), rows)

        zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
        if scheme.get("symmetric", True):
            pass
        elif strategy == "tensor":
            zeros += files.read(f"{name}_zero_point", (1,), types=["I8"]).view(torch.uint8)
        else:
            own, among = words_for(rows, bits)
            shape = (-(-outputs * bits // 32), count)
            packed = files.read(f"{name}_zero_point", shape, own, types=["I32"])
            zeros = unpack(packed.T, bits)[:, among].T

        groups = torch.arange(columns.start, columns.stop) // size
        if f"{name}_g_idx" in files:
            order = files.read(f"{name}_g_idx", (inputs,), types=["I32", "I64"]).long()
            if order.max() >= count:
                raise LoadError(f"{files.path}: {name}_g_idx names a group past {count - 1}")
            groups = groups if order.min() < 0 else order[columns.start : columns.stop]
        return QuantizedWeight(
            codes[:, wanted], scales.float(), zeros, groups, bits=8 if bits == 8 else 4
        )


def _check(layout: str, weights: Config) -> None:
    kind, bits = weights.get("type", "int"), weights.size("num_bits")
    strategy, symmetric = weights.get("strategy", ""), weights.get("symmetric", True)
    own, widths, strategies = _SCHEMES.get(layout, ("", (), ()))
    if (
        kind != own
        or bits not in widths
        or strategy not in strategies
        or not (symmetric or kind == "int")
    ):
        raise weights.error(
            f"compressed-tensors {layout!r} with {bits}-bit {kind} weights by {strategy} is not "
            "supported, only pack-quantized integers of 2, 3, 4 or 8 bits, and symmetric FP8"
        )
