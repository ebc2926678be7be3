"""Runs Shardline's command line, and logs each stall of the event loop to a file.

    python loop_probe.py FILE router ...

Each line has two upper bounds on the CPU time for which the loop was blocked between two ticks of
a timer. One is the whole process's CPU time, which also counts threads that ran beside the loop
without the GIL. The other is the time that passed, which also counts waiting for a busy core.
"""

import asyncio
import sys
import time
from pathlib import Path
from typing import Any

from shardline._cli import main
from shardline_router.serving.server import Router

_TICK_SECONDS = 0.005

if __name__ == "__main__":
    stalls, plain_run = Path(sys.argv.pop(1)).open("a", buffering=1), Router.run  # noqa: SIM115

    def tick(last: tuple[float, float] | None) -> None:
        cpu, wall = time.process_time(), time.monotonic()
        if last and cpu - last[0] > 2 * _TICK_SECONDS:
            print(cpu - last[0], wall - last[1], file=stalls)
        asyncio.get_running_loop().call_later(_TICK_SECONDS, tick, (cpu, wall))

    async def run(*args: Any) -> None:
        tick(None)
        await plain_run(*args)

    Router.run = run
    main()
