"""Keeps recent responses in memory, for `previous_response_id` and the routes that read them."""

import secrets
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter

from shardline_router.api.responses.items import ID_PREFIXES
from shardline_router.core.errors import ErrorKind, RequestError, excerpt, invalid
from shardline_router.core.limits import MAX_MESSAGES

_PREFIX = "resp_"
_INDEX_DIGITS = 6
# What Python's objects add to the JSON.
_BYTES_PER_RESPONSE, _BYTES_PER_ITEM = 600, 64
_USED = attrgetter("used")


def new_response_id() -> str:
    """The id is all that protects a response from its key's other users, so it is random."""
    return _PREFIX + secrets.token_hex(16)


def item_id(kind: str, response_id: str, index: int) -> str:
    """An item's id says where it is stored, so that a reference needs no second table."""
    return f"{ID_PREFIXES[kind]}_{response_id.removeprefix(_PREFIX)}{index:0{_INDEX_DIGITS}}"


def locate(item_id: str) -> tuple[str, int] | None:
    """The response's id and the item's index, unless `item_id` could not have made this id."""
    tail = item_id.partition("_")[2]
    token, index = tail[:-_INDEX_DIGITS], tail[-_INDEX_DIGITS:]
    return (_PREFIX + token, int(index)) if index.isascii() and index.isdigit() else None


@dataclass(slots=True)
class StoredResponse:
    """One turn, as JSON. It only names the turn before it, so a chain's memory grows linearly."""

    id: str
    previous_id: str | None
    body: bytes
    items: list[bytes]  # its own input, and then its output
    num_inputs: int
    size: int = 0
    deleted: bool = False

    def __post_init__(self) -> None:
        overhead = _BYTES_PER_RESPONSE + _BYTES_PER_ITEM * len(self.items)
        self.size = overhead + len(self.body) + sum(map(len, self.items))


class ResponseStore:
    """One tenant's responses. It evicts the least recently used. Use it only from the event loop.

    A response counts as used after every one that continues it. So a chain is evicted from its
    end, and eviction never leaves a response without its history.
    """

    def __init__(self, capacity: int, sharing: "Collection[ResponseStore]" = ()) -> None:
        """`sharing` is a live view of the stores that divide the capacity among them."""
        self.capacity, self.used, self._sharing = capacity, 0, sharing
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()  # next to evict first

    def chain(self, id: str, field: str) -> list[StoredResponse]:
        """Returns the response and those that it continues, oldest first, and marks them used."""
        chain = [self._get(id, field)]
        while previous_id := chain[-1].previous_id:
            if previous_id not in self._responses:
                reason = f"continues {previous_id}, which was deleted; send the history as `input`"
                raise RequestError(ErrorKind.NOT_FOUND, reason, field)
            chain.append(self._responses[previous_id])
        self._mark_used(chain[0])
        return chain[::-1]

    def history(self, previous_id: str | None) -> list[StoredResponse]:
        """The chain that a new response continues."""
        chain = self.chain(previous_id, "previous_response_id") if previous_id else []
        if len(chain) >= MAX_MESSAGES:
            raise invalid("previous_response_id", f"may chain at most {MAX_MESSAGES} responses")
        return chain

    def items(self, ids: Sequence[str], field: str) -> dict[str, bytes]:
        """Looks up items by id, and marks their responses used."""
        found, owners = {}, {}
        for id in ids:
            response_id, index = locate(id) or ("", 0)
            response = self._responses.get(response_id)
            if response is None or index >= len(response.items):
                raise self._not_found(id, field)
            found[id], owners[response_id] = response.items[index], response
        self._mark_used(*owners.values())
        return found

    def read(self, id: str, field: str) -> bytes:
        response = self._get(id, field)
        self._mark_used(response)
        return response.body

    def add(self, response: StoredResponse, history: Sequence[StoredResponse]) -> bool:
        """Returns False, and evicts nothing, if the whole chain cannot fit.

        Any of the history that was evicted while the response was generated is stored again.
        Room comes from whichever store is the largest, so one within an equal share loses nothing.
        """
        chain = [one for one in (response, *reversed(history)) if not one.deleted]
        size = sum(one.size for one in chain)
        others = [store for store in self._sharing if store is not self]
        if size + sum(min(store.used, size) for store in others) > self.capacity:
            return False
        for one in chain:
            if one.id not in self._responses:
                self._responses[one.id] = one
                self.used += one.size
            self._responses.move_to_end(one.id)
        stores = [self, *others]
        while sum(map(_USED, stores)) > self.capacity:
            largest = max(stores, key=_USED)
            largest.used -= largest._responses.popitem(last=False)[1].size
        return True

    def delete(self, id: str, field: str) -> None:
        response = self._get(id, field)
        response.deleted = True
        self.used -= self._responses.pop(id).size

    def _get(self, id: str, field: str) -> StoredResponse:
        if (response := self._responses.get(id)) is None:
            raise self._not_found(id, field)
        return response

    def _mark_used(self, *responses: StoredResponse) -> None:
        """Marks their histories too, visiting each response once."""
        oldest_first: dict[str, None] = {}
        for response in responses:
            id, unseen = response.id, []
            while id in self._responses and id not in oldest_first:
                unseen.append(id)
                id = self._responses[id].previous_id or ""
            oldest_first |= dict.fromkeys(reversed(unseen))
        for id in reversed(oldest_first):
            self._responses.move_to_end(id)

    def _not_found(self, id: str, field: str) -> RequestError:
        return RequestError(
            ErrorKind.NOT_FOUND,
            f"names {excerpt(id)}, which is not stored. This server keeps only the most recently "
            f"used {self.capacity >> 20} MiB of responses (--response-store-mb), until it "
            "restarts; send the history as `input`",
            field,
        )


class TenantStores:
    """Gives each tenant a store of its own. Together they stay within `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._stores: dict[str, ResponseStore] = {}

    def of(self, name: str) -> ResponseStore:
        if name not in self._stores:
            self._stores[name] = ResponseStore(self._capacity, self._stores.values())
        return self._stores[name]

    def keep_only(self, names: set[str]) -> None:
        for name in self._stores.keys() - names:
            del self._stores[name]
