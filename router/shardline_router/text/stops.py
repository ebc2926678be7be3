from collections.abc import Sequence


class StopStrings:
    """Passes text through, holding back only an end that may yet become a stop string."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops, self._include = stops, include
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self._sent = 0  # of the held text: a stop string that is kept need not wait

    def push(self, text: str) -> tuple[str, bool]:
        """Gives the text that can be sent, and whether a stop string ended it."""
        text, sent, self._held = self._held + text, self._sent, ""
        # The first to be complete wins, so the result does not depend on where tokens end.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            return text[sent : end if self._include else start], True
        cut = next((at for at in range(len(text)) if self._may_start(text, at)), len(text))
        self._held = text[cut:]
        if self._include:
            self._sent = len(self._held)
            return text[sent:], False
        return text[:cut], False

    def _may_start(self, text: str, at: int) -> bool:
        """A position that fails this is sent, so no character is ever tried twice in vain."""
        return text[at] in self._first_characters and any(
            stop.startswith(text[at:]) for stop in self._stops
        )

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self._include else held


def overlap_start(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that `stop` begins with."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
