"""Turns a reply's `Event`s into a response's output items, and into the events of its stream."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from shardline_router.api.http.response import NamedEvent
from shardline_router.api.responses import items, store
from shardline_router.api.responses.requests import Turn
from shardline_router.api.responses.tools import Callee, free_text_of
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.core.reply import Event, Finish, Part, Token, Usage
from shardline_router.core.request import Request
from shardline_router.text.tokenizer import Tokenizer

# For each type of item: how the names of its text's events start, and the field with the text.
_TEXT_EVENTS = {
    "message": ("response.output_text", "text"),
    "reasoning": ("response.reasoning_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
_ERROR_CODES = {
    ErrorKind.INVALID: "invalid_prompt",
    ErrorKind.TOO_LARGE: "invalid_prompt",
    ErrorKind.OVERLOADED: "rate_limit_exceeded",
}


class _Item:
    """The output item of one part of the reply."""

    def __init__(self, first: Part, index: int, turn: Turn) -> None:
        self.first, self.index, self.status = first, index, "in_progress"
        self.callee: Callee | None = None
        self.type = "reasoning" if first.kind == "reasoning" else "message"
        if first.kind == "tool_call":
            self.callee = turn.toolset.callee(first.name or "")
            self.type = "custom_tool_call" if self.callee.custom else "function_call"
        self.id = store.item_id(self.type, turn.id, len(turn.inputs) + index)
        self.pieces: list[str] = []
        self.text = ""  # set when the item is done
        self.tokens: list[Token] = []  # only if logprobs were asked for
        # The fields that say where an event's text belongs.
        self.place = {"item_id": self.id, "output_index": index}
        self.place |= {} if self.callee else {"content_index": 0}
        # Nearly all events are deltas, so all but their text and number is encoded only once.
        self.delta_name = _TEXT_EVENTS[self.type][0] + ".delta"
        fixed = to_json({"type": self.delta_name} | self.place | self.logprobs([]))
        self.delta_template = fixed[:-1] + b',"sequence_number":%d,"delta":%b}'

    def logprobs(self, entries: Iterable[Any]) -> dict[str, Any]:
        return {"logprobs": entries} if self.type == "message" else {}

    def content(self, logprobs: Iterable[Any]) -> dict[str, Any]:
        part = items.output_text if self.type == "message" else items.reasoning_text
        return part(self.text) | self.logprobs(logprobs)

    def render(self, logprobs: Iterable[Any]) -> dict[str, Any]:
        common = {"id": self.id, "type": self.type, "status": self.status}
        if callee := self.callee:
            call = {"call_id": self.first.id, "name": callee.name}
            call |= {"namespace": callee.namespace} if callee.namespace else {}
            return common | call | {_TEXT_EVENTS[self.type][1]: self.text}
        content = [] if self.status == "in_progress" else [self.content(logprobs)]
        more: dict[str, Any] = {"role": "assistant"} if self.type == "message" else {"summary": []}
        return common | more | {"content": content}


class ResponseRenderer:
    """Builds one response. Methods that return events return none unless the call streams."""

    def __init__(self, turn: Turn, request: Request, model: str, tokenizer: Tokenizer) -> None:
        self._turn, self._tokenizer = turn, tokenizer
        self._stream, self._with_logprobs = turn.body.stream, turn.body.logprobs
        self._fields = {
            "id": turn.id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        } | turn.settings(request)
        self._done: list[_Item] = []
        self._open: _Item | None = None
        self._held_tokens: list[Token] = []  # Their text has not come yet.
        self._events: list[NamedEvent] = []
        self._sequence_number = 0

    def start(self) -> list[NamedEvent]:
        for name in ("response.created", "response.in_progress"):
            self._emit(name, response=self._response(self._turn.body.store))
        return self._take_events()

    def add(self, events: Iterable[Event]) -> list[NamedEvent]:
        for event in events:
            if self._with_logprobs and event.token:
                self._held_tokens.append(event.token)
            for delta in event.deltas:
                item = self._open
                if item is None or not delta.continues(item.first):
                    item = self._open_item(delta)
                item.pieces.append(delta.text)
                if self._held_tokens and delta.kind == "text":
                    self._add_with_logprobs(item, delta.text)
                # A custom tool's input is a JSON string, which is decoded once it is whole.
                elif self._stream and delta.text and item.type != "custom_tool_call":
                    self._emit_delta(item, delta.text)
            if self._held_tokens and event.parts:
                self._held_tokens = []  # They were reasoning, or a call.
            if event.finish:
                self._finish(event.finish)
        return self._take_events()

    def body(self, usage: Usage, stored: bool) -> bytes:
        """The whole response, once the last event has been added."""
        self._fields["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return to_json(self._response(stored))

    def outputs(self) -> list[dict[str, Any]]:
        """The output items without logprobs, which a later turn does not need."""
        return [item.render([]) for item in self._done]

    def last_event(self, body: bytes) -> NamedEvent:
        return self._response_event(f"response.{self._fields['status']}", body)

    def failure_events(self, error: RequestError) -> list[NamedEvent]:
        details = {"code": _ERROR_CODES.get(error.kind, "server_error"), "message": str(error)}
        failure = {"status": "failed", "error": details, "output": self.outputs(), "store": False}
        return [self._response_event("response.failed", to_json(self._fields | failure))]

    def _response_event(self, name: str, body: bytes) -> NamedEvent:
        template = b'{"type":"%b","sequence_number":%d,"response":%b}'
        return NamedEvent(name, template % (name.encode(), self._sequence_number, body))

    def _response(self, stored: bool) -> dict[str, Any]:
        output = [item.render(self._logprobs(item.tokens)) for item in self._done]
        return self._fields | {"output": output, "store": stored}

    def _finish(self, finish: Finish) -> None:
        if finish is Finish.LENGTH:
            self._close_item("incomplete")
            details = {"reason": "max_output_tokens"}
            self._fields |= {"status": "incomplete", "incomplete_details": details}
            return
        self._close_item("completed")
        # Agents call again and again until they get a message or a call.
        if all(item.type == "reasoning" for item in self._done):
            self._open_item(Part("text", ""))
            self._close_item("completed")
        self._fields |= {"status": "completed", "completed_at": int(time.time())}

    def _open_item(self, first: Part) -> _Item:
        self._close_item("completed")
        item = self._open = _Item(first, len(self._done), self._turn)
        self._emit("response.output_item.added", output_index=item.index, item=item.render([]))
        if not item.callee:
            self._emit("response.content_part.added", **item.place, part=item.content([]))
        return item

    def _close_item(self, status: str) -> None:
        if (item := self._open) is None:
            return
        item.text, item.status, self._open = "".join(item.pieces), status, None
        item.pieces.clear()
        if item.type == "custom_tool_call":
            item.text = free_text_of(item.text)
            if self._stream:
                self._emit_delta(item, item.text)
        self._done.append(item)
        (prefix, field), tokens = _TEXT_EVENTS[item.type], item.tokens
        whole = {field: item.text} | item.logprobs(self._logprobs(tokens))
        name = {"name": item.callee.name} if item.callee else {}
        self._emit(f"{prefix}.done", **item.place, **whole, **name)
        if not item.callee:
            part = item.content(self._logprobs(tokens))
            self._emit("response.content_part.done", **item.place, part=part)
        rendered = item.render(self._logprobs(tokens))
        self._emit("response.output_item.done", output_index=item.index, item=rendered)

    def _add_with_logprobs(self, item: _Item, text: str) -> None:
        tokens, self._held_tokens = self._held_tokens, []
        item.tokens += tokens
        self._emit(item.delta_name, **item.place, delta=text, logprobs=self._logprobs(tokens))

    def _logprobs(self, tokens: Sequence[Token]) -> Iterator[dict[str, Any]]:
        """`to_json` writes a generator as an array, without holding all of its objects at once."""
        for token in tokens:
            top = [self._logprob(*entry) for entry in token.top]
            yield self._logprob(token.id, token.logprob) | {"top_logprobs": top}

    def _logprob(self, id: int, logprob: float | None) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(id)
        return {"token": self._tokenizer.display(id), "logprob": logprob, "bytes": list(data)}

    def _emit_delta(self, item: _Item, text: str) -> None:
        data = item.delta_template % (self._sequence_number, to_json(text))
        self._events.append(NamedEvent(item.delta_name, data))
        self._sequence_number += 1

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._stream:
            data = to_json({"type": name, "sequence_number": self._sequence_number} | fields)
            self._events.append(NamedEvent(name, data))
            self._sequence_number += 1

    def _take_events(self) -> list[NamedEvent]:
        events, self._events = self._events, []
        return events
