"""Finds stop strings in text that arrives a little at a time."""

from collections.abc import Sequence


class StopStrings:
    """Passes text through, holding back only a suffix that may still become a stop string."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops, self._include = stops, include
        self._first_characters = {stop[0] for stop in stops}
        self.matched: str | None = None
        self._held = ""
        self._sent = 0  # characters of `_held` already sent; with `include`, nothing has to wait

    def push(self, text: str) -> tuple[str, bool]:
        """Returns the text that can be sent, and whether a stop string ended it."""
        text, sent, self._held = self._held + text, self._sent, ""
        # The first to be complete wins, so the result does not depend on where tokens end.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched = text[start:end]
            return text[sent : end if self._include else start], True
        cut = next((at for at in range(len(text)) if self._may_start(text, at)), len(text))
        self._held = text[cut:]
        if self._include:
            self._sent = len(self._held)
            return text[sent:], False
        return text[:cut], False

    def _may_start(self, text: str, at: int) -> bool:
        """Whether a stop string may start here. A position that fails is never tried again."""
        return text[at] in self._first_characters and any(
            stop.startswith(text[at:]) for stop in self._stops
        )

    def flush(self) -> str:
        """Returns the text that was held back, for a reply that ends without a stop string."""
        held, self._held, self._sent = self._held, "", 0
        return "" if self._include else held


def overlap_start(text: str, stop: str) -> int:
    """Returns where the longest suffix of `text` starts that is also a prefix of `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
