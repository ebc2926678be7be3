from dataclasses import replace

from shardline_shard.models.families.llama import llama, windowed
from shardline_shard.models.families.moe import with_experts
from shardline_shard.models.spec import Spec
from shardline_shard.weights.config import Config

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Config) -> Spec:
    config = config.with_defaults(
        head_dim=64, sliding_window=128, rms_norm_eps=1e-5, attention_bias=True, rope_theta=150000,
        rope_parameters=_YARN,
    )  # fmt: skip
    config.require(swiglu_limit=7, swiglu_alpha=1.702)
    spec = windowed(llama(config), config, lambda layer: layer % 2 == 0)
    spec = with_experts(spec, config, "mlp", ("gate_proj", "up_proj", "down_proj"))
    names = replace(
        spec.other_names[0], router="mlp.router", sinks="self_attn.sinks", experts_interleaved=True
    )
    return replace(spec, names=names, other_names=(), activation="clamped_silu", mlp_bias=True)
