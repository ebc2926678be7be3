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
# GGUF's name for a module, and the families' own.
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
_NAMES = {theirs: ours for ours, names in _MODULES.items() for theirs in names.split()}
_PATH = re.compile(r"(?:(?:layers|h)\.(\d+)\.)?(?:\w+\.experts\.(\d+)\.)?(.*?)(\.weight|\.bias)?")


class Gguf(Checkpoint):
    def __init__(self, path: Path) -> None:
        metadata, self.files = open_gguf(path)
        self.config = model_config(metadata, self.files)
        self._permuted = metadata.get("general.architecture", "") == "llama"
        packed = any(entry.dtype not in FLOATS for entry in self.files.entries.values())
        self.quantization = "gguf" if packed else ""

    def _locate(self, name: str) -> tuple[str, int | None]:
        """A tensor's name here, and which of its experts is meant."""
        match = _PATH.fullmatch(name)
        assert match
        layer, expert, module, suffix = match.groups("")
        here = (f"blk.{layer}." if layer else "") + _NAMES.get(module, module) + suffix
        return here, int(expert) if expert else None

    def has(self, name: str) -> bool:
        here, _ = self._locate(name)
        # Where there is a gate of its own, `ffn_up` is not the two together.
        if name.endswith("gate_up_proj") and f"{here.replace('_up', '_gate')}.weight" in self.files:
            return False
        return here in self.files or f"{here}.weight" in self.files

    def is_quantized(self, module: str) -> bool:
        entry = self.files.entries.get(self._locate(f"{module}.weight")[0])
        return entry is not None and entry.dtype not in FLOATS

    def floats(self, name: str, *shape: int) -> Tensor:
        here, _ = self._locate(name)
        return self.files.read(here, shape)[self._rows(here, range(shape[0]))]

    def matrix(self, part: Slice) -> Weight:
        name, expert = self._locate(f"{part.module}.weight")
        count = () if expert is None else (self.config.size("num_local_experts"),)
        entry = self.files.entry(name, (*count, *part.shape))
        data = self.files.data(name).view(*count or (1,), part.shape[0], -1)[expert or 0]
        rows = data[self._rows(name, part.rows)]
        if entry.dtype in FLOATS:
            return rows.view(FLOATS[entry.dtype])[:, part.columns.start : part.columns.stop]
        return _BY_NAME[entry.dtype].weight(rows, part.columns)

    def _rows(self, name: str, rows: range) -> Tensor | slice:
        """Llama's queries and keys are stored with each pair that RoPE rotates side by side."""
        if not self._permuted or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return slice(rows.start, rows.stop)
        usual = self.config.size("hidden_size") // self.config.size("num_attention_heads")
        size, wanted = (
            self.config.size("head_dim", default=usual),
            torch.arange(rows.start, rows.stop),
        )
        return wanted // size * size + wanted % (size // 2) * 2 + wanted % size // (size // 2)

    def is_known_extra(self, name: str) -> bool:
        return name.startswith("rope_")

    def stored_dtype(self) -> torch.dtype:
        # Beside quantized weights, the only float matrices may be the routers' float32.
        return torch.float16 if self.quantization else super().stored_dtype()
