"""Typed and range-checked access to a checkpoint's settings."""

import json
import reprlib
import sys
from pathlib import Path
from typing import Any, TypeVar

from shardline_proto.checkpoint_files import MAX_VOCAB_SIZE, why_unreadable
from shardline_shard.common.errors import LoadError

T = TypeVar("T")

MAX_CONTEXT = 1 << 24  # float32 cannot tell later positions apart
_MAX_INT32 = 2**31 - 1
# The lowest and highest value of each key. The bounds are far beyond any real model's. They keep a
# bad config from overflowing or exhausting memory before it is compared with the tensors' shapes.
_RANGES: dict[str, tuple[float, float]] = {
    key: bounds
    for keys, bounds in {
        "num_hidden_layers n_layer": (1, 1024),
        "num_attention_heads n_head num_key_value_heads": (1, 1024),
        "num_global_key_value_heads linear_num_key_heads linear_num_value_heads": (1, 1024),
        "mamba_num_heads mamba_n_heads mamba_n_groups n_groups": (1, 1024),
        "head_dim rotary_dim global_head_dim attention_head_dim v_head_dim": (1, 1024),
        "qk_nope_head_dim qk_rope_head_dim linear_key_head_dim linear_value_head_dim": (1, 1024),
        "mamba_head_dim mamba_d_head mamba_d_state ssm_state_size kv_lora_rank": (1, 1024),
        "hidden_size_per_layer_input num_kv_shared_layers n_shared_experts": (0, 1024),
        "num_nextn_predict_layers mrope_section": (0, 1024),
        "q_lora_rank moe_latent_size": (1, 1 << 16),
        "shared_expert_intermediate_size moe_shared_expert_intermediate_size": (1, 1 << 18),
        "shared_intermediate_size": (0, 1 << 18),
        "n_routed_experts top_k_experts n_group topk_group": (1, 4096),
        "routed_scaling_factor embedding_multiplier residual_multiplier": (1e-6, 1e6),
        "attention_multiplier logits_scaling": (1e-6, 1e6),
        "llama_4_scaling_beta": (0, 1e6),
        "hidden_size n_embd": (1, 1 << 16),
        "intermediate_size moe_intermediate_size n_inner": (1, 1 << 18),
        "num_local_experts num_experts num_experts_per_tok experts_per_token": (1, 4096),
        "block_ff_dim block_multiple_of": (1, 1 << 18),
        "conv_L_cache linear_conv_kernel_dim conv_kernel mamba_d_conv": (2, 8),
        "vocab_size vocab_size_per_layer_input": (1, MAX_VOCAB_SIZE),
        "max_position_embeddings n_positions original_max_position_embeddings": (1, MAX_CONTEXT),
        "sliding_window": (0, _MAX_INT32),
        "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_epsilon norm_eps": (0, 1),
        "partial_rotary_factor": (0.001, 1),
        "rope_theta rope_local_base_freq": (1.001, 1e15),
        "factor attention_factor query_pre_attn_scalar block_ffn_dim_multiplier": (0.001, 1e6),
        "short_factor long_factor divisors": (0.001, 1e6),
        "low_freq_factor high_freq_factor beta_fast beta_slow mscale mscale_all_dim": (0, 1e6),
        "attn_logit_softcapping final_logit_softcapping": (0, 1e6),
        "split.count": (0, 99_999),
    }.items()
    for key in keys.split()
}
_DEFAULT_RANGES: dict[type, tuple[float, float]] = {
    int: (-_MAX_INT32, _MAX_INT32),
    float: (-sys.float_info.max, sys.float_info.max),
}


class Config:
    """A JSON object from a checkpoint, which is not trusted.

    Every getter checks type and range, and raises a `LoadError` that names the file and the key. A
    null counts as a missing key.
    """

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.values = values
        self.source = source

    @classmethod
    def read(cls, path: Path) -> "Config":
        if reason := why_unreadable(path):
            raise LoadError(reason)
        try:
            values = json.loads(path.read_bytes())  # from bytes, json accepts a byte-order mark
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{path} is not valid JSON ({error}); download it again") from None
        if not isinstance(values, dict):
            raise LoadError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def find(self, kind: type[T], *keys: str) -> T | None:
        """The value of the first of these keys that is there and not null."""
        for key in keys:
            if (value := self.values.get(key)) is not None:
                return self.checked(kind, key, value)
        return None

    def checked(self, kind: type[T], key: str, value: Any, range_of: str | None = None) -> T:
        """Checks type and range. `range_of` names another key whose range applies."""
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.error(f"`{key}` must be of type {kind.__name__}, not {reprlib.repr(value)}")
        if kind in _DEFAULT_RANGES:
            low, high = _RANGES.get(range_of or key, _DEFAULT_RANGES[kind])
            if not low <= value <= high:
                raise self.error(
                    f"`{key}` must be from {low:,.10g} to {high:,.10g}, not {reprlib.repr(value)}"
                )
        result: T = float(value) if kind is float else value  # type: ignore[assignment]
        return result

    def get(self, key: str, default: T) -> T:
        value = self.find(type(default), key)
        return default if value is None else value

    def size(self, *keys: str, default: int | None = None) -> int:
        """A positive integer, from the first of these keys that is set."""
        value = self.find(int, *keys)
        value = default if value is None else value
        if value is None or value <= 0:
            raise self.error(f"`{keys[0]}` must be a positive integer, not {value}")
        return value

    def section(self, *keys: str) -> "Config":
        """A nested object, which is empty if none of these keys is set."""
        return Config(self.find(dict, *keys) or {}, self.source)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.find(list, key) or []
        if len(values) != count:
            raise self.error(f"`{key}` must be {count} positive numbers")
        return [self.checked(float, key, value) for value in values]

    def with_defaults(self, **defaults: Any) -> "Config":
        """Fills in missing keys, as transformers omits a family's defaults. A null stays null."""
        return Config(defaults | self.values, self.source)

    def require(self, **implemented: Any) -> None:
        """Refuses a setting that has any value but the one that is implemented."""
        for key, value in implemented.items():
            if (actual := self.values.get(key)) not in (None, value):
                raise self.error(f"`{key}` {reprlib.repr(actual)} is not supported, only {value!r}")

    def error(self, message: str) -> LoadError:
        return LoadError(f"{self.source}: {message}")
