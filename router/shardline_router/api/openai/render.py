"""Turns one choice's events into JSON: all of them for a reply, or a few at a time for a stream.

Long lists are generators, which `to_json` writes as arrays. So it never holds all of their
objects at once, nor the GIL for long.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from shardline_router.api.openai.requests import ChatBody, CompletionBody
from shardline_router.core.request import Event, Finish, Request, Token, ToolCallDelta, joined_calls
from shardline_router.generation.job import ScalingLabels
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.tokenizer import Tokenizer

_REASONS = {
    None: None,
    Finish.LENGTH: "length",
    Finish.EOS: "stop",
    Finish.STOP: "stop",
    Finish.TOOL_CALLS: "tool_calls",
}


class Echo(NamedTuple):
    """A prompt as its choices repeat it."""

    text: str
    offsets: list[int]  # of its tokens in the text, if logprobs are asked for

    @classmethod
    def of(cls, request: Request, ids: list[int], tokenizer: Tokenizer) -> "Echo":
        prompt, scored = request.input, request.prompt_logprobs
        if isinstance(prompt, str) and not scored:
            return cls(prompt, [])
        pieces = [*map(Detokenizer(tokenizer, (), skip_special=False).push, ids)]
        # A BOS that the tokenizer added is not in the text that the user sent.
        added = isinstance(prompt, str) and not prompt.startswith(tokenizer.display(ids[0]))
        if added and ids[0] in tokenizer.special_ids:
            pieces[0] = ""
        text = prompt if isinstance(prompt, str) else "".join(pieces)
        return cls(text, list(accumulate(map(len, pieces), initial=0)) if scored else [])


class CompletionChoice:
    def __init__(
        self, body: CompletionBody, request: Request, tokenizer: Tokenizer, echo: Echo | None
    ) -> None:
        self._tokenizer, self.logprobs = tokenizer, body.logprobs is not None
        self._echo, self._prompt_offsets = echo or ("", [])
        prompt = request.input
        self._reply_offset = len(prompt if isinstance(prompt, str) else self._echo)

    def render(self, events: Sequence[Event]) -> dict[str, Any]:
        echo, self._echo = self._echo, ""
        return {
            "index": events[0].choice,
            "text": echo + "".join([event.text for event in events]),
            "logprobs": self._logprobs(events) if self.logprobs else None,
            "finish_reason": _REASONS[events[-1].finish],
        }

    def _logprobs(self, events: Sequence[Event]) -> dict[str, Any]:
        def placed() -> Iterator[tuple[Token, int]]:
            yield from zip(events[0].prompt, self._prompt_offsets, strict=False)
            yield from ((e.token, self._reply_offset + e.offset) for e in events if e.token)

        return {
            "tokens": (self._name(token.id) for token, _ in placed()),
            "token_logprobs": (token.logprob for token, _ in placed()),
            "text_offset": (offset for _, offset in placed()),
            "top_logprobs": (self._top(token) for token, _ in placed()),
        }

    def _top(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        top: dict[str, float] = {}
        for id, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._name(id), logprob)  # of two with one text, the likelier
        return top

    def _name(self, id: int) -> str:
        """Parts of characters are spelled out, as OpenAI does, so that they stay distinct keys."""
        piece = self._tokenizer.token_bytes(id)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class ChatChoice:
    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        self._body, self._tokenizer, self.logprobs = body, tokenizer, bool(body.logprobs)

    def render(self, events: Sequence[Event]) -> dict[str, Any]:
        streams, finish = self._body.stream, events[-1].finish
        message: dict[str, Any] = {"content": "".join([event.text for event in events])}
        if reasoning := "".join([event.reasoning for event in events]):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # clients differ
        if calls := joined_calls(events):
            message["tool_calls"] = [_call(piece, streams) for piece in calls]
            message["content"] = message["content"] or None
        if finish is Finish.TOOL_CALLS and isinstance(self._body.choice, str):
            finish = Finish.STOP  # as OpenAI ends the call of a named tool
        return {
            "index": events[0].choice,
            **({"delta": message} if streams else {"message": {"role": "assistant"} | message}),
            "logprobs": self._logprobs(events) if self.logprobs else None,
            "finish_reason": _REASONS[finish],
        }

    def _logprobs(self, events: Sequence[Event]) -> dict[str, Any]:
        return {
            "content": (
                self._entry(token.id, token.logprob)
                | {"top_logprobs": [self._entry(*e) for e in token.top]}
                for event in events
                if (token := event.token)
            )
        }

    def _entry(self, id: int, logprob: float | None) -> dict[str, Any]:
        piece = self._tokenizer.token_bytes(id)
        return {"token": self._tokenizer.display(id), "logprob": logprob, "bytes": list(piece)}


def _call(piece: ToolCallDelta, streams: bool) -> dict[str, Any]:
    index = {"index": piece.number} if streams else {}
    if piece.name is None:
        return {**index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {**index, "id": piece.id, "type": "function", "function": function}


def scalings(labels: ScalingLabels, events: Sequence[Event]) -> dict[str, Any]:
    """Lists an X-LoRA's scalings for each generated token, as one row of experts per module."""
    width, tokens = len(labels.experts), (event.token for event in events if event.token)
    rows = (list(zip(*[iter(token.scalings)] * width, strict=True)) for token in tokens)
    return {"experts": labels.experts, "modules": labels.modules, "tokens": rows}
