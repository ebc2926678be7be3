"""Turns a reply's parts, its end and its usage into Anthropic's JSON."""

import contextlib
from typing import Any

from pydantic_core import to_json

from shardline_router.api.messages import responses
from shardline_router.api.messages.signatures import new_signature
from shardline_router.core.parsing import load_json
from shardline_router.core.reply import Event, Finish, Part, Usage


def encoded(document: object) -> bytes:
    """A model may write NaN or 1e999 in a tool's input, which a client could not parse."""
    return to_json(document, inf_nan_mode="strings")


def empty_message(id: str, model: str, counts: Usage) -> responses.MessagesReply:
    return {
        "id": id,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": usage(counts),
    }


def block(part: Part, omit_thinking: bool) -> responses.ContentBlock:
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    if part.kind == "reasoning":
        shown, omitted = ("", part.text) if omit_thinking else (part.text, "")
        return {"type": "thinking", "thinking": shown, "signature": new_signature(omitted)}
    id, name = part.id or "", part.name or ""
    return {"type": "tool_use", "id": id, "name": name, "input": tool_input(part.text)}


def tool_input(arguments: str) -> dict[str, Any]:
    """An input must be an object, so arguments that are broken or cut off are wrapped in one.

    The tool then refuses the call, and the model can try again. Half of an input might be run.
    """
    with contextlib.suppress(ValueError):
        if isinstance(parsed := load_json(arguments or "{}"), dict):
            return parsed
    return {"INVALID_JSON": arguments}


def stop(last: Event, counts: Usage, max_tokens: int | None) -> responses.MessagesStop:
    reason: responses.StopReason = "end_turn"
    if last.finish is Finish.LENGTH:
        asked_for = counts.completion_tokens == max_tokens
        reason = "max_tokens" if asked_for else "model_context_window_exceeded"
    elif last.finish is Finish.TOOL_CALLS:
        reason = "tool_use"
    elif last.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    return {"stop_reason": reason, "stop_sequence": None}


def usage(counts: Usage) -> responses.MessagesUsage:
    return {
        "input_tokens": counts.prompt_tokens - counts.cached_tokens,
        "cache_read_input_tokens": counts.cached_tokens,
        # Every prompt is cached at no cost, so no tokens are set apart as written to the cache.
        "cache_creation_input_tokens": 0,
        "output_tokens": counts.completion_tokens,
        "output_tokens_details": {"thinking_tokens": counts.reasoning_tokens},
    }
