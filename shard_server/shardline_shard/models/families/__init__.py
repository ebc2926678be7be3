"""Each family is a function that composes layers; see docs/adding-a-family.md."""

from collections.abc import Callable
from dataclasses import replace

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.models.families.deepseek import deepseek_v3, glm4_moe, glm4_moe_lite
from shardline_shard.models.families.gemma import gemma, gemma2, gemma3
from shardline_shard.models.families.gemma4 import gemma4, gemma4_unified
from shardline_shard.models.families.gpt2 import gpt2, gpt_bigcode
from shardline_shard.models.families.gpt_oss import gpt_oss
from shardline_shard.models.families.granite import granite, granitemoehybrid
from shardline_shard.models.families.lfm2 import lfm2, lfm2_moe
from shardline_shard.models.families.llama import llama
from shardline_shard.models.families.minimax import minimax_m2
from shardline_shard.models.families.mistral import ministral3, mistral, mixtral
from shardline_shard.models.families.nemotron_h import nemotron_h
from shardline_shard.models.families.phi import phi2, phi3
from shardline_shard.models.families.qwen import qwen2, qwen3, qwen3_moe, qwen3_vl, qwen3_vl_moe
from shardline_shard.models.families.qwen3_5 import qwen3_5, qwen3_5_moe, qwen3_next
from shardline_shard.models.families.refact import refact
from shardline_shard.models.families.smollm3 import smollm3
from shardline_shard.models.families.starcoder2 import starcoder2
from shardline_shard.models.spec import ModelSpec
from shardline_shard.weights.config import Config

# By `model_type`.
FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "deepseek_v3": deepseek_v3,
    "gemma": gemma,
    "gemma2": gemma2,
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4_unified,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "gpt2": gpt2,
    "gpt_bigcode": gpt_bigcode,
    "gpt_oss": gpt_oss,
    "gpt_refact": refact,
    "granite": granite,
    "granitemoehybrid": granitemoehybrid,
    "kimi_k2": deepseek_v3,
    "lfm2": lfm2,
    "lfm2_moe": lfm2_moe,
    "llama": llama,
    "minimax_m2": minimax_m2,
    "ministral3": ministral3,
    "mistral": mistral,
    "mixtral": mixtral,
    "nemotron_h": nemotron_h,
    "phi": phi2,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "qwen3_vl_moe_text": qwen3_vl_moe,
    "qwen3_vl_text": qwen3_vl,
    "smollm3": smollm3,
    "starcoder2": starcoder2,
}
# Models that also take images, and the usual `model_type` of the text model inside each.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "kimi_k25": "deepseek_v3",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}
# transformers leaves these out of a `text_config` where they have their default values.
_TEXT_DEFAULTS = {
    "llama": {
        "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "vocab_size": 32000,
    },
}  # fmt: skip
_WRAPPER_PREFIXES = ("language_model.", "text_model.")
# By the start of `model_type`: what some near relatives of those have that is not implemented.
_LACKING = {
    "deepseek_v32": "sparse attention",
    "deepseek_v4": "sparse attention and several residual streams",
    "glm_moe_dsa": "sparse attention",
    "qwen4": "sparse attention and several residual streams",
}


def read_spec(config: Config) -> ModelSpec:
    classes = [str(name) for name in config.find(list, "architectures") or []]
    kind = "gpt_refact" if "GPTRefactForCausalLM" in classes else config.get("model_type", "")
    if wrapped := kind in WRAPPERS:
        config = _text_config(config, WRAPPERS[kind])
        kind = config.get("model_type", "")
    if kind not in FAMILIES:
        lacking = next((v for name, v in _LACKING.items() if kind.startswith(name)), None)
        reason = (
            f", as it has {lacking}"
            if lacking
            else f", only {', '.join(sorted(FAMILIES | WRAPPERS))}"
        )
        raise config.error(f"`model_type` {kind!r} is not supported{reason}")
    for name in classes:
        if name.endswith(("Classification", "QuestionAnswering")):
            raise config.error(f"{name} does not generate text; serve a causal language model")
    config.require(add_cross_attention=False, is_causal=True)
    if not kind.startswith("gemma4"):
        config.require(per_layer_config={})
    spec = FAMILIES[kind](config)
    if not spec.attentions:
        raise config.error("the config's layer types must give some layer full_attention")
    for layer in spec.layers(AttentionSpec):
        if layer.heads % layer.kv_heads:
            raise config.error(
                f"{layer.heads} query heads cannot share {layer.kv_heads} KV heads; "
                "check `num_attention_heads` and `num_key_value_heads`"
            )
    # A text model that was saved by itself may still have its wrapper's names.
    wrapped |= kind in WRAPPERS.values()
    return replace(spec, prefixes=(*_WRAPPER_PREFIXES, *spec.prefixes)) if wrapped else spec


def _text_config(wrapper: Config, model_type: str) -> Config:
    """The wrapper has the head, and so decides whether that is tied."""
    if "text_config" not in wrapper.values:
        return Config(wrapper.values | {"model_type": model_type}, wrapper.source)
    tied = wrapper.find(bool, "tie_word_embeddings")
    text = wrapper.section("text_config").with_defaults(model_type=model_type)
    text = text.with_defaults(**_TEXT_DEFAULTS.get(text.get("model_type", ""), {}))
    return Config(
        text.values | ({} if tied is None else {"tie_word_embeddings": tied}), text.source
    )
