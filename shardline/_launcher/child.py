"""The launcher's handle on a router or shard process. parent.py is the other end."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping
from typing import Any, Self

HEALTHY_SECONDS = 60  # an idle process that lasts this long counts as having made progress
STOP_SECONDS = 5
_MAX_MESSAGE_BYTES = 1 << 30  # a router lists all its adapters in one message
_KILL_SECONDS = 60  # a process that waits for a dead disk or driver can outlast SIGKILL


def command_line(command: str, flags: Mapping[str, object]) -> list[str]:
    given = [
        f"--{name.replace('_', '-')}" + ("" if item is True else f"={item}")
        for name, value in flags.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None and item is not False
    ]
    # -P: a folder named like one of our packages in the working directory must not be imported.
    return [sys.executable, "-P", "-m", "shardline", command, *given]


def restart_delay(failures: int) -> float:
    """The seconds to wait after this many failures in a row."""
    return min(0.25 * ((1 << min(failures - 1, 7)) - 1), 30)


class Child:
    """A process, and the socket on which it sends events and heartbeats to the launcher."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._cause: str | None = None
        self.error: str | None = None  # the reason that the process itself gave for exiting

    @classmethod
    async def start(
        cls, command: str, flags: Mapping[str, object], environment: Mapping[str, str] | None = None
    ) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *command_line(command, {**flags, "parent_fd": theirs.fileno()}),
                stdin=asyncio.subprocess.DEVNULL,
                env={**os.environ, **(environment or {})},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C reaches only the launcher
            )
        return cls(process, *await asyncio.open_connection(sock=ours, limit=_MAX_MESSAGE_BYTES))

    async def receive(self) -> dict[str, Any] | None:
        """Returns the next message, or None once the process has closed its socket."""
        with contextlib.suppress(OSError, ValueError):
            message: dict[str, Any] = json.loads(await self._reader.readline())
            if message["event"] == "error":
                self.error = self.error or message["message"]
            return message
        return None

    def send(self, event: str, **details: Any) -> None:
        self._writer.write(json.dumps({"event": event} | details, default=str).encode() + b"\n")

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(number)

    def kill(self, cause: str) -> None:
        """`cause` is what `end` will report, such as "hung"."""
        self._cause = self._cause or cause
        self.signal(signal.SIGKILL)

    async def end(self, grace: float = 0) -> str:
        """Waits for the process, and kills it after `grace` seconds. Returns how it ended."""
        try:
            await asyncio.wait_for(self._process.wait(), grace)
        except TimeoutError:
            self.signal(signal.SIGKILL)
        finally:
            self._writer.close()
        try:
            status = await asyncio.wait_for(self._process.wait(), _KILL_SECONDS)
        except TimeoutError:
            return f"was still there {_KILL_SECONDS} s after SIGKILL"
        if self._cause or self.error:
            return self._cause or f"exited: {self.error}"
        if status >= 0:
            return f"exited with status {status}"
        hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-status).name}{hint}"

    @property
    def succeeded(self) -> bool:
        return self._process.returncode == 0
