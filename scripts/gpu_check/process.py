"""Runs a step's command under a time limit, and shows its output as it comes."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from gpu_check.environment import ROOT

_GRACE_SECONDS = 15  # for pytest to write its results after an interrupt


def run(
    command: list[str], variables: Mapping[str, str], seconds: float, log: Path
) -> tuple[int | None, str]:
    """Returns the exit status, or None if time ran out, and the output, which `log` also gets."""
    process = subprocess.Popen(
        command, cwd=ROOT, env=variables, start_new_session=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    assert process.stdout
    output, pipe = bytearray(), process.stdout.fileno()

    def relay(limit: float) -> bool:
        """Returns whether the process ended. Its children may hold the pipe open for longer."""
        deadline = time.monotonic() + limit
        while time.monotonic() < deadline:
            ended = process.poll() is not None
            if select.select([pipe], [], [], 0.2)[0] and (data := os.read(pipe, 1 << 16)):
                output.extend(data)
                for stream in (sys.stdout.buffer, file):
                    stream.write(data)
                    stream.flush()
            elif ended:
                return True
            else:
                time.sleep(0.02)
        return False

    with process, log.open("ab") as file:
        in_time = False
        try:
            in_time = relay(seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                if not in_time:
                    os.killpg(process.pid, signal.SIGINT)
                    relay(_GRACE_SECONDS)
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode if in_time else None, output.decode(errors="replace")
