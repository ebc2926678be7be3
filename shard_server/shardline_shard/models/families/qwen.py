"""Qwen2, Qwen3 and Qwen3-MoE, and the text models of Qwen3-VL."""

from typing import Any

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.moe import MoeSpec
from shardline_shard.models.families.common import (
    QK_NORMS,
    read_routing,
    separate_experts,
    with_experts,
    with_mrope,
    with_sliding_window,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config

_VL_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_VL_SECTIONS = [24, 20, 20]


def _qwen(config: Config, first_sliding: int) -> ModelSpec:
    config.require(dual_chunk_attention_config=None)
    config = config.with_defaults(sliding_window=4096)
    if not config.get("use_sliding_window", False):
        return llama(config)
    return with_sliding_window(llama(config), config, lambda index: index >= first_sliding)


def qwen2(config: Config) -> ModelSpec:
    spec = _qwen(config, config.get("max_window_layers", 28))
    return spec.with_layers(AttentionSpec, qkv_bias=True, out_bias=False)


def qwen3(config: Config) -> ModelSpec:
    spec = _qwen(config.with_defaults(head_dim=128), config.get("max_window_layers", 28))
    return spec.with_layers(AttentionSpec, qk_norms=QK_NORMS)


def qwen3_moe(config: Config) -> ModelSpec:
    return with_qwen_experts(_qwen(config, 0).with_layers(AttentionSpec, qk_norms=QK_NORMS), config)


def qwen3_vl(config: Config) -> ModelSpec:
    config = config.with_defaults(**_VL_DEFAULTS)
    return with_mrope(qwen3(config), config, _VL_SECTIONS)


def qwen3_vl_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(**_VL_DEFAULTS, norm_topk_prob=True)
    spec = qwen3_moe(config).with_layers(MoeSpec, transposed=None)
    return with_mrope(spec, config, _VL_SECTIONS)


def with_qwen_experts(spec: ModelSpec, config: Config, **fields: Any) -> ModelSpec:
    dense = config.find(list, "mlp_only_layers") or []
    step = config.size("decoder_sparse_step", default=1)
    return with_experts(
        spec,
        config,
        read_routing(config, renormalize=config.get("norm_topk_prob", False)),
        sparse=lambda index: index not in dense and (index + 1) % step == 0,
        **separate_experts("mlp"),
        **fields,
    )
