"""A GGUF file's metadata, as the config.json of the same model."""

from typing import Any

from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.gguf.architectures import ARCHITECTURES, File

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
    "attention.layer_norm_rms_epsilon": "rms_norm_eps layer_norm_epsilon norm_eps",
    "nextn_predict_layers": "num_nextn_predict_layers",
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
    "rope.scaling.attn_factor", "rope.scaling.finetuned", "rope.scaling.yarn_truncate",
}  # fmt: skip
_FLOAT_KEYS = {
    "attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.scaling.factor",
    "rope.scale_linear", "rope.scaling.attn_factor", "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow", "attention.layer_norm_epsilon", "final_logit_softcapping",
    "attention.scale", "embedding_scale", "residual_scale", "logit_scale",
}  # fmt: skip
# These may have a value for each block, with 0 where a block has no such layer.
_BY_BLOCK = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")


def model_config(metadata: Config, files: TensorFiles, headers_only: bool = False) -> Config:
    """Refuses any key that it does not know and that could change the output.

    With `headers_only` no tensor is read, and the RoPE factors that are stored as tensors become
    ones.
    """
    architecture = metadata.get("general.architecture", "")
    if architecture not in ARCHITECTURES:
        raise metadata.error(
            f"the GGUF architecture {architecture!r} is not supported, only "
            + ", ".join(ARCHITECTURES)
        )
    settings = {
        key.removeprefix(f"{architecture}."): value
        for key, value in metadata.values.items()
        if key.startswith(f"{architecture}.")
    }
    own = ARCHITECTURES[architecture]
    keys = {**_KEYS, **own.keys}
    for key, value in settings.items():
        harmless = not value or (key == "attention.causal" and value is True)
        if key not in {*keys, *_ROPE_KEYS, *_OTHER_KEYS} and (not harmless or value is False):
            raise metadata.error(f"`{architecture}.{key}` is not supported")
    numbers = _checked_numbers(metadata, architecture, settings, keys)
    values = {name: numbers[key] for key in keys if numbers.get(key) for name in keys[key].split()}
    if extra_blocks := values.get("num_nextn_predict_layers"):
        values["num_hidden_layers"] = values.get("num_hidden_layers", 0) - extra_blocks
    own_settings = Config(settings, metadata.source)
    values |= {
        "model_type": own.model_type,
        "vocab_size": files.entry("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in files,
        "attention_bias": "blk.0.attn_output.bias" in files,
        "mlp_bias": "blk.0.ffn_down.bias" in files,
        "norm_topk_prob": True,
        "rope_parameters": _rope(own_settings, files, headers_only),
    }
    file = File(own_settings, Config(values, metadata.source), files, headers_only)
    return Config(values | own.derive(file), metadata.source)


def _checked_numbers(
    metadata: Config, architecture: str, values: dict[str, Any], keys: dict[str, str]
) -> dict[str, Any]:
    """Checked here, so that an error names the key as the file spells it. A 0 means "unset"."""
    others = {"rope.freq_base": "rope_theta", "rope.scaling.attn_factor": "attention_factor"}
    numbers = {}
    for key, names in (keys | _ROPE_KEYS | others).items():
        value = values.get(key)
        if key in _BY_BLOCK and isinstance(value, list):
            value = next(filter(None, value), 0)
        if names and key in values and (value or key in others) and key != "rope.scaling.type":
            kind = float if key in _FLOAT_KEYS else int
            numbers[key] = metadata.checked(kind, f"{architecture}.{key}", value, names.split()[0])
    return numbers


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
        "truncate": settings.get("rope.scaling.yarn_truncate", True),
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
    if "rope_freqs.weight" in files and "attention.key_length_swa" not in settings.values:
        rope["divisors"] = divisors("rope_freqs")
    return rope
