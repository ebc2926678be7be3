"""Turns a reply's deltas into the events that start, fill and stop Anthropic's content blocks."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pydantic_core import to_json

from shardline_router.api.http.response import NamedEvent
from shardline_router.api.messages import render
from shardline_router.api.messages.signatures import new_signature
from shardline_router.core.reply import Event, Part

# For each kind of part: the type of its deltas, and the field that has their text.
_DELTAS = {
    "text": (b"text_delta", b"text"),
    "reasoning": (b"thinking_delta", b"thinking"),
    "tool_call": (b"input_json_delta", b"partial_json"),
}
_DELTA_START = b'{"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":'


def named(type: str, **fields: Any) -> NamedEvent:
    return NamedEvent(type, {"type": type, **fields})


class BlockEncoder:
    """Encodes one reply. Its blocks add up to those that `render.block` gives for the whole parts.

    Clients raise an error on a tool's input that is not JSON, so an input is held until its block
    ends, unless the tool is among `eager_tools`. Omitted thinking is held for the signature.
    Meanwhile the deltas are empty, which shows the client that the reply is advancing.
    """

    def __init__(self, omit_thinking: bool, eager_tools: Collection[str]) -> None:
        self._omit_thinking, self._eager_tools = omit_thinking, eager_tools
        self._index = -1
        self._open: Part | None = None  # the first delta of the block that has not stopped yet
        self._held: list[str] | None = None  # None if the open block's text is sent as it comes
        self._delta_start = b""  # The block's deltas differ only in the text that follows this.

    def encode_all(self, events: Iterable[Event]) -> list[NamedEvent]:
        encoded: list[NamedEvent] = []
        for event in events:
            for delta in event.deltas:
                if not delta.continues(self._open):
                    encoded += self._stop()
                    encoded.append(self._start(delta))
                if self._held is None:
                    encoded.append(self._delta(delta.text))
                else:
                    self._held.append(delta.text)
                    encoded.append(self._delta(""))
            if event.finish:
                encoded += self._stop()
        return encoded

    def _start(self, delta: Part) -> NamedEvent:
        self._index += 1
        self._open = delta
        self._delta_start = _DELTA_START % (self._index, *_DELTAS[delta.kind])
        block = render.block(delta._replace(text=""), self._omit_thinking)
        if block["type"] == "thinking":
            block["signature"] = ""
            self._held = [] if self._omit_thinking else None
        else:
            self._held = None if delta.kind == "text" or delta.name in self._eager_tools else []
        return named("content_block_start", index=self._index, content_block=block)

    def _delta(self, text: str) -> NamedEvent:
        return NamedEvent("content_block_delta", self._delta_start + to_json(text) + b"}}")

    def _stop(self) -> Iterator[NamedEvent]:
        if self._open is None:
            return
        held = "".join(self._held or ())
        if self._open.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": new_signature(held)}
            yield named("content_block_delta", index=self._index, delta=signature)
        elif self._held is not None:
            yield self._delta(render.encoded(render.tool_input(held)).decode())
        yield named("content_block_stop", index=self._index)
