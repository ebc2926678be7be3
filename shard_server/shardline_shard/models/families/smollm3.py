"""SmolLM3: Llama, with no position encoding in every fourth block."""

from dataclasses import replace

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.models.families.common import (
    with_sliding_window,
)
from shardline_shard.models.families.llama import llama
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config


def smollm3(config: Config) -> ModelSpec:
    config = config.with_defaults(
        rope_theta=2e6, num_key_value_heads=4, max_position_embeddings=32768,
        tie_word_embeddings=True,
    )  # fmt: skip
    spec, interval = llama(config), config.size("no_rope_layer_interval", default=4)
    count = len(spec.blocks)
    # Despite the key's name, a 1 means that the block has RoPE.
    has_rope = config.find(list, "no_rope_layers") or [
        (index + 1) % interval != 0 for index in range(count)
    ]
    if len(has_rope) < count or any(flag not in (0, 1) for flag in has_rope):
        raise config.error(f"`no_rope_layers` must be 0 or 1 for each of {count} layers")
    uses_window = config.get("use_sliding_window", False)
    spec = with_sliding_window(spec, config, lambda index: uses_window and not has_rope[index])
    return spec.map_layers(
        AttentionSpec, lambda index, layer: layer if has_rope[index] else replace(layer, rope=None)
    )
