"""A model of any shape with random weights, made on its device."""

from typing import Any

import torch
from torch import Tensor

from shardline_shard.layers.partition import Partition
from shardline_shard.models.decoder import load_decoder
from shardline_shard.models.families import read_spec
from shardline_shard.models.loaded import Model
from shardline_shard.ops.cuda import CudaOps
from shardline_shard.ops.interface import KvFormat
from shardline_shard.weights.checkpoint import Checkpoint, Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.types import QuantizedWeight, Weight

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
LFM2 = LLAMA_8B | {"model_type": "lfm2", "num_hidden_layers": 2, "full_attn_idxs": [1]}
# MiniMax-M2's layers, with fewer experts.
MINIMAX = LLAMA_8B | {
    "model_type": "minimax_m2",
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_attention_heads": 48,
    "rotary_dim": 64,
    "num_local_experts": 16,
    "num_experts_per_tok": 8,
}
# One layer of each kind, in the sizes of the published models.
_FEW_EXPERTS = {"n_routed_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
QWEN3_5 = LLAMA_8B | {"model_type": "qwen3_5_text", "num_hidden_layers": 2}
QWEN3_5 |= {"full_attention_interval": 2, "num_attention_heads": 16, "num_key_value_heads": 2}
DEEPSEEK = LLAMA_8B | _FEW_EXPERTS | {"model_type": "deepseek_v3", "num_hidden_layers": 1}
DEEPSEEK |= {"num_attention_heads": 128, "first_k_dense_replace": 0}
GEMMA4 = LLAMA_8B | {"model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
NEMOTRON = LLAMA_8B | _FEW_EXPERTS | {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*"}
NEMOTRON |= {"moe_latent_size": 1024, "moe_shared_expert_intermediate_size": 5376}


class _RandomCheckpoint(Checkpoint):
    """Like a GPTQ one when given `bits`: groups of 128, and a float embedding and head."""

    def __init__(self, ops: CudaOps, bits: Any, group: int) -> None:
        self.dtype, self._device, self._bits, self._group = ops.dtype, ops.device, bits, group

    def has(self, name: str) -> bool:
        return not name.endswith("scales")

    def is_quantized(self, module: str) -> bool:
        return bool(self._bits) and "." in module and not module.endswith(("gate", "router"))

    def floats(self, name: str, *shape: int) -> Tensor:
        return torch.ones(shape)

    def matrix(self, part: Slice) -> Weight:
        rows, columns = part.rows, part.columns
        size, spread = (len(rows), len(columns)), len(columns) ** -0.5
        if not self.is_quantized(part.module):
            return torch.randn(size, dtype=self.dtype, device=self._device) * spread
        groups = torch.arange(len(columns)) // self._group
        scales = torch.full((len(rows), int(groups[-1]) + 1), 3 * spread / 2**self._bits)
        codes = torch.randint(1, 2**self._bits, size, dtype=torch.uint8, device=self._device)
        zeros = torch.full(scales.shape, 2 ** (self._bits - 1), dtype=torch.uint8)
        return QuantizedWeight(codes, scales, zeros, groups, self._bits)


def random_model(
    config: dict[str, Any],
    device: torch.device,
    dtype: torch.dtype,
    bits: int | None = None,
    group: int = 128,
    kv: str | None = None,
) -> Model:
    spec, ops = read_spec(Config(config, "config")), CudaOps(device, dtype)
    checkpoint = _RandomCheckpoint(ops, bits, group)
    decoder = load_decoder(spec, checkpoint, ops, dtype, Partition())
    kv_format = KvFormat.of(kv or str(dtype).removeprefix("torch."), spec.head_size_divisor)
    quantization = f"{bits} bits" if bits else ""
    return Model(decoder, dtype, kv_format, quantization, checkpoint, Partition(), "")
