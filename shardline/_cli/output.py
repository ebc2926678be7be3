"""Writes to standard output and standard error without ever waiting for their reader."""

import contextlib
import os
import select
import threading
from collections import deque

MAX_QUEUED_BYTES = 1 << 20
_FLUSH_SECONDS = 1


class Output:
    """Writes lines on a thread. While its queue is full, new lines are dropped and counted."""

    def __init__(self, fd: int) -> None:
        self.dropped = 0
        self._fd = fd
        self._lines: deque[bytes] = deque()
        self._queued_bytes = 0  # counts a line until it has been written
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def write(self, text: str, droppable: bool = True) -> bool:
        """Never blocks. Returns whether the line was queued."""
        line = text.encode(errors="backslashreplace") + b"\n"
        with self._changed:
            if droppable and self._queued_bytes > MAX_QUEUED_BYTES:
                self.dropped += 1
                return False
            self._lines.append(line)
            self._queued_bytes += len(line)
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="output", daemon=True)
                self._thread.start()
        return True

    def flush(self) -> None:
        """Waits until everything is written, for at most `_FLUSH_SECONDS`."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queued_bytes, _FLUSH_SECONDS)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                data = self._lines.popleft()
                # Up to this size, a write to a pipe never mixes with another process's.
                while self._lines and len(data) + len(self._lines[0]) <= select.PIPE_BUF:
                    data += self._lines.popleft()
            size = len(data)
            with contextlib.suppress(OSError):  # a closed pipe, or a full disk
                while data:
                    select.select([], [self._fd], [])  # the descriptor may be non-blocking
                    data = data[os.write(self._fd, data) :]
            with self._changed:
                self.dropped += data.count(b"\n")
                self._queued_bytes -= size
                self._changed.notify_all()


stdout, stderr = Output(1), Output(2)
