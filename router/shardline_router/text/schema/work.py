"""What the steps of the rewrite share: its errors, and the limit on its work."""

from typing import Any, TypeAlias

from shardline_router.core.errors import RequestError, invalid

Node: TypeAlias = dict[str, Any]
Schema: TypeAlias = Node | bool

MAX_STEPS = 400_000
_FREE_STEPS, _GROWTH = 20_000, 32
_CHARACTERS_PER_STEP = 16


class UnsupportedError(Exception):
    """No rewrite can enforce a keyword. Whoever catches this knows its place in the schema."""


def refusal(place: str, reason: str) -> RequestError:
    return invalid("constraint", f"cannot be enforced at {place[-300:]}: {reason}")


def below(place: str, *keys: str | int) -> str:
    """Extends a JSON pointer, for error messages."""
    escaped = (str(key)[:80].replace("~", "~0").replace("/", "~1") for key in keys)
    return "/".join([place, *escaped])


class Work:
    """Keeps the rewrite linear in the schema's size, and puts a ceiling on it.

    Multiplying out unions and intersections can take exponential time. So reading the schema earns
    steps, and all other work spends them. A step is one sub-schema, or a few characters of it.
    """

    def __init__(self) -> None:
        self._spent, self._allowed = 0, _FREE_STEPS

    def read(self, characters: int) -> None:
        self._allowed += _GROWTH * (1 + characters // _CHARACTERS_PER_STEP)
        self.spend(characters=characters)

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        self._spent += steps + characters // _CHARACTERS_PER_STEP
        if self._spent > min(self._allowed, MAX_STEPS):
            raise invalid(
                "constraint",
                "makes too long a grammar; use a smaller schema, or combine fewer unions, "
                "conditions and `allOf`s in it",
            )
