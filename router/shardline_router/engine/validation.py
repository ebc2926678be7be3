"""Checks a request against the limits. Nothing that these checks refuse reaches a shard."""

import re
from collections.abc import Collection

from shardline_router.core import limits
from shardline_router.core.errors import excerpt, invalid, too_long
from shardline_router.core.limits import MAX_COUNT, Caps, Range
from shardline_router.core.request import Chat, ChoiceCounts, Input, Request, ToolChoice
from shardline_router.scheduling.sizing import Limits

_RANGES = limits.SAMPLING_RANGES | {
    "max_tokens": Range(0, MAX_COUNT),
    "min_tokens": Range(0, MAX_COUNT),
    "freeze_scalings_after": Range(0, MAX_COUNT),
    "thinking_token_budget": Range(0, MAX_COUNT),
    "truncate": Range(1, MAX_COUNT),
    "priority": Range(-(2**31), 2**31 - 1),
}
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_MAX_ENTRIES = {
    "stop_token_ids": limits.MAX_STOP_TOKEN_IDS,
    "logit_bias": limits.MAX_LOGIT_BIASES,
    "bad_words": limits.MAX_BAD_WORDS,
    "allowed_token_ids": limits.MAX_ALLOWED_TOKEN_IDS,
}


def input_field(input: Input) -> str:
    """The field that an error about this input names."""
    return {Chat: "messages", list: "token_ids"}.get(type(input), "prompt")


def check_settings(request: Request, vocab_size: int, caps: Caps) -> None:
    for name, bounds in (_RANGES | {"top_logprobs": Range(0, caps.max_top_n_tokens)}).items():
        if (value := getattr(request, name)) is not None and not bounds.holds(value):
            raise invalid(name, f"must be {bounds}, not {excerpt(value)}")
    for name, max_entries in (_MAX_ENTRIES | {"stop": caps.max_stop_sequences}).items():
        if (count := len(getattr(request, name))) > max_entries:
            raise invalid(name, f"may have at most {max_entries} entries, not {count}")
    if not all(0 < len(stop) <= limits.MAX_STOP_CHARACTERS for stop in request.stop):
        raise invalid("stop", f"strings must have 1 to {limits.MAX_STOP_CHARACTERS} characters")
    longest = limits.MAX_BAD_WORD_CHARACTERS
    if not all(word.strip(" ") and len(word) <= longest for word in request.bad_words):
        raise invalid("bad_words", f"must each have 1 to {longest} characters, not only spaces")
    if len(request.cache_salt) > (longest := limits.MAX_CACHE_SALT_CHARACTERS):
        raise invalid("cache_salt", f"may have at most {longest} characters")
    check_ids("allowed_token_ids", request.allowed_token_ids, vocab_size)
    check_ids("stop_token_ids", request.stop_token_ids, vocab_size)
    check_ids("logit_bias", request.logit_bias, vocab_size)
    for bias in request.logit_bias.values():
        if not -100 <= bias <= 100:
            raise invalid("logit_bias", f"values must be from -100 to 100, not {bias}")


def check_tools(chat: Chat) -> None:
    names = [tool.name for tool in chat.tools]
    for name in names:
        if not _TOOL_NAME.fullmatch(name) or names.count(name) > 1:
            raise invalid(
                "tools",
                f"need names that differ, of 1 to 128 letters, digits and _.-, not {excerpt(name)}",
            )
    chosen = [chat.tool_choice] if isinstance(chat.tool_choice, str) else chat.allowed_tools
    for name in chosen or ():
        if name not in names:
            raise invalid("tool_choice", f"names {excerpt(name)}, which is not in `tools`")
    if chat.tool_choice is ToolChoice.REQUIRED and not chat.usable_tools:
        reason = "allows no tool" if names else "`tools` is empty"
        raise invalid("tool_choice", f"requires a call, but {reason}")


def check_counts(counts: ChoiceCounts, stream: bool, caps: Caps) -> None:
    num_inputs, n, best_of = counts
    max_inputs = caps.max_client_batch_size
    if not 0 < num_inputs <= max_inputs:
        raise invalid(
            "inputs", f"has {num_inputs} prompts; give 1 to {max_inputs} (--max-client-batch-size)"
        )
    if n < 1:
        raise invalid("n", f"must be at least 1, not {excerpt(n)}")
    if not n <= best_of <= max(n, caps.max_best_of):
        raise invalid(
            "best_of",
            f"must be at least {excerpt(n)} and at most {caps.max_best_of} (--max-best-of), "
            f"not {excerpt(best_of)}",
        )
    if best_of > n and stream:
        raise invalid("best_of", "cannot be streamed, as the best is known only at the end")


def check_capacity(counts: ChoiceCounts, capacity: int) -> None:
    """Refuses a call that even an idle server has no room for, and names the field to lower."""
    num_inputs, n, best_of = counts
    limit = f"the {capacity} of --max-concurrent-requests"
    if num_inputs > capacity:
        raise invalid("inputs", f"has {num_inputs} prompts, more than {limit}; send fewer at once")
    if num_inputs * best_of > capacity:
        field = "n" if num_inputs * n > capacity else "best_of"
        raise invalid(field, f"makes more replies than {limit}")


def check_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(ids), max(ids)) if ids else ():
        if not 0 <= extreme < vocab_size:
            raise invalid(
                field, f"has the token id {excerpt(extreme)}, but ids go from 0 to {vocab_size - 1}"
            )


def max_new_tokens(request: Request, prompt_tokens: int, limits: Limits, scaling_pass: bool) -> int:
    """Checks that the request fits the context and the KV cache, and returns its token limit.

    `scaling_pass` is true for an X-LoRA, whose extra forward pass needs KV cache too.
    """
    field = input_field(request.input)
    if not prompt_tokens:
        raise invalid(field, "is empty; give at least one token")
    cache_name = (
        "the KV cache, at X-LoRA's two entries a token,"
        if scaling_pass
        else "the whole KV cache (--kv-cache-tokens)"
    )
    max_length, limit_name = min(
        (limits.max_total_tokens, "the context (--max-total-tokens)"),
        (limits.longest_sequence(scaling_pass), cache_name),
        key=lambda bound: bound[0],
    )
    max_prompt = min(max_length - 1, limits.max_input_tokens)
    if prompt_tokens >= max_length:
        raise too_long(
            field,
            f"has {prompt_tokens} tokens, but {limit_name} holds {max_length}, reply included; "
            "shorten it",
            prompt_tokens,
            max_prompt,
        )
    if prompt_tokens > limits.max_input_tokens:
        raise too_long(
            field,
            f"has {prompt_tokens} tokens, but the limit (--max-input-tokens) is "
            f"{limits.max_input_tokens}; shorten it",
            prompt_tokens,
            max_prompt,
        )
    max_new = max_length - prompt_tokens if request.max_tokens is None else request.max_tokens
    if request.min_tokens_to_clamp and prompt_tokens + request.min_tokens_to_clamp <= max_length:
        max_new = min(max_new, max_length - prompt_tokens)
    if prompt_tokens + max_new > max_length:
        reason = (
            f"is {max_new}, which with the prompt's {prompt_tokens} tokens makes "
            f"{prompt_tokens + max_new}, but {limit_name} holds {max_length}; "
            f"ask for at most {max_length - prompt_tokens}"
        )
        if max_new >= max_length:  # No prompt is short enough.
            raise invalid("max_tokens", reason)
        raise too_long("max_tokens", reason, prompt_tokens, max_length - max_new)
    if request.min_tokens > max_new:
        raise invalid(
            "min_tokens", f"is {request.min_tokens}, but the reply may have only {max_new}"
        )
    return max_new


def prompt_logprobs_bytes(request: Request, prompt_tokens: int) -> int:
    """Prompt logprobs go out with the first token, so even a stream buffers all of them."""
    return _listed_bytes(request, prompt_tokens) if request.prompt_logprobs else 0


def min_unsent_bytes(request: Request, prompt_tokens: int, max_new: int, stream: bool) -> int:
    """The bytes of the reply that the router will have to buffer, whatever the model says."""
    size = prompt_logprobs_bytes(request, prompt_tokens)
    if stream:
        return size
    never_stops = request.ignore_eos and not (
        request.stop or request.stop_token_ids or request.constraint
    )
    return size + _listed_bytes(request, max_new if never_stops else request.min_tokens)


def _listed_bytes(request: Request, num_tokens: int) -> int:
    return num_tokens * (1 + request.top_logprobs) * limits.BYTES_PER_LISTED_TOKEN
