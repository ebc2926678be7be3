"""What each GGUF architecture has beyond the keys that all share, as config.json's settings.

The kinds of its blocks are told from their tensors, which old and new files have alike.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles

Settings = dict[str, Any]


@dataclass(frozen=True)
class File:
    metadata: Config  # without the architecture before each key
    config: Config  # what is known so far
    tensors: TensorFiles
    headers_only: bool

    def kinds(self, by_tensor: Mapping[str, str], default: str) -> list[str]:
        """For each block, the kind of the first of these tensors that it has."""
        return [
            next((kind for t, kind in by_tensor.items() if f"blk.{i}.{t}" in self.tensors), default)
            for i in range(self.config.size("num_hidden_layers"))
        ]

    def outputs(self, module: str) -> int | None:
        """Of the first block's that has this module."""
        names = (f"blk.{i}.{module}.weight" for i in range(self.config.size("num_hidden_layers")))
        return next((self.tensors.entry(n).shape[0] for n in names if n in self.tensors), None)


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # Its own keys, and config.json's for each. The rest of the code reads those that have none.
    keys: Mapping[str, str] = field(default_factory=dict)
    derive: Callable[[File], Settings] = lambda _: {}


def _llama(file: File) -> Settings:
    if "num_local_experts" in file.config.values:
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if "sliding_window" in file.config.values else {}


def _phi3(file: File) -> Settings:
    if "attention.sliding_window" in file.metadata.values:
        return {}
    return {"sliding_window": 2047 if file.metadata.get("context_length", 0) == 4096 else None}


def _rope_with(file: File, **changes: Any) -> Settings:
    return {"rope_parameters": file.config.section("rope_parameters").values | changes}


def _mistral3(file: File) -> Settings:
    if not (beta := file.metadata.get("attention.temperature_scale", 0.0)):
        return {"sliding_window": None}
    mscale = file.metadata.get("rope.scaling.yarn_log_multiplier", 0.0)
    rope = _rope_with(file, llama_4_scaling_beta=beta, mscale=1.0, mscale_all_dim=mscale)
    return {"model_type": "ministral3", **rope}


def _two_ropes(file: File, full: Settings) -> Settings:
    sliding = {"rope_theta": file.metadata.get("rope.freq_base_swa", 1e4)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _gemma3(file: File) -> Settings:
    """The file does not have the scores' scale. Only the 27B model's is not the usual one."""
    size = file.config.size
    is_27b = size("num_hidden_layers") == 62
    scalar = size("hidden_size") / size("num_attention_heads") if is_27b else size("head_dim")
    return {
        "query_pre_attn_scalar": scalar,
        "sliding_window": file.config.find(int, "sliding_window"),
        **_two_ropes(file, file.config.section("rope_parameters").values),
    }


def _gemma4(file: File) -> Settings:
    metadata, count = file.metadata, file.config.size("num_hidden_layers")

    def by_block(key: str) -> list[Any]:
        value = metadata.values.get(key)
        if isinstance(value, list) and len(value) < count:
            raise metadata.error(f"`gemma4.{key}` must have a value for each of {count} blocks")
        return value[:count] if isinstance(value, list) else [value] * count

    slides, kv_heads = (
        by_block("attention.sliding_window_pattern"),
        by_block("attention.head_count_kv"),
    )
    widths, first_full = by_block("feed_forward_length"), [*slides, False].index(False)
    # The pairs that do not turn have a huge divisor.
    divisors, fraction = file.tensors.entry("rope_freqs.weight"), 0.25
    if not file.headers_only:
        fraction = float((file.tensors.read(divisors.key, divisors.shape) < 1e20).float().mean())
    rope = {"rope_type": "proportional", "partial_rotary_factor": fraction}
    return {
        "layer_types": ["sliding_attention" if s else "full_attention" for s in slides],
        "per_layer_config": {
            str(index): {
                "head_dim": metadata.size(f"attention.key_length{'_swa' * bool(sliding)}"),
                "num_key_value_heads": kv_heads[index],
            }
            for index, sliding in enumerate(slides)
        },
        "rotary_dim": None,
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in file.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": file.config.size("vocab_size"),
        "enable_moe_block": "num_local_experts" in file.config.values,
        **_two_ropes(file, rope | {"rope_theta": metadata.get("rope.freq_base", 1e6)}),
    }


def _lfm2(file: File) -> Settings:
    return {
        "layer_types": file.kinds({"shortconv.conv.weight": "conv"}, "full_attention"),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": file.metadata.get("leading_dense_block_count", 0),
    }


def _delta_net(file: File) -> Settings:
    heads = file.config.size("linear_num_value_heads")
    return {
        "layer_types": file.kinds({"ssm_a": "linear_attention"}, "full_attention"),
        "linear_value_head_dim": file.metadata.size("ssm.inner_size") // heads,
    }


def _routing(file: File) -> Settings:
    """A file leaves out what llama.cpp has as its default, which is not always transformers'."""
    metadata = file.metadata
    return {
        "n_group": metadata.get("expert_group_count", 0) or 1,
        "topk_group": metadata.get("expert_group_used_count", 0) or 1,
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "routed_scaling_factor": metadata.get("expert_weights_scale", 0.0) or 1.0,
        "n_shared_experts": metadata.get("expert_shared_count", 0),
        "first_k_dense_replace": file.kinds({"ffn_gate_inp.weight": "moe"}, "mlp").count("mlp"),
    }


def _nemotron_h(file: File) -> Settings:
    by_tensor = {"ssm_a": "linear_attention", "attn_q.weight": "full_attention"}
    return _routing(file) | {
        "layer_types": file.kinds(by_tensor | {"ffn_gate_inp.weight": "moe"}, "mlp"),
        "intermediate_size": file.outputs("ffn_up"),
        "mamba_head_dim": file.metadata.size("ssm.inner_size")
        // file.config.size("mamba_num_heads"),
    }


def _granite_hybrid(file: File) -> Settings:
    has_rope = file.metadata.get("rope.scaling.finetuned", True)
    return {
        "layer_types": file.kinds({"ssm_a": "linear_attention"}, "full_attention"),
        "position_embedding_type": "rope" if has_rope else "nope",
        "mamba_expand": file.metadata.size("ssm.inner_size") // file.config.size("hidden_size"),
        "num_local_experts": file.config.find(int, "num_local_experts"),
        "shared_intermediate_size": file.outputs("ffn_up_shexp") or file.outputs("ffn_up"),
    }


def _deepseek(file: File) -> Settings:
    metadata, rope_size = file.metadata, file.config.size("rotary_dim")
    if not any(name.endswith("exp_probs_b.bias") for name in file.tensors.entries):
        raise metadata.error("DeepSeek V2's routing is not supported, only that of V3")
    mscale = 10 * metadata.get("rope.scaling.yarn_log_multiplier", 0.0)
    key_size = metadata.size("attention.key_length_mla", "attention.key_length")
    return _routing(file) | {
        "q_lora_rank": metadata.get("attention.q_lora_rank", 0) or None,
        "qk_rope_head_dim": rope_size,
        "qk_nope_head_dim": key_size - rope_size,
        "v_head_dim": metadata.size("attention.value_length_mla", "attention.value_length"),
        **_rope_with(file, mscale=mscale, mscale_all_dim=mscale),
    }


def _glm4_moe(file: File) -> Settings:
    return _routing(file) | {
        "use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
    }


def _smollm3(file: File) -> Settings:
    return {"no_rope_layers": file.metadata.find(list, "attention.rope_pattern")}


def _unmapped(keys: str) -> dict[str, str]:
    return dict.fromkeys(keys.split(), "")


_WINDOW = {"attention.sliding_window": "sliding_window"}
_GEMMA = _WINDOW | {"final_logit_softcapping": "final_logit_softcapping", "rope.freq_base_swa": ""}
_GEMMA4 = _GEMMA | {"attention.shared_kv_layers": "num_kv_shared_layers"} | _unmapped(
    "embedding_length_per_layer_input attention.sliding_window_pattern attention.key_length_swa "
    "attention.value_length_swa rope.dimension_count_swa"
)  # fmt: skip
_ROUTING = _unmapped(
    "expert_group_count expert_group_used_count expert_weights_norm expert_weights_scale "
    "expert_shared_count leading_dense_block_count"
)
_LFM2 = {"shortconv.l_cache": "conv_L_cache", "leading_dense_block_count": ""}
_DELTA_NET = _unmapped(
    "ssm.inner_size attention.recurrent_layers full_attention_interval rope.dimension_sections"
) | {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_MAMBA = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "ssm_state_size mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_num_heads mamba_n_heads",
    "ssm.inner_size": "",
}
_NEMOTRON = _MAMBA | _ROUTING | {
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "moe_latent_size": "moe_latent_size",
}  # fmt: skip
_GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_shared_feed_forward_length": "",
}
_LATENT = _ROUTING | {"attention.kv_lora_rank": "kv_lora_rank"} | _unmapped(
    "attention.q_lora_rank attention.key_length_mla attention.value_length_mla "
    "rope.scaling.yarn_log_multiplier"
)  # fmt: skip
_MISTRAL3 = _unmapped("attention.temperature_scale rope.scaling.yarn_log_multiplier")

# By `general.architecture`.
ARCHITECTURES = {
    "deepseek2": Architecture("deepseek_v3", _LATENT, _deepseek),
    "gemma3": Architecture("gemma3_text", _GEMMA, _gemma3),
    "gemma4": Architecture("gemma4_text", _GEMMA4, _gemma4),
    "glm4moe": Architecture("glm4_moe", _ROUTING, _glm4_moe),
    "gpt-oss": Architecture("gpt_oss", _WINDOW, lambda file: _rope_with(file, truncate=False)),
    "granite": Architecture("granite", _GRANITE),
    "granitehybrid": Architecture("granitemoehybrid", _GRANITE | _MAMBA, _granite_hybrid),
    "lfm2": Architecture("lfm2", _LFM2, _lfm2),
    "lfm2moe": Architecture("lfm2_moe", _LFM2, _lfm2),
    "llama": Architecture("llama", _WINDOW, _llama),
    "minimax-m2": Architecture("minimax_m2"),
    "mistral3": Architecture("mistral", _MISTRAL3, _mistral3),
    "nemotron_h": Architecture("nemotron_h", _NEMOTRON, _nemotron_h),
    "nemotron_h_moe": Architecture("nemotron_h", _NEMOTRON, _nemotron_h),
    "phi3": Architecture("phi3", _WINDOW, _phi3),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _DELTA_NET, _delta_net),
    "qwen35moe": Architecture("qwen3_5_moe_text", _DELTA_NET, _delta_net),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen3next": Architecture("qwen3_next", _DELTA_NET, _delta_net),
    "refact": Architecture("gpt_refact"),
    "smollm3": Architecture("smollm3", _unmapped("attention.rope_pattern"), _smollm3),
}
