"""Each family is a function that composes layers; see docs/adding-a-family.md."""

from collections.abc import Callable

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.models.families.gemma import gemma, gemma2, gemma3
from shardline_shard.models.families.gpt2 import gpt2, gpt_bigcode
from shardline_shard.models.families.gpt_oss import gpt_oss
from shardline_shard.models.families.lfm2 import lfm2
from shardline_shard.models.families.llama import llama
from shardline_shard.models.families.minimax import minimax_m2
from shardline_shard.models.families.mistral import mistral, mixtral
from shardline_shard.models.families.phi import phi2, phi3
from shardline_shard.models.families.qwen import qwen2, qwen3, qwen3_moe
from shardline_shard.models.families.refact import refact
from shardline_shard.models.families.smollm3 import smollm3
from shardline_shard.models.families.starcoder2 import starcoder2
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config

# By `model_type`.
FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "gemma": gemma,
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma3_text": gemma3,
    "gpt2": gpt2,
    "gpt_bigcode": gpt_bigcode,
    "gpt_oss": gpt_oss,
    "gpt_refact": refact,
    "lfm2": lfm2,
    "llama": llama,
    "minimax_m2": minimax_m2,
    "mistral": mistral,
    "mixtral": mixtral,
    "phi": phi2,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "smollm3": smollm3,
    "starcoder2": starcoder2,
}


def read_spec(config: Config) -> ModelSpec:
    classes = [str(name) for name in config.find(list, "architectures") or []]
    kind = "gpt_refact" if "GPTRefactForCausalLM" in classes else config.get("model_type", "")
    if kind not in FAMILIES:
        raise config.error(f"`model_type` {kind!r} is not supported, only {', '.join(FAMILIES)}")
    for name in classes:
        if name.endswith(("Classification", "QuestionAnswering")):
            raise config.error(f"{name} does not generate text; serve a causal language model")
    config.require(add_cross_attention=False, is_causal=True, per_layer_config={})
    spec = FAMILIES[kind](config)
    for layer in spec.layers(AttentionSpec):
        if layer.heads % layer.kv_heads:
            raise config.error(
                f"{layer.heads} query heads cannot share {layer.kv_heads} KV heads; "
                "check `num_attention_heads` and `num_key_value_heads`"
            )
    return spec
