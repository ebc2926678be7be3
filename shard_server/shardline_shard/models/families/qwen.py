from dataclasses import replace

from shardline_shard.models.families.llama import NAMES, QK_NORMS, llama, windowed
from shardline_shard.models.families.moe import with_experts
from shardline_shard.models.spec import Spec
from shardline_shard.weights.config import Config


def _qwen(config: Config, first_sliding: int) -> Spec:
    config.require(dual_chunk_attention_config=None)
    config = config.with_defaults(sliding_window=4096)
    if not config.get("use_sliding_window", False):
        return llama(config)
    return windowed(llama(config), config, lambda layer: layer >= first_sliding)


def qwen2(config: Config) -> Spec:
    spec = _qwen(config, config.get("max_window_layers", 28))
    return replace(spec, qkv_bias=True, attention_out_bias=False)


def qwen3(config: Config) -> Spec:
    spec = _qwen(config.with_defaults(head_dim=128), config.get("max_window_layers", 28))
    return replace(spec, names=replace(NAMES, qk_norms=QK_NORMS))


def qwen3_moe(config: Config) -> Spec:
    dense = config.find(list, "mlp_only_layers") or []
    step = config.size("decoder_sparse_step", default=1)
    return with_experts(
        replace(_qwen(config, 0), names=replace(NAMES, qk_norms=QK_NORMS)),
        config,
        "mlp",
        ("gate_proj", "up_proj", "down_proj"),
        sparse=lambda layer: layer not in dense and (layer + 1) % step == 0,
        renormalize=config.get("norm_topk_prob", False),
    )
