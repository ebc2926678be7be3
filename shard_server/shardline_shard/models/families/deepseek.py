"""DeepSeek V3, Kimi K2 and GLM: grouped routing and shared experts, and mostly latent attention."""

import math
from collections.abc import Callable

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.latent_attention import LatentAttentionSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.models.families.common import (
    QK_NORMS,
    read_grouped_routing,
    separate_experts,
    shared_expert,
    with_experts,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def deepseek_v3(config: Config) -> ModelSpec:
    config = config.with_defaults(
        first_k_dense_replace=3, n_group=8, topk_group=4, routed_scaling_factor=2.5,
        q_lora_rank=1536, max_position_embeddings=4096,
    )  # fmt: skip
    return _with_experts(_latent_llama(config), config, _after_dense_blocks(config))


def glm4_moe_lite(config: Config) -> ModelSpec:
    config = config.with_defaults(
        first_k_dense_replace=1, routed_scaling_factor=1.8, q_lora_rank=768, qk_nope_head_dim=192,
        v_head_dim=256, rms_norm_eps=1e-5, max_position_embeddings=202752,
    )  # fmt: skip
    spec = _latent_llama(config)
    if (kinds := config.find(list, "mlp_layer_types")) is None:
        return _with_experts(spec, config, _after_dense_blocks(config))
    if len(kinds) < len(spec.blocks) or any(kind not in ("dense", "sparse") for kind in kinds):
        raise config.error("`mlp_layer_types` must be dense or sparse for each layer")
    return _with_experts(spec, config, lambda index: kinds[index] == "sparse")


def glm4_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(
        first_k_dense_replace=1, partial_rotary_factor=0.5, rms_norm_eps=1e-5,
        max_position_embeddings=131072,
    )  # fmt: skip
    qk_norms = QK_NORMS if config.get("use_qk_norm", False) else None
    spec = llama(config).with_layers(AttentionSpec, out_bias=False, qk_norms=qk_norms)
    return _with_experts(spec, config, _after_dense_blocks(config))


def _after_dense_blocks(config: Config) -> Callable[[int], bool]:
    config.require(moe_layer_freq=1)
    return lambda index: index >= config.get("first_k_dense_replace", 0)


def _with_experts(spec: ModelSpec, config: Config, sparse: Callable[[int], bool]) -> ModelSpec:
    size = config.size("moe_intermediate_size") * config.get("n_shared_experts", 1)
    activation = next(spec.layers(MlpSpec)).activation
    return with_experts(
        spec,
        config,
        read_grouped_routing(config),
        sparse=sparse,
        **separate_experts("mlp"),
        score_correction_bias="mlp.gate.e_score_correction_bias",
        scale=config.get("routed_scaling_factor", 1.0),
        shared=shared_expert("mlp.shared_experts", size, activation) if size else None,
    )


def _latent_llama(config: Config) -> ModelSpec:
    config.require(index_topk=None)  # sparse attention
    rope_size = config.size("qk_rope_head_dim", default=64)
    latent_size = config.size("kv_lora_rank", default=512)
    plain_size = config.size("qk_nope_head_dim", default=128)
    if rope_size % 16 or latent_size % 16:
        raise config.error("`qk_rope_head_dim` and `kv_lora_rank` must be multiples of 16")
    spec = llama(Config(config.values | {"head_dim": rope_size}, config.source))
    plain, scaling = (
        next(spec.layers(AttentionSpec)),
        config.section("rope_scaling", "rope_parameters"),
    )
    assert plain.rope
    # YaRN's correction of the scores applies to the part without RoPE as well.
    stretch = math.log(max(1, scaling.get("factor", 1.0)))
    correction = 1 + 0.1 * scaling.get("mscale_all_dim", 0.0) * stretch
    latent = LatentAttentionSpec(
        heads=plain.heads,
        query_rank=config.find(int, "q_lora_rank"),
        latent_size=latent_size,
        plain_size=plain_size,
        rope_size=rope_size,
        value_size=config.size("v_head_dim", default=128),
        scale=correction**2 / (plain_size + rope_size) ** 0.5,
        rope=plain.rope,
        interleaved=config.get("rope_interleave", True),
        bias=plain.qkv_bias,
    )
    return spec.map_layers(AttentionSpec, lambda *_: latent)
