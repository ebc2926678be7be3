"""A child's line to the launcher: one JSON object a line, over an inherited socket."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable
from typing import Any


class Parent:
    def __init__(self, fd: int, heartbeat: float | None = None) -> None:
        self.on_stop: Callable[[str], object] = lambda reason: os._exit(1)
        self._socket = socket.socket(fileno=fd)
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()
        if heartbeat:
            threading.Thread(target=self._beat, args=(heartbeat,), daemon=True).start()

    def send(self, event: str, **details: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(json.dumps({"event": event} | details).encode() + b"\n")

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for line in self._socket.makefile():
                self.on_stop(json.loads(line))
        os._exit(1)  # the launcher was killed; leave no orphan

    def _beat(self, interval: float) -> None:
        while not threading.Event().wait(interval):
            self.send("alive")
