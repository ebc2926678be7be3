"""Collects the text, reasoning and tool calls that a parser finds, in their order."""

from collections.abc import Callable

from shardline_router.core.reply import Part, PartKind


class ReplyParts:
    """A parser adds to it through `text`, `reasoning`, `call` and `arguments`.

    White space next to a mark belongs to the mark, and is dropped. Unless `parallel` is set, so
    are the tool calls after the first.
    """

    def __init__(self, new_call_id: Callable[[], str], parallel: bool) -> None:
        self.num_calls = 0
        self.kind: PartKind = "text"  # what the parser is reading now
        self._new_id, self._parallel = new_call_id, parallel
        self._deltas: list[Part] = []
        self._held = ""  # white space that a mark may follow
        self._after_mark = False

    def mark(self, kind: PartKind = "text") -> None:
        """Notes that the parser has passed a mark, and which kind of part follows it."""
        self.kind, self._held, self._after_mark = kind, "", True

    def text(self, text: str) -> None:
        """Adds to the answer, or to the reasoning if the last mark opened that."""
        if self._after_mark:
            text = text.lstrip("\n")
            self._after_mark = not text
        if stripped := text.rstrip():
            self._add(
                Part("reasoning" if self.kind == "reasoning" else "text", self._held + stripped)
            )
            self._held = ""
        self._held += text[len(stripped) :]

    def call(self, name: str) -> None:
        self.mark("tool_call")
        self.num_calls += 1
        if self._parallel or self.num_calls == 1:
            self._add(Part("tool_call", "", self.num_calls - 1, self._new_id(), name))

    def arguments(self, text: str) -> None:
        if text and (self._parallel or self.num_calls == 1):
            self._add(Part("tool_call", text, self.num_calls - 1))

    def take(self, last: bool) -> list[Part]:
        """Removes and returns the deltas collected so far."""
        if last and self._held and self.kind == "text" and not self.num_calls:
            self._add(Part("text", self._held))
        deltas, self._deltas = self._deltas, []
        return deltas

    def _add(self, delta: Part) -> None:
        if self._deltas and delta.continues(last := self._deltas[-1]):
            self._deltas[-1] = last._replace(text=last.text + delta.text)
        else:
            self._deltas.append(delta)
