"""The progress of one Restore, which several threads carry out and another awaits."""

import contextlib
import threading
from collections.abc import Iterator


class Restore:
    def __init__(self) -> None:
        self.restored = bytearray()  # as in RestoreResult
        self.has_ended = False
        self._num_writers = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def writing(self) -> Iterator[bool]:
        """Says whether the `with` body may write to the device. If so, `end` waits for it."""
        with self._changed:
            may_write = not self.has_ended
            self._num_writers += may_write
        try:
            yield may_write
        finally:
            with self._changed:
                self._num_writers -= may_write
                if self.has_ended:
                    self._changed.notify_all()

    def end(self) -> None:
        """No block is written once this has returned. It never waits for the disk."""
        with self._changed:
            self.has_ended = True
            self._changed.notify_all()
        self.wait()

    def wait(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self.has_ended and not self._num_writers)
            return bytes(self.restored)
