"""On PYTHONPATH, lets a test count the live Python allocations of a router or a shard.

On SIGUSR1 the process collects its garbage. It writes the number of objects that this found, and
the count, to $PROBE_FOLDER/<its pid>.
"""

import gc
import os
import signal
import sys
from pathlib import Path

ROLES = {"router", "shard"}


def report(*_):
    garbage = gc.collect()
    path = Path(os.environ["PROBE_FOLDER"], str(os.getpid()))
    unfinished = path.with_suffix(".new")
    unfinished.write_text(f"{garbage} {sys.getallocatedblocks()}")
    unfinished.replace(path)


if "PROBE_FOLDER" in os.environ and ROLES.intersection(sys.orig_argv):
    signal.signal(signal.SIGUSR1, report)
