from collections.abc import Sequence


class StopStrings:
    """Passes text through, holding back only an end that may yet become a stop string."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops, self._include = stops, include
        self._held = ""

    def push(self, text: str) -> tuple[str, bool]:
        """Gives the text that can be sent, and whether a stop string ended it."""
        text, self._held = self._held + text, ""
        # The first to be complete wins, so the result does not depend on where tokens end.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            return text[: end if self._include else start], True
        cut = min((_overlap_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut], False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _overlap_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
