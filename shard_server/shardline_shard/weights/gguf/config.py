"""A GGUF file's metadata, as the config.json of the same model."""

from typing import Any

from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles

_MODEL_TYPES = {
    "llama": "llama", "phi3": "phi3", "refact": "gpt_refact", "minimax-m2": "minimax_m2",
    "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe",
}  # fmt: skip
# GGUF's key, and the config.json keys that the model families read it from.
_KEYS = {
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "block_count": "num_hidden_layers n_layer",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "rope.dimension_count": "rotary_dim",
}
_ROPE_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Keys that need no mapping: code below reads them, or the tensors or the architecture imply them.
_OTHER_KEYS = {
    "vocab_size", "attention.value_length", "expert_gating_func", "rope.freq_base",
    "rope.scaling.attn_factor", "rope.scaling.finetuned", "nextn_predict_layers",
}  # fmt: skip
_FLOAT_KEYS = {
    "attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.scaling.factor",
    "rope.scale_linear", "rope.scaling.attn_factor", "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
}  # fmt: skip


def model_config(metadata: Config, files: TensorFiles, headers_only: bool = False) -> Config:
    """Refuses any key that it does not know and that could change the output.

    With `headers_only` no tensor is read, and the RoPE factors that are stored as tensors become
    ones.
    """
    architecture = metadata.get("general.architecture", "")
    if architecture not in _MODEL_TYPES:
        raise metadata.error(
            f"the GGUF architecture {architecture!r} is not supported, only "
            + ", ".join(_MODEL_TYPES)
        )
    settings = {
        key.removeprefix(f"{architecture}."): value
        for key, value in metadata.values.items()
        if key.startswith(f"{architecture}.")
    }
    for key, value in settings.items():
        harmless = not value or (key == "attention.causal" and value is True)
        if key not in {*_KEYS, *_ROPE_KEYS, *_OTHER_KEYS} and (not harmless or value is False):
            raise metadata.error(f"`{architecture}.{key}` is not supported")
    _check_numbers(metadata, architecture, settings)
    values = {
        name: settings[key] for key in _KEYS if settings.get(key) for name in _KEYS[key].split()
    }
    model_type = _MODEL_TYPES[architecture]
    if model_type == "llama" and "num_local_experts" in values:
        model_type = "mixtral"
    elif model_type == "llama" and "sliding_window" in values:
        model_type = "mistral"
    elif model_type != "phi3" and "sliding_window" in values:
        raise metadata.error(f"`{architecture}.attention.sliding_window` is not supported")
    values |= {
        "model_type": model_type,
        "vocab_size": files.entry("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in files,
        "attention_bias": "blk.0.attn_output.bias" in files,
        "mlp_bias": "blk.0.ffn_down.bias" in files,
        "norm_topk_prob": True,
        "rope_parameters": _rope(Config(settings, metadata.source), files, headers_only),
    }
    if model_type == "phi3" and "attention.sliding_window" not in settings:
        values["sliding_window"] = 2047 if settings.get("context_length") == 4096 else None
    return Config(values, metadata.source)


def _check_numbers(metadata: Config, architecture: str, values: dict[str, Any]) -> None:
    """Checked here, so that an error names the key as the file spells it. A 0 means "unset"."""
    others = {"rope.freq_base": "rope_theta", "rope.scaling.attn_factor": "attention_factor"}
    for key, names in (_KEYS | _ROPE_KEYS | others).items():
        if key in values and (values[key] or key in others) and key != "rope.scaling.type":
            kind = float if key in _FLOAT_KEYS else int
            metadata.checked(kind, f"{architecture}.{key}", values[key], names.split()[0])


def _rope(settings: Config, files: TensorFiles, headers_only: bool) -> dict[str, Any]:
    def divisors(name: str) -> list[float]:
        entry = files.entry(f"{name}.weight")
        if len(entry.shape) != 1:
            raise settings.error(f"{entry.key} must be a vector")
        count = settings.checked(int, entry.key, entry.shape[0], "rotary_dim")
        values = [1.0] * count if headers_only else files.read(entry.key, entry.shape).tolist()
        return [settings.checked(float, entry.key, value, "divisors") for value in values]

    rope = {
        name: settings.values[key] for key, name in _ROPE_KEYS.items() if settings.values.get(key)
    }
    kind = rope.get("rope_type", "linear" if "factor" in rope else "none")
    rope |= {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": settings.get("rope.freq_base", 10000.0),
    }
    attention_factor = settings.get("rope.scaling.attn_factor", 1.0)
    if "rope_factors_long.weight" in files:
        return rope | {
            "rope_type": "longrope",
            "long_factor": divisors("rope_factors_long"),
            "short_factor": divisors("rope_factors_short"),
            "attention_factor": attention_factor,
        }
    if attention_factor != 1:
        raise settings.error("`rope.scaling.attn_factor` is supported only with LongRoPE")
    if "rope_freqs.weight" in files:
        rope["divisors"] = divisors("rope_freqs")
    return rope
