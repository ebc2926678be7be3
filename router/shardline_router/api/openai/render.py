"""Turns a choice's `Event`s into OpenAI's JSON: all at once, or one at a time for a stream.

Long lists are generators, which `to_json` writes as arrays. So it never holds all of their
objects at once, nor the GIL for long.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from shardline_router.api.openai.requests import Body, ChatBody, CompletionBody
from shardline_router.core.reply import Event, Finish, Part, Token, merge_parts, text_of
from shardline_router.core.request import Request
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
_ASSISTANT = {"role": "assistant", "refusal": None}


class Echo(NamedTuple):
    """The prompt that `echo` puts before each choice's text."""

    text: str
    offsets: list[int]  # where each token starts in the text; empty without logprobs

    @classmethod
    def of(cls, request: Request, ids: list[int], tokenizer: Tokenizer) -> "Echo":
        prompt = ids if len(ids) == request.truncate else request.input
        with_logprobs = request.prompt_logprobs
        if isinstance(prompt, str) and not with_logprobs:
            return cls(prompt, [])
        texts = [*map(Detokenizer(tokenizer, (), skip_special=False).push, ids)]
        # A BOS that the tokenizer added is not in the text that the user sent.
        added = isinstance(prompt, str) and not prompt.startswith(tokenizer.display(ids[0]))
        if added and ids[0] in tokenizer.special_ids:
            texts[0] = ""
        text = prompt if isinstance(prompt, str) else "".join(texts)
        return cls(text, list(accumulate(map(len, texts), initial=0)) if with_logprobs else [])


class CompletionRenderer:
    def __init__(
        self, body: CompletionBody, request: Request, tokenizer: Tokenizer, echo: Echo | None
    ) -> None:
        self._tokenizer, self.logprobs = tokenizer, body.logprobs is not None
        self._echo, self._prompt_offsets = echo or ("", [])
        prompt = request.input
        self._reply_offset = len(prompt if isinstance(prompt, str) and not echo else self._echo)
        self._num_top, self._token_text = body.num_top, _namer(body, self._text_or_hex)

    def render(self, events: Sequence[Event]) -> dict[str, Any]:
        echo, self._echo = self._echo, ""
        return {
            "index": events[0].choice,
            "text": echo + "".join([event.text for event in events]),
            "logprobs": self._logprobs(events) if self.logprobs else None,
            "finish_reason": _REASONS[events[-1].finish],
        }

    def _logprobs(self, events: Sequence[Event]) -> dict[str, Any]:
        def with_offsets() -> Iterator[tuple[Token, int]]:
            yield from zip(events[0].prompt, self._prompt_offsets, strict=False)
            yield from ((e.token, self._reply_offset + e.offset) for e in events if e.token)

        return {
            "tokens": (self._token_text(token.id) for token, _ in with_offsets()),
            "token_logprobs": (token.logprob for token, _ in with_offsets()),
            "text_offset": (offset for _, offset in with_offsets()),
            "top_logprobs": (self._top(token) for token, _ in with_offsets()),
        }

    def _top(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        top: dict[str, float] = {}
        for id, logprob in (*token.top[: self._num_top], (token.id, token.logprob)):
            # If two tokens have the same text, the likelier one wins.
            top.setdefault(self._token_text(id), logprob)
        return top

    def _text_or_hex(self, id: int) -> str:
        """Writes an incomplete character as hex, as OpenAI does, so that keys stay distinct."""
        data = self._tokenizer.token_bytes(id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatRenderer:
    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        self._body, self._tokenizer, self.logprobs = body, tokenizer, bool(body.logprobs)
        self._token_text = _namer(body, tokenizer.display)

    def render(self, events: Sequence[Event]) -> dict[str, Any]:
        stream, finish = self._body.stream, events[-1].finish
        message: dict[str, Any] = {"content": "".join([event.text for event in events])}
        parts = merge_parts(events)
        if self._body.include_reasoning and (reasoning := text_of(parts, "reasoning")):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # both are in use
        if calls := [part for part in parts if part.kind == "tool_call"]:
            message["tool_calls"] = [_call(delta, stream) for delta in calls]
            message["content"] = message["content"] or None
        if finish is Finish.TOOL_CALLS and isinstance(self._body.tool_rules()[0], str):
            finish = Finish.STOP  # OpenAI reports this when `tool_choice` names a tool.
        return {
            "index": events[0].choice,
            **({"delta": message} if stream else {"message": _ASSISTANT | message}),
            "logprobs": self._logprobs(events) if self.logprobs else None,
            "finish_reason": _REASONS[finish],
        }

    def _logprobs(self, events: Sequence[Event]) -> dict[str, Any]:
        return {
            "content": (
                self._entry(token.id, token.logprob)
                | {"top_logprobs": [self._entry(*e) for e in token.top[: self._body.num_top]]}
                for event in events
                if (token := event.token)
            ),
            "refusal": None,
        }

    def _entry(self, id: int, logprob: float | None) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(id)
        return {"token": self._token_text(id), "logprob": logprob, "bytes": list(data)}


def _namer(body: Body, text: Callable[[int], str]) -> Callable[[int], str]:
    """Returns what names a token in logprobs."""
    return "token_id:{}".format if body.return_tokens_as_token_ids else text


def prompt_fields(
    body: Body, prompt_ids: list[int], scores: Sequence[Token], tokenizer: Tokenizer
) -> dict[str, Any]:
    """What `return_token_ids` and `prompt_logprobs` add, in vLLM's form."""

    def entries(token: Token) -> dict[int, Any] | None:
        if token.logprob is None:
            return None
        top = token.top[: body.prompt_logprobs]
        # The rank of a token outside the top ones is not computed.
        ranked = {token.id: (token.logprob, None)} | {
            id: (logprob, rank) for rank, (id, logprob) in enumerate(top, 1)
        }
        return {
            id: {"logprob": logprob, "rank": rank, "decoded_token": tokenizer.display(id)}
            for id, (logprob, rank) in ranked.items()
        }

    fields: dict[str, Any] = {"prompt_token_ids": iter(prompt_ids)} if body.return_token_ids else {}
    if body.prompt_logprobs is not None:
        fields["prompt_logprobs"] = map(entries, scores)
    return fields


def _call(delta: Part, stream: bool) -> dict[str, Any]:
    index = {"index": delta.number} if stream else {}
    if delta.name is None:
        return {**index, "function": {"arguments": delta.text}}
    function = {"name": delta.name, "arguments": delta.text}
    return {**index, "id": delta.id, "type": "function", "function": function}


def scalings(labels: ScalingLabels, events: Sequence[Event]) -> dict[str, Any]:
    """Lists an X-LoRA's scalings for each generated token, as one row of experts per module."""
    width, tokens = len(labels.experts), (event.token for event in events if event.token)
    rows = (list(zip(*[iter(token.scalings)] * width, strict=True)) for token in tokens)
    return {"experts": labels.experts, "modules": labels.modules, "tokens": rows}
