"""Nothing that these checks refuse reaches a shard."""

import re
from collections.abc import Collection

from shardline_router.core import limits
from shardline_router.core.errors import excerpt, invalid
from shardline_router.core.limits import Caps
from shardline_router.core.request import Chat, Input, Request, ToolChoice
from shardline_router.scheduling.sizing import Limits

# Field: lowest, whether that itself is allowed, highest.
_RANGES: dict[str, tuple[float, bool, float]] = {
    "max_tokens": (0, True, 2**31 - 1),
    "min_tokens": (0, True, 2**31 - 1),
    "freeze_scalings_after": (0, True, 2**31 - 1),
    "temperature": (0, True, limits.MAX_TEMPERATURE),
    "top_k": (0, True, 2**31 - 1),
    "top_p": (0, False, 1),
    "min_p": (0, True, 1),
    "typical_p": (0, False, 1),
    "repetition_penalty": (0, False, 100),
    "presence_penalty": (-2, True, 2),
    "frequency_penalty": (-2, True, 2),
    "truncate": (1, True, 2**31 - 1),
    "priority": (-(2**31), True, 2**31 - 1),
}
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_COUNTS = {
    "stop_token_ids": limits.MAX_STOP_TOKEN_IDS,
    "logit_bias": limits.MAX_LOGIT_BIASES,
}


def input_field(input: Input) -> str:
    return {Chat: "messages", list: "token_ids"}.get(type(input), "prompt")


def check_settings(request: Request, vocab_size: int, caps: Caps) -> None:
    ranges = _RANGES | {"top_logprobs": (0, True, caps.max_top_n_tokens)}
    for name, (low, closed, high) in ranges.items():
        value = getattr(request, name)
        # Written so that NaN fails.
        if value is not None and not ((value >= low if closed else value > low) and value <= high):
            bound = "at least" if closed else "above"
            raise invalid(name, f"must be {bound} {low} and at most {high}, not {excerpt(value)}")
    for name, most in (_COUNTS | {"stop": caps.max_stop_sequences}).items():
        if (count := len(getattr(request, name))) > most:
            raise invalid(name, f"may have at most {most} entries, not {count}")
    if not all(0 < len(stop) <= limits.MAX_STOP_CHARACTERS for stop in request.stop):
        raise invalid("stop", f"strings must have 1 to {limits.MAX_STOP_CHARACTERS} characters")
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
    if chat.tool_choice is ToolChoice.REQUIRED and not names:
        raise invalid("tool_choice", "requires a call, but `tools` is empty")
    if isinstance(chat.tool_choice, str) and chat.tool_choice not in names:
        raise invalid("tool_choice", f"names {excerpt(chat.tool_choice)}, which is not in `tools`")


def check_choices(inputs: int, n: int, best_of: int, streams: bool, caps: Caps) -> None:
    if not 0 < inputs <= caps.max_client_batch_size:
        most = caps.max_client_batch_size
        raise invalid("inputs", f"has {inputs} prompts; give 1 to {most} (--max-client-batch-size)")
    if n < 1:
        raise invalid("n", f"must be at least 1, not {excerpt(n)}")
    if not n <= best_of <= max(n, caps.max_best_of):
        raise invalid(
            "best_of",
            f"must be at least {excerpt(n)} and at most {caps.max_best_of} (--max-best-of), "
            f"not {excerpt(best_of)}",
        )
    if best_of > n and streams:
        raise invalid("best_of", "cannot be streamed, as the best is known only at the end")


def check_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(ids), max(ids)) if ids else ():
        if not 0 <= extreme < vocab_size:
            raise invalid(
                field, f"has the token id {excerpt(extreme)}, but ids go from 0 to {vocab_size - 1}"
            )


def reply_budget(request: Request, prompt_tokens: int, limits: Limits, passes: int = 1) -> int:
    """The most tokens that the reply may have, once the request is known to fit."""
    field = input_field(request.input)
    if not prompt_tokens:
        raise invalid(field, "is empty; give at least one token")
    room, where = min(
        (limits.max_total_tokens, "the context (--max-total-tokens)"),
        (limits.longest_in_cache, "the whole KV cache (--kv-cache-tokens)")
        if passes == 1
        else (limits.longest_with_two_passes, "the KV cache, at X-LoRA's two entries a token,"),
        key=lambda bound: bound[0],
    )
    if prompt_tokens >= room:
        raise invalid(
            field,
            f"has {prompt_tokens} tokens, but {where} holds {room}, reply included; shorten it",
        )
    if prompt_tokens > limits.max_input_tokens:
        raise invalid(
            field,
            f"has {prompt_tokens} tokens, but the limit (--max-input-tokens) is "
            f"{limits.max_input_tokens}; shorten it",
        )
    budget = room - prompt_tokens if request.max_tokens is None else request.max_tokens
    if request.tokens_assured and prompt_tokens + request.tokens_assured <= room:
        budget = min(budget, room - prompt_tokens)
    if prompt_tokens + budget > room:
        raise invalid(
            "max_tokens",
            f"is {budget}, which with the prompt's {prompt_tokens} tokens makes "
            f"{prompt_tokens + budget}, but {where} holds {room}; "
            f"ask for at most {room - prompt_tokens}",
        )
    if request.min_tokens > budget:
        raise invalid(
            "min_tokens", f"is {request.min_tokens}, but the reply may have only {budget}"
        )
    return budget


def certain_reply_bytes(request: Request, prompt_tokens: int, budget: int, streams: bool) -> int:
    """The part of a reply that is sure to wait in the router, whatever the model says."""
    tokens = prompt_tokens if request.prompt_logprobs else 0
    if not streams:
        endless = request.ignore_eos and not (
            request.stop or request.stop_token_ids or request.constraint
        )
        tokens += budget if endless else request.min_tokens
    return tokens * (1 + request.top_logprobs) * limits.BYTES_PER_LISTED_TOKEN


def check_reply_bytes(field: str, size: int, limit: int) -> None:
    if size > limit:
        raise invalid(
            field,
            f"makes a reply of {size >> 20} MiB or more, but the limit is {limit >> 20}, a third "
            "of --request-memory; ask for fewer choices, tokens or logprobs",
        )
