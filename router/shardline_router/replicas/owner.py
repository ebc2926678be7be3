"""What running a sequence needs from whoever asked for it."""

from collections.abc import Collection
from typing import Protocol

from shardline_router.adapters.adapter_set import AdapterSet
from shardline_router.core.errors import RequestError
from shardline_router.core.reply import Token
from shardline_router.core.request import Request
from shardline_router.scheduling.sequence import Sequence


class SequenceOwner(Protocol):
    """The `owner` of a sequence. In the server it is a `Generation`. The profiler, which needs no
    text and has no call, uses a simpler one."""

    sequence: Sequence
    request: Request
    seed: int
    adapter_set: AdapterSet
    ended: bool

    @property
    def stop_ids(self) -> Collection[int]: ...

    @property
    def traced(self) -> bool: ...

    def receive(self, position: int, token: Token) -> None:
        """Takes each output once, in order, and sets `ended` at the reply's last token."""

    def fail(self, error: RequestError) -> None:
        """Sets `ended`, and takes the sequence out of its scheduler."""
