"""Collects the text, reasoning and tool calls that a parser finds."""

from collections.abc import Callable

from shardline_router.core.reply import Part


class _TrimmedText:
    """Collects text, but holds back trailing white space, which is dropped before a delimiter."""

    def __init__(self) -> None:
        self.ready, self.held, self.after_delimiter = "", "", False

    def __call__(self, text: str) -> None:
        if self.after_delimiter:
            text = text.lstrip("\n")
            self.after_delimiter = not text
        if stripped := text.rstrip():
            self.ready, self.held = self.ready + self.held + stripped, ""
        self.held += text[len(stripped) :]

    def take(self) -> str:
        text, self.ready = self.ready, ""
        return text


class ReplyParts:
    """A parser adds to it through `text`, `reasoning`, `call` and `arguments`.

    Unless `parallel` is set, tool calls after the first are dropped.
    """

    def __init__(self, new_call_id: Callable[[], str], parallel: bool) -> None:
        self.text, self.reasoning = _TrimmedText(), _TrimmedText()
        self.reasoning.after_delimiter = True
        self.calls = 0
        self._new_id, self._parallel = new_call_id, parallel
        self._deltas: list[Part] = []

    def call(self, name: str) -> None:
        self.text.held, self.text.after_delimiter = "", True
        self.calls += 1
        if self._parallel or self.calls == 1:
            self._deltas.append(Part("tool_call", "", self.calls - 1, self._new_id(), name))

    def arguments(self, text: str) -> None:
        if not text or not (self._parallel or self.calls == 1):
            return
        if self._deltas:
            last = self._deltas[-1]
            self._deltas[-1] = last._replace(text=last.text + text)
        else:
            self._deltas.append(Part("tool_call", text, self.calls - 1))

    def take(self, last: bool) -> tuple[str, str, list[Part]]:
        """Removes and returns the text, reasoning and tool call deltas collected so far."""
        deltas, self._deltas = self._deltas, []
        rest = self.text.held if last and not self.calls else ""
        return self.text.take() + rest, self.reasoning.take(), deltas
