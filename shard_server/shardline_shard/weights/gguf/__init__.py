"""llama.cpp's file format, read as if it were the transformers checkpoint that it came from."""

import re
from pathlib import Path

import torch
from torch import Tensor

from shardline_shard.weights.checkpoint import Checkpoint, Slice
from shardline_shard.weights.files import FLOATS
from shardline_shard.weights.gguf.blocks import BLOCK_TYPES
from shardline_shard.weights.gguf.config import model_config
from shardline_shard.weights.gguf.files import open_gguf
from shardline_shard.weights.types import Weight

_BY_NAME = {block.name: block for block in BLOCK_TYPES.values()}
# GGUF's name for a module, and the names that the model families use for it.
_MODULES = {
    "token_embd": "embed_tokens wte",
    "output_norm": "norm ln_f",
    "output": "lm_head",
    "attn_norm": "input_layernorm ln_1",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q": "self_attn.q_proj attn.q",
    "attn_k": "self_attn.k_proj attn.k",
    "attn_v": "self_attn.v_proj attn.v",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj attn.c_proj",
    "ffn_norm": "post_attention_layernorm ln_2",
    "ffn_gate": "mlp.gate_proj mlp.linear_1",
    "ffn_up": "mlp.up_proj mlp.linear_3 mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj mlp.c_proj",
    "ffn_gate_inp": "block_sparse_moe.gate mlp.gate",
    "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
    "ffn_gate_exps": "w1 gate_proj",
    "ffn_up_exps": "w3 up_proj",
    "ffn_down_exps": "w2 down_proj",
}
_GGUF_NAMES = {name: gguf_name for gguf_name, names in _MODULES.items() for name in names.split()}
_PATH = re.compile(r"(?:(?:layers|h)\.(\d+)\.)?(?:\w+\.experts\.(\d+)\.)?(.*?)(\.weight|\.bias)?")


class Gguf(Checkpoint):
    """`config` holds the config.json that the metadata stands for."""

    def __init__(self, path: Path) -> None:
        metadata, self.files = open_gguf(path)
        self.config = model_config(metadata, self.files)
        self._qk_permuted = metadata.get("general.architecture", "") == "llama"
        quantized = any(entry.dtype not in FLOATS for entry in self.files.entries.values())
        self.quantization = "gguf" if quantized else ""

    def _locate(self, name: str) -> tuple[str, int | None]:
        """Gives a tensor's name in the GGUF file, and the expert's index if the name has one."""
        match = _PATH.fullmatch(name)
        assert match
        layer, expert, module, suffix = match.groups("")
        gguf_name = (f"blk.{layer}." if layer else "") + _GGUF_NAMES.get(module, module) + suffix
        return gguf_name, int(expert) if expert else None

    def has(self, name: str) -> bool:
        gguf_name, _ = self._locate(name)
        # `ffn_up` is the fused gate and up projection only if there is no separate `ffn_gate`.
        gate = f"{gguf_name.replace('_up', '_gate')}.weight"
        if name.endswith("gate_up_proj") and gate in self.files:
            return False
        return gguf_name in self.files or f"{gguf_name}.weight" in self.files

    def is_quantized(self, module: str) -> bool:
        entry = self.files.entries.get(self._locate(f"{module}.weight")[0])
        return entry is not None and entry.dtype not in FLOATS

    def floats(self, name: str, *shape: int) -> Tensor:
        gguf_name, _ = self._locate(name)
        return self.files.read(gguf_name, shape)[self._stored_rows(gguf_name, range(shape[0]))]

    def matrix(self, slice_: Slice) -> Weight:
        name, expert = self._locate(f"{slice_.module}.weight")
        count = () if expert is None else (self.config.size("num_local_experts"),)
        entry = self.files.entry(name, (*count, *slice_.shape))
        data = self.files.data(name).view(*count or (1,), slice_.shape[0], -1)[expert or 0]
        rows = data[self._stored_rows(name, slice_.rows)]
        if entry.dtype in FLOATS:
            return rows.view(FLOATS[entry.dtype])[:, slice_.columns.start : slice_.columns.stop]
        return _BY_NAME[entry.dtype].weight(rows, slice_.columns)

    def _stored_rows(self, name: str, rows: range) -> Tensor | slice:
        """Finds these rows in the file, where Llama's queries and keys are permuted.

        llama.cpp stores the two dimensions that RoPE rotates together side by side. transformers
        has them half a head apart.
        """
        if not self._qk_permuted or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return slice(rows.start, rows.stop)
        default_size = self.config.size("hidden_size") // self.config.size("num_attention_heads")
        size = self.config.size("head_dim", default=default_size)
        row, half = torch.arange(rows.start, rows.stop), size // 2
        return row // size * size + row % half * 2 + row % size // half

    def is_known_extra(self, name: str) -> bool:
        return name.startswith("rope_")

    def stored_dtype(self) -> torch.dtype:
        # In a quantized file, the only float matrices may be float32 MoE routers, which should not
        # decide the type.
        return torch.float16 if self.quantization else super().stored_dtype()
