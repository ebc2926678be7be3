"""On PYTHONPATH, makes shards misbehave on requests with certain seeds.

`Server.serve(..., faults=True)` turns it on. In a step that has a request with the seed:

    KILL       the shard is killed
    RAISE      the step raises an exception
    HANG_ONCE  the step hangs, unless the file $FAULT_MARKER shows that one has hung before
    SLOW       the step takes 0.25 s longer
    LONG_STEP  the step keeps computing for 5 s
"""

import os
import signal
import sys
import time
from pathlib import Path

# Far apart, as a request's further choices take the seeds that follow its own.
KILL, HANG_ONCE, SLOW, LONG_STEP, RAISE = range(666_000, 671_000, 1000)

if "shard" in sys.orig_argv:
    from shardline_proto import link
    from shardline_shard.runner.base import Pass
    from shardline_shard.runner.host import HostRunner

    link.PROTOCOL_VERSION += int(os.environ.get("FAULT_PROTOCOL", 0))
    original_submit = HostRunner.submit

    def submit(self, message, *masks):
        result = original_submit(self, message, *masks)
        seeds = set(self.slots.settings["seed"][list(message.chunks[::4])].tolist())
        if KILL in seeds:
            os.kill(os.getpid(), signal.SIGKILL)
        if RAISE in seeds:
            raise ArithmeticError("an injected fault")
        if HANG_ONCE in seeds and not (marker := Path(os.environ["FAULT_MARKER"])).exists():
            marker.touch()
            time.sleep(1000)
        if SLOW in seeds:
            time.sleep(0.25)
        # Slow steps make speculation worthwhile on a tiny model. The draft model's runner, which
        # has at most MAX_DRAFT_SLOTS slots, stays fast.
        if len(self.slots.settings) > link.MAX_DRAFT_SLOTS:
            time.sleep(float(os.environ.get("FAULT_STEP_SECONDS", 0)))
        end = time.monotonic() + 5
        while LONG_STEP in seeds and time.monotonic() < end:
            self._replay_head[Pass.PLAIN](1)
            time.sleep(0.05)
        return result

    HostRunner.submit = submit

    if "--rank=1" in sys.orig_argv and os.environ.get("FAULT_SAMPLING_KERNEL"):
        from shardline_shard.ops.cuda.kernels import sample

        sample.sample = lambda *args: None
    if os.environ.get("FAULT_SAMPLING_KERNEL"):
        from shardline_shard import ops

        # `auto` then finds the interpreter, as it would a GPU.
        original_choose = ops.choose
        ops.choose = lambda _, *rest: original_choose("cuda", *rest)
