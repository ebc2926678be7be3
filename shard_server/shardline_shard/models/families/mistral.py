from dataclasses import replace

from shardline_shard.models.families.llama import llama, windowed
from shardline_shard.models.families.moe import with_experts
from shardline_shard.models.spec import Spec
from shardline_shard.weights.config import Config


def mistral(config: Config) -> Spec:
    config = config.with_defaults(sliding_window=4096)
    return windowed(llama(config), config)


def mixtral(config: Config) -> Spec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)
    spec = windowed(llama(config), config)
    renamed = with_experts(spec, config, "mlp", ("gate_proj", "up_proj", "down_proj")).names
    spec = with_experts(spec, config, "block_sparse_moe", ("w1", "w3", "w2"))
    return replace(spec, other_names=(*spec.other_names, replace(renamed, for_gptq=True)))
