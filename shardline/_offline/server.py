"""Runs a `shardline serve` that belongs to this process. _cli/private.py is the other end."""

import codecs
import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import termios
import threading
import tty
import weakref
from collections.abc import Mapping
from typing import Self

from shardline._errors import CommandError
from shardline._launcher.child import command_line

_STOP_SECONDS = 20
_links: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class PrivateServer:
    """Listens on free loopback ports, and exits when this process does, however that ends.

    It is ready once the constructor returns. That raises CommandError, with the server's reason.
    """

    def __init__(self, flags: Mapping[str, object], for_throughput: bool = True) -> None:
        """`flags` are as in a config file. Without `for_throughput`, the server has the defaults
        of `serve`, and so no API key."""
        self.key = secrets.token_urlsafe(32) if for_throughput else ""
        self.url = self.grpc_address = self._error = ""
        self._owner, self._settled = os.getpid(), threading.Event()
        self._link, theirs = socket.socketpair()
        _links.add(self._link)
        environment = {"LOG_LEVEL": "warn", **os.environ, "SHARDLINE_API_KEY": self.key}
        own = {"flags": json.dumps(flags, default=str), "for_throughput": for_throughput}
        with theirs, contextlib.ExitStack() as stack:
            stderr = None
            if sys.stderr is not sys.__stderr__:  # as in a notebook
                stack.callback(os.close, stderr := _terminal_for_stderr())
                environment |= {"TERM": "dumb", "TTY_COMPATIBLE": "0"}  # It has no cursor to move.
            self._process = subprocess.Popen(
                command_line("private-serve", own | {"parent_fd": theirs.fileno()}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C stops a call, and not the server
            )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        try:
            self._listener.start()
            self._settled.wait()
            if not self.url:
                raise CommandError(self._cause())
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        """Raises CommandError if the server has ended."""
        if not self._listener.is_alive():
            raise CommandError(f"the server has stopped: {self._cause()}")

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        try:
            if self.url:
                self._process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_STOP_SECONDS)
        finally:
            self._process.kill()  # Its router and shards exit when it does.
            self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _listen(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._link, self._link.makefile() as lines:
            for message in map(json.loads, lines):
                if message["event"] == "serving":
                    self.url, self.grpc_address = f"http://{message['http']}", message["grpc"]
                    self._settled.set()
                elif message["event"] == "error":
                    self._error = message["message"]
        self._settled.set()

    def _cause(self) -> str:
        status = self._process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return self._error or f"`shardline serve` {how}"


def _terminal_for_stderr() -> int:
    """Returns a terminal whose output goes to `sys.stderr`. A pipe would get no download bars."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, (24, 100))

    def relay() -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with contextlib.suppress(OSError):  # Linux's way to say that the server has exited
            while data := os.read(ours, 4096):
                with contextlib.suppress(Exception):  # The server must never wait for its reader.
                    print(decoder.decode(data), end="", file=sys.stderr, flush=True)
        os.close(ours)

    threading.Thread(target=relay, daemon=True).start()
    return theirs


def _drop_links() -> None:
    """A forked copy of a link, as in multiprocessing, would keep its server alive."""
    for link in _links:
        if link.fileno() >= 0:
            os.close(link.detach())


os.register_at_fork(after_in_child=_drop_links)
