"""llama.cpp's file format, read as if it were the transformers checkpoint that it came from."""

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.checkpoint import Checkpoint, Slice
from shardline_shard.weights.files import FLOATS
from shardline_shard.weights.gguf.blocks import BLOCK_TYPES
from shardline_shard.weights.gguf.config import model_config
from shardline_shard.weights.gguf.files import open_gguf
from shardline_shard.weights.gguf.names import Place, locate
from shardline_shard.weights.gguf.orders import Orders, take_columns
from shardline_shard.weights.types import Weight

_BY_NAME = {block.name: block for block in BLOCK_TYPES.values()}
# Their norms' weights are stored with the 1 that transformers adds when it runs.
_NORMS_INCLUDE_ONE = ("gemma3", "qwen3next", "qwen35", "qwen35moe")


class Gguf(Checkpoint):
    """`config` holds the config.json that the metadata stands for."""

    def __init__(self, path: Path) -> None:
        metadata, self.files = open_gguf(path)
        self.config = model_config(metadata, self.files)
        self._architecture = metadata.get("general.architecture", "")
        self._orders = Orders(self._architecture, self.config)
        quantized = any(entry.dtype not in FLOATS for entry in self.files.entries.values())
        self.quantization = "gguf" if quantized else ""

    def has(self, name: str) -> bool:
        gguf_name = locate(name, self.files.entries).name
        # `ffn_up` is the fused gate and up projection only if there is no separate `ffn_gate`.
        gate = f"{gguf_name.replace('_up', '_gate')}.weight"
        if name.endswith("gate_up_proj") and gate in self.files:
            return False
        return gguf_name in self.files or f"{gguf_name}.weight" in self.files

    def is_quantized(self, module: str) -> bool:
        entry = self.files.entries.get(locate(f"{module}.weight", self.files.entries).name)
        return entry is not None and entry.dtype not in FLOATS

    def floats(self, name: str, *shape: int) -> Tensor:
        place = locate(name, self.files.entries)
        count, stored = self._experts(place), self.files.entry(place.name).shape
        # The converter gives the small tensors of recurrent layers other shapes.
        reshaped = ("ssm_" in place.name or "conv" in place.name) and (
            math.prod(stored) == math.prod(shape)
        )
        x = self.files.read(place.name, stored if reshaped else (*count, *shape))
        x = x.view(-1, *shape)[place.expert or 0]
        module = name.removesuffix(".weight").removesuffix(".bias")
        x = x if (order := self._orders.of_rows(module, len(x))) is None else x[order]
        if name.endswith("A_log"):
            if (x > 0).any():
                raise LoadError(f"{self.files.path}: {place.name} must not be positive")
            return x.float().neg().log()
        has_one = self._architecture in _NORMS_INCLUDE_ONE and "ssm_" not in place.name
        return x.float() - 1 if has_one and name.endswith("norm.weight") else x

    def matrix(self, slice_: Slice) -> Weight:
        place, (outputs, inputs) = (
            locate(f"{slice_.module}.weight", self.files.entries),
            slice_.shape,
        )
        if place.name.endswith("attn_kv_b.weight") and place.name not in self.files:
            return self._joined_kv_b(place.name, slice_)
        stored = self.files.entry(place.name).shape
        height = max(outputs, math.prod(stored[-2:-1])) if place.half else outputs
        if stored != (inputs,) or outputs > 1:  # a single row may be stored as a vector
            self.files.entry(place.name, (*self._experts(place), height, inputs))
        data = self.files.data(place.name).view(*self._experts(place) or (1,), height, -1)
        data = data[place.expert or 0, -outputs if place.half == "last" else 0 :]
        rows, order = (
            slice(slice_.rows.start, slice_.rows.stop),
            self._orders.of_rows(slice_.module, outputs),
        )
        data, columns = data[rows if order is None else order[rows]], slice_.columns
        if (order := self._orders.of_columns(slice_.module, inputs)) is None:
            return self._unpack(place.name, data, columns)
        whole = self._unpack(place.name, data, range(inputs))
        return take_columns(whole, order[columns.start : columns.stop])

    def _experts(self, place: Place) -> tuple[int, ...]:
        return () if place.expert is None else (self.config.size("num_local_experts"),)

    def _unpack(self, name: str, rows: Tensor, columns: range) -> Weight:
        if (dtype := self.files.entry(name).dtype) in FLOATS:
            return rows.view(FLOATS[dtype])[:, columns.start : columns.stop]
        return _BY_NAME[dtype].weight(rows, columns)

    def _joined_kv_b(self, name: str, slice_: Slice) -> Tensor:
        """The converter splits it into each head's keys, which it transposes, and values."""
        heads, latent = self.config.size("num_attention_heads"), slice_.shape[1]

        def read(part: str, outputs: int, inputs: int) -> Tensor:
            stored = name.replace("_kv_b", part)
            self.files.entry(stored, (heads, outputs, inputs))
            weight = self._unpack(
                stored, self.files.data(stored).view(heads * outputs, -1), range(inputs)
            )
            floats = weight if isinstance(weight, Tensor) else weight.dequantize()
            return floats.view(heads, outputs, inputs)

        keys = read("_k_b", latent, self.config.size("qk_nope_head_dim")).mT
        values = read("_v_b", self.config.size("v_head_dim"), latent)
        whole = torch.cat([keys, values], 1).flatten(0, 1)
        return whole[slice_.rows.start : slice_.rows.stop]

    def ignore(self, module: str) -> None:
        super().ignore(locate(module, self.files.entries).name)

    def is_known_extra(self, name: str) -> bool:
        """RoPE's factors are in the config, and the last blocks may only predict further tokens."""
        block, used = re.match(r"blk\.(\d{1,9})\.", name), self.config.size("num_hidden_layers")
        extra = range(used, used + self.config.get("num_nextn_predict_layers", 0))
        return name.startswith("rope_") or bool(block and int(block[1]) in extra)

    def stored_dtype(self) -> torch.dtype:
        # In a quantized file, the only float matrices may be float32 MoE routers, which should not
        # decide the type.
        return torch.float16 if self.quantization else super().stored_dtype()
