"""Long lists of tokens and events, kept as bytes.

As objects, a million listed tokens take over 100 MB, and each garbage collection walks them all
on the event loop. Packed, they take a sixth of that, and the collector never sees them.
"""

import abc
import marshal
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from shardline_router.core.reply import Event, Finish, Part, Token

T = TypeVar("T", Token, Event)

# A batch is packed when it has this many items, or when their costs add up to this.
_MAX_BATCH_ITEMS, _MAX_BATCH_COST = 128, 1500


class _PackedList(Sequence[T]):
    """A queue that keeps its newest batch as objects, so a reader that keeps up packs nothing."""

    def __init__(self) -> None:
        self._batches: deque[bytes] = deque()
        self._newest: list[T] = []  # not packed yet
        self._newest_cost = self._length = 0

    @abc.abstractmethod
    def _flatten(self, item: T) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def _restore(self, row: tuple[Any, ...]) -> T: ...

    def append(self, item: T) -> None:
        if len(self._newest) == _MAX_BATCH_ITEMS or self._newest_cost >= _MAX_BATCH_COST:
            self._pack()
        self._newest.append(item)
        self._newest_cost += item.cost
        self._length += 1

    def pop_batch(self) -> list[T]:
        """Removes and returns the oldest batch, which is small enough to render in one go."""
        if self._batches:
            batch = self._unpack(self._batches.popleft())
        else:
            batch, self._newest, self._newest_cost = self._newest, [], 0
        self._length -= len(batch)
        return batch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        for batch in self._batches:
            yield from self._unpack(batch)
        yield from self._newest

    def __getitem__(self, index: int) -> T:  # type: ignore[override]
        """Takes linear time, except in the newest batch."""
        position = range(self._length)[index]
        if (from_end := self._length - position) <= len(self._newest):
            return self._newest[-from_end]
        return next(islice(self, position, None))

    def _pack(self) -> None:
        self._batches.append(marshal.dumps(list(map(self._flatten, self._newest)), 2))
        self._newest, self._newest_cost = [], 0

    def _unpack(self, batch: bytes) -> list[T]:
        return list(map(self._restore, marshal.loads(batch)))


class TokenList(_PackedList[Token]):
    def _flatten(self, item: Token) -> tuple[Any, ...]:
        return _token_row(item)

    def _restore(self, row: tuple[Any, ...]) -> Token:
        return Token(*row)


class EventList(_PackedList[Event]):
    def __init__(self) -> None:
        super().__init__()
        self._prompts: dict[int, Sequence[Token]] = {}  # by choice, and already packed

    def _flatten(self, item: Event) -> tuple[Any, ...]:
        if item.prompt:
            self._prompts[item.choice] = item.prompt
        return (
            item.choice, item.text, item.token and _token_row(item.token), item.offset,
            bool(item.prompt), item.finish and item.finish.value,
            list(map(tuple, item.parts)), item.cost, item.rendered_bytes, item.stop_string,
            item.is_first,
        )  # fmt: skip

    def _restore(self, row: tuple[Any, ...]) -> Event:
        choice, text, token, offset, has_prompt, finish, parts, *rest = row
        return Event(
            choice, text, token and Token(*token), offset,
            self._prompts[choice] if has_prompt else (), finish and Finish(finish),
            parts and [Part(*part) for part in parts], *rest,
        )  # fmt: skip


def _token_row(token: Token) -> tuple[Any, ...]:
    return token.id, token.logprob, token.top, token.scalings
