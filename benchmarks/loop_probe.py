"""Runs Shardline's command line, and notes in a file each time that the event loop stalls.

    python loop_probe.py FILE router ...

A stall is the CPU time of the whole process between two ticks of a timer. That counts a thread
that holds the GIL, but also one that does not, so it is an upper bound.
"""

import asyncio
import sys
import time
from pathlib import Path
from typing import Any

from shardline._cli import main
from shardline_router.server import Router

_TICK_SECONDS = 0.005

if __name__ == "__main__":
    stalls, plain_run = Path(sys.argv.pop(1)).open("a", buffering=1), Router.run  # noqa: SIM115

    def tick(last: float | None) -> None:
        now = time.process_time()
        if last and now - last > 2 * _TICK_SECONDS:
            print(now - last, file=stalls)
        asyncio.get_running_loop().call_later(_TICK_SECONDS, tick, now)

    async def run(*args: Any) -> None:
        tick(None)
        await plain_run(*args)

    Router.run = run
    main()
