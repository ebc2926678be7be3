"""Reads llm-compressor's compressed-tensors format: integers, FP8, NVFP4 and MXFP4."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.bits import unpack, words_for
from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.fp4 import read_mxfp4, read_nvfp4
from shardline_shard.weights.fp8 import read_fp8
from shardline_shard.weights.scales import read_by_block, scale_block_shape
from shardline_shard.weights.types import MXFP4_BLOCK, NVFP4_BLOCK, QuantizedWeight


class _Scheme(NamedTuple):
    layouts: tuple[str, ...]  # the config's names for it, under `format`
    kind: str
    widths: tuple[int, ...]
    strategies: tuple[str, ...]
    group_size: int | None = None  # if there is only one


_BY_ROW = ("tensor", "channel", "group")
_SCHEMES = [
    _Scheme(("pack-quantized",), "int", (2, 3, 4, 8), _BY_ROW),
    _Scheme(("int-quantized", "naive-quantized"), "int", (2, 3, 4, 8), (*_BY_ROW, "block")),
    _Scheme(("float-quantized", "naive-quantized"), "float", (8,), (*_BY_ROW, "block")),
    _Scheme(("nvfp4-pack-quantized",), "float", (4,), ("tensor_group",), NVFP4_BLOCK),
    _Scheme(("mxfp4-pack-quantized",), "float", (4,), ("group",), MXFP4_BLOCK),
]
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens\w*|(\w+_)?embeddings?|wte|wpe)")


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
        """Finds a tensor's settings. A target name wins over a regex, and that over a class."""
        module = self._files.entry(tensor).key.rpartition(".")[0]
        classes = ["Embedding", "Linear"] if _EMBEDDING.fullmatch(module) else ["Linear"]
        try:
            matches = [
                *(scheme for name, scheme in self._targets if name == module),
                *(s for n, s in self._targets if n.startswith("re:") and re.match(n[3:], module)),
                *(scheme for kind in classes for name, scheme in self._targets if name == kind),
            ]
        except re.error as error:
            raise self._config.error(f"`targets` has a bad pattern: {error}") from None
        if not matches:
            raise self._config.error(f"{module} is quantized, but is in no group's `targets`")
        return matches[0]

    def read(self, slice_: Slice) -> QuantizedWeight:
        files, name = self._files, f"{slice_.module}.weight"
        if (packed := f"{name}_packed") in files:
            scheme = self._scheme(packed)
            if scheme.get("type", "int") == "int":
                return self._read_packed_integers(slice_, scheme)
            if scheme.get("strategy", "") == "group":
                return read_mxfp4(files, slice_, packed)
            return read_nvfp4(files, slice_, packed, f"{name}_global_scale", divides=True)
        scheme = self._scheme(name)
        block = scale_block_shape(scheme, "block_structure")
        if scheme.get("strategy", "") == "group":
            block = 1, scheme.size("group_size")
        if scheme.get("type", "int") == "int":
            return self._read_int8(slice_, scheme, block)
        return read_fp8(files, slice_, f"{name}_scale", block)

    def _read_int8(
        self, slice_: Slice, scheme: Config, block: tuple[int, int] | None
    ) -> QuantizedWeight:
        """Each code has a signed byte to itself, however few bits it uses."""
        files, name, bits = self._files, f"{slice_.module}.weight", scheme.size("num_bits")
        middle = 2 ** (bits - 1)
        signed = files.read(name, slice_.shape, slice_.rows, slice_.columns, types=["I8"])
        codes = signed.view(torch.uint8) + middle
        if int(codes.max()) >> bits:
            raise scheme.error(f"`num_bits` is {bits}, but {name} has wider values")
        scales, groups = read_by_block(files, slice_, f"{name}_scale", block)
        zeros = torch.full(scales.shape, middle, dtype=torch.uint8)
        if not scheme.get("symmetric", True):
            points, _ = read_by_block(files, slice_, f"{name}_zero_point", block, ["I8"])
            zeros += points.view(torch.uint8)
        groups = self._act_order(slice_, groups, scales.shape[1])
        return QuantizedWeight(codes, scales.float(), zeros, groups, bits=8 if bits == 8 else 4)

    def _read_packed_integers(self, slice_: Slice, scheme: Config) -> QuantizedWeight:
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
        groups = self._act_order(slice_, groups, num_groups)
        return QuantizedWeight(
            codes[:, in_words], scales.float(), zeros, groups, bits=8 if bits == 8 else 4
        )

    def _act_order(self, slice_: Slice, in_order: Tensor, num_groups: int) -> Tensor:
        """The group of each of the slice's inputs. `in_order` applies if there is no act-order."""
        files, name = self._files, f"{slice_.module}.weight_g_idx"
        if name not in files:
            return in_order
        g_idx = files.read(name, slice_.shape[1:], types=["I32", "I64"]).long()
        if g_idx.max() >= num_groups:
            raise LoadError(f"{files.path}: {name} names a group past {num_groups - 1}")
        # A g_idx of -1 is a placeholder, saved when there is no act-order.
        return in_order if g_idx.min() < 0 else g_idx[slice_.columns.start : slice_.columns.stop]


def _check_supported(layout: str, weights: Config) -> None:
    kind, bits = weights.get("type", "int"), weights.size("num_bits")
    strategy, symmetric = weights.get("strategy", ""), weights.get("symmetric", True)
    group_size = weights.find(int, "group_size")
    if not (symmetric or kind == "int") or not any(
        (layout in scheme.layouts or layout == "mixed-precision")
        and kind == scheme.kind
        and bits in scheme.widths
        and strategy in scheme.strategies
        and scheme.group_size in (None, group_size)
        for scheme in _SCHEMES
    ):
        by = f"{strategy} of {group_size}" if "group" in strategy else strategy
        raise weights.error(
            f"compressed-tensors {layout!r} with {bits}-bit {kind} weights by {by} is not "
            "supported; choose an export with integers of 2, 3, 4 or 8 bits, or with symmetric "
            "FP8, NVFP4 or MXFP4"
        )
