"""The fields of OpenAI, vLLM and llama.cpp that would change a reply, and that are not honoured.

Other unknown fields are ignored. Clients often send all the fields that they know, so a value that
turns a feature off is accepted too.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardline_router.core.errors import invalid


class _Field(NamedTuple):
    instead: str = "leave it out"
    is_off: Callable[[Any], bool] = lambda value: not value


def _up_to(limit: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, int | float) and value <= limit


def _among(*values: Any) -> Callable[[Any], bool]:
    return lambda value: value in values


_FIELDS = {
    # OpenAI
    "audio": _Field(),
    "function_call": _Field("use `tool_choice`", _among("none", "auto")),
    "functions": _Field("use `tools`"),
    "modalities": _Field('ask for only "text"', _among([], ["text"])),
    "verbosity": _Field("ask for it in a system message", _among("medium")),
    "web_search_options": _Field("offer a search function in `tools`", lambda _: False),
    # vLLM
    "chat_template": _Field("start the server with --chat-template"),
    "disable_additional_properties": _Field("set `additionalProperties` in the schema"),
    "disable_any_whitespace": _Field(),
    "guided_whitespace_pattern": _Field(),
    "kv_transfer_params": _Field(),
    "logits_processors": _Field(),
    "logprob_token_ids": _Field("ask for top logprobs"),
    "prompt_embeds": _Field("send text or token ids"),
    "repetition_detection": _Field("use `max_tokens`"),
    "return_prompt_text": _Field("use /chat_tokenize"),
    "structural_tag": _Field("use `tools` with `strict`, or a grammar"),
    "truncation_side": _Field("a prompt is truncated on the left", _among("left")),
    "use_beam_search": _Field("use `best_of`"),
    "vllm_xargs": _Field(),
    "watermarking": _Field(),
    "whitespace_pattern": _Field(),
    # llama.cpp
    "adaptive_target": _Field(is_off=_up_to(0)),
    "dry_multiplier": _Field("use `repetition_penalty`"),
    "dynatemp_range": _Field("use `temperature`", _up_to(0)),
    "grammar_lazy": _Field("use `tools` with `strict`"),
    "lora": _Field("use `adapters`"),
    "min_keep": _Field(is_off=_up_to(1)),
    "mirostat": _Field("use `top_p` or `min_p`"),
    "n_indent": _Field(),
    "n_probs": _Field("use `logprobs`"),
    "post_sampling_probs": _Field(),
    "reasoning_budget_message": _Field(),
    "reasoning_format": _Field("use `separate_reasoning`", _among("auto", "deepseek")),
    "response_fields": _Field(),
    "return_tokens": _Field("use `return_token_ids`"),
    "samplers": _Field("the order of the samplers is fixed"),
    "t_max_predict_ms": _Field("use `max_tokens`", _up_to(0)),
    "top_n_sigma": _Field("use `min_p`", _up_to(0)),
    "xtc_probability": _Field(),
}


def refuse_unsupported(
    unknown: Mapping[str, Any], repetition_penalty: float | None = None, prefix: str = ""
) -> None:
    """`unknown` has the fields that a body's model does not declare. `prefix` is their path."""
    for name, field in _FIELDS.items():
        if name in unknown and not field.is_off(unknown[name]):
            raise invalid(prefix + name, f"is not supported; {field.instead}")
    if repetition_penalty not in (None, 1) and unknown.get("repeat_last_n", -1) != -1:
        raise invalid("repeat_last_n", "must be -1, as the penalty covers the whole sequence")
