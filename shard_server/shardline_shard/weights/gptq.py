"""Reads GPTQ weights of 2, 3, 4 and 8 bits, as AutoGPTQ and GPTQModel save them."""

import re

import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.bits import unpack, words_for
from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.types import QuantizedWeight

_INTEGERS = ("I32", "I64")
_ONE_IN_EVERY_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class Gptq:
    name = "gptq"

    def __init__(self, config: Config, files: TensorFiles) -> None:
        self._config, self._files = config, files
        layout = (config.find(str, "checkpoint_format", "format") or "gptq").lower()
        refused = {
            f"format {layout!r}": layout not in ("gptq", "gptq_v2"),
            "`is_marlin_format`": config.get("is_marlin_format", False),
            "a `pack_dtype` other than int32": not config.get("pack_dtype", "int32").endswith(
                "int32"
            ),
            "`rotation`": config.values.get("rotation") is not None,
        }
        for feature, present in refused.items():
            if present:
                raise config.error(f"GPTQ with {feature} is not supported; use a plain GPTQ export")
        self._stores_zeros_minus_one = layout == "gptq"
        # GPTQModel subtracts that 1 from all fields of a word at once, so a zero point of 0 borrows
        # from the next field.
        self._subtracts_by_word = (
            "gptqmodel" in str(config.section("meta").values.get("quantizer")).lower()
        )

    def _settings(self, name: str) -> tuple[int, int]:
        """Gives a module's bits and group size, which the `dynamic` section can override."""
        if "gptq_bits" in self._files:  # old exports store the settings as tensors
            old = [self._files.entry(key) for key in ("gptq_bits", "gptq_groupsize")]
            bits, group = (
                int(self._files.read(entry.key, entry.shape, types=_INTEGERS)) for entry in old
            )
            return bits, group
        module = self._files.entry(f"{name}.qweight").key.removesuffix(".qweight")
        config, dynamic = self._config, self._config.section("dynamic")
        for pattern in dynamic.values:
            try:
                if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), module):
                    config = Config(config.values | dynamic.section(pattern).values, config.source)
                    break
            except re.error as error:
                raise config.error(f"`dynamic` has a bad pattern {pattern!r}: {error}") from None
        group_size = config.find(int, "group_size", "q_group_size")
        return config.size("bits", "w_bit", "wbits"), -1 if group_size is None else group_size

    def read(self, slice_: Slice) -> QuantizedWeight:
        files, name, (outputs, inputs) = self._files, slice_.module, slice_.shape
        rows, columns = slice_.rows, slice_.columns
        bits, group_size = self._settings(name)
        if bits not in (2, 3, 4, 8):
            raise self._config.error(f"{bits}-bit GPTQ is not supported, only 2, 3, 4 and 8 bits")
        group_size = group_size if group_size > 0 else inputs
        num_groups = -(-inputs // group_size)

        words, in_words = words_for(columns, bits)
        packed = files.read(
            f"{name}.qweight", (-(-inputs * bits // 32), outputs), words, rows, types=["I32"]
        )
        codes = unpack(packed.T, bits)[:, in_words]

        words, in_words = words_for(rows, bits)
        packed = files.read(
            f"{name}.qzeros",
            (num_groups, -(-outputs * bits // 32)),
            range(num_groups),
            words,
            types=["I32"],
        )
        if not self._stores_zeros_minus_one:
            zeros = unpack(packed, bits)
        elif self._subtracts_by_word and bits != 3:
            zeros = unpack(packed + _ONE_IN_EVERY_FIELD[bits], bits)
        else:
            zeros = (unpack(packed, bits) + 1) & (2**bits - 1)

        groups = torch.arange(columns.start, columns.stop) // group_size
        if f"{name}.g_idx" in files:
            groups = files.read(f"{name}.g_idx", (inputs,), columns, types=_INTEGERS).long()
            if groups.min() < 0 or groups.max() >= num_groups:
                raise LoadError(
                    f"{files.path}: {name}.g_idx names a group outside 0..{num_groups - 1}"
                )
        scales = files.read(f"{name}.scales", (num_groups, outputs), range(num_groups), rows)
        return QuantizedWeight(
            codes, scales.T.float(), zeros[:, in_words].T, groups, bits=8 if bits == 8 else 4
        )
