"""A child's connection to the launcher: JSON lines over an inherited socket."""

import contextlib
import itertools
import json
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

_SEND_ERROR_SECONDS = 5


class Parent:
    """Sends events and heartbeats to the launcher, and exits this process if the launcher dies.

    `send` never blocks. A thread writes to the socket, which fills up while the launcher is
    suspended. `on_stop` is called on another thread when the launcher asks this process to stop,
    and `on_failure` when it has given up a model's shards.
    """

    def __init__(self, fd: int, heartbeat_timeout: float) -> None:
        self.on_stop: Callable[[str], object] = lambda reason: os._exit(1)
        self.on_failure: Callable[[dict[str, Any]], object] = lambda message: None
        self._questions: dict[int, Future[dict[str, Any]]] = {}
        self._numbers = itertools.count()
        self._socket = socket.socket(fileno=fd)
        self._outbox: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._error_sent = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._write, args=(heartbeat_timeout / 4,), daemon=True).start()

    def send(self, event: str, **details: Any) -> None:
        self._outbox.put({"event": event} | details)

    def ask(self, event: str, **details: Any) -> Future[dict[str, Any]]:
        """Sends an event that the launcher answers."""
        answer = self._questions[number := next(self._numbers)] = Future()
        answer.set_running_or_notify_cancel()
        self.send(event, question=number, **details)
        return answer

    def send_error(self, message: str, is_stuck: bool = False) -> None:
        """Says why this process is about to exit, and waits until that is written."""
        self.send("error", message=message, is_stuck=is_stuck)
        self._error_sent.wait(_SEND_ERROR_SECONDS)

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for line in self._socket.makefile():
                message = json.loads(line)
                if message["event"] == "answer":
                    self._questions.pop(message["question"]).set_result(message)
                elif message["event"] == "failed":
                    self.on_failure(message)
                else:
                    self.on_stop(message["reason"])
        os._exit(1)  # the launcher was killed; leave no orphan

    def _write(self, heartbeat_interval: float) -> None:
        while True:
            try:
                message = self._outbox.get(timeout=heartbeat_interval)
            except Empty:
                message = {"event": "alive"}
            with contextlib.suppress(OSError):
                self._socket.sendall(json.dumps(message).encode() + b"\n")
            if message["event"] == "error":
                self._error_sent.set()
