"""Where a parser puts what it finds."""

from collections.abc import Callable

from shardline_router.core.request import ToolCallDelta


class _Trimmed:
    """Text whose trailing white space waits, as it may only lead up to a mark."""

    def __init__(self) -> None:
        self.ready, self.held, self.after_mark = "", "", False

    def __call__(self, text: str) -> None:
        if self.after_mark:
            text = text.lstrip("\n")
            self.after_mark = not text
        if solid := text.rstrip():
            self.ready, self.held = self.ready + self.held + solid, ""
        self.held += text[len(solid) :]

    def take(self) -> str:
        text, self.ready = self.ready, ""
        return text


class Parts:
    def __init__(self, new_id: Callable[[], str], parallel: bool) -> None:
        self.text, self.reasoning = _Trimmed(), _Trimmed()
        self.reasoning.after_mark = True
        self.calls = 0
        self._new_id, self._parallel = new_id, parallel
        self._pieces: list[ToolCallDelta] = []

    def call(self, name: str) -> None:
        self.text.held, self.text.after_mark = "", True
        self.calls += 1
        if self._parallel or self.calls == 1:
            self._pieces.append(ToolCallDelta(self.calls - 1, "", self._new_id(), name))

    def arguments(self, text: str) -> None:
        if not text or not (self._parallel or self.calls == 1):
            return
        if self._pieces:
            last = self._pieces[-1]
            self._pieces[-1] = last._replace(arguments=last.arguments + text)
        else:
            self._pieces.append(ToolCallDelta(self.calls - 1, text))

    def take(self, last: bool) -> tuple[str, str, list[ToolCallDelta]]:
        """The text, reasoning and calls since the last time."""
        pieces, self._pieces = self._pieces, []
        rest = self.text.held if last and not self.calls else ""
        return self.text.take() + rest, self.reasoning.take(), pieces
