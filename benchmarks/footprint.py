"""Start-up time, memory and idle CPU of SmolLM2-360M, for docs/performance.md. Linux only."""

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from shardline import Client, _hub
from shardline._cli.flags import DEFAULT_MODEL

SHARDLINE = [sys.executable, "-m", "shardline"]
KV_BYTES_PER_TOKEN = 32 * 2 * 5 * 64 * 2
PORT, GRPC_PORT = 3917, 3918


def megabytes(process: psutil.Process, field: str = "VmRSS") -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


@contextlib.contextmanager
def serving(*flags: str) -> Iterator[tuple[Client, list[psutil.Process]]]:
    """Yields a client, and the processes: the launcher, the router, then the shards."""
    start = time.monotonic()
    command = [*SHARDLINE, "serve", f"--port={PORT}", f"--grpc-port={GRPC_PORT}", *flags]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as serve:
        try:
            if not any(line.startswith(b"Serving") for line in serve.stdout):
                sys.exit("the server did not start")
            print(f"{' '.join(flags)}: ready in {time.monotonic() - start:.1f} s")
            with Client(f"127.0.0.1:{GRPC_PORT}") as client:
                yield client, [serve, *sorted(serve.children(), key=lambda p: p.cmdline()[4])]
        finally:
            serve.terminate()


def under_load() -> None:
    with serving("--quantize=int4", "--weight-cache-gb=0") as (client, processes):
        command = [
            *SHARDLINE,
            "bench",
            f"--url=127.0.0.1:{PORT}",
            "--workloads=chat16",
            "--turns=1",
        ]
        bench = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        peaks, kv = [0.0] * 3, 0.0
        while bench.poll() is None:
            peaks = [max(peak, megabytes(p)) for peak, p in zip(peaks, processes, strict=True)]
            kv = max(kv, client.info().load.kv_tokens_in_use * KV_BYTES_PER_TOKEN / 1e6)
            time.sleep(0.2)
        print("  peak resident MB: launcher {:.0f}, router {:.0f}, shard {:.0f}".format(*peaks))
        print(f"  router and shard, less {kv:.0f} MB of KV in use: {sum(peaks[1:]) - kv:.0f} MB")
        before = sum(sum(p.cpu_times()[:2]) for p in processes)
        time.sleep(30)
        used = sum(sum(p.cpu_times()[:2]) for p in processes) - before
        print(f"  idle, all three: {used / 30:.2%} of one core")


def split_in_two() -> None:
    weights = (_hub.resolve(DEFAULT_MODEL, None, True) / "model.safetensors").stat().st_size / 1e6
    code = "import shardline._cli, shardline_shard.serving.server; print(flush=True); input()"
    pipe = subprocess.PIPE
    with psutil.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        bare = megabytes(process, "RssAnon")
        process.communicate(b"\n")
    with serving("--num-shard=2") as (client, processes):
        for moment in ("loaded", "after a request"):
            fractions = [(megabytes(p, "RssAnon") - bare) / weights for p in processes[2:]]
            print(
                f"  {moment}, anonymous memory over a bare shard: {fractions[0]:.0%} and "
                f"{fractions[1]:.0%} of the weights"
            )
            client.generate("Hello", max_tokens=16)


if __name__ == "__main__":
    under_load()
    split_in_two()
