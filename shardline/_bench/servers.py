"""Starts the servers of a race."""

import contextlib
import http.client
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from shardline._bench.workloads import Workload
from shardline._errors import CommandError
from shardline._offline.server import PrivateServer
from shardline_shard.common import machine

_SLOT_TOKENS = 1280  # the least context of one llama-server slot


@contextlib.contextmanager
def shardline(model_id: str, quantize: str | None, threads: int | None) -> Iterator[str]:
    """Without speculation, as its gain depends on the text, and llama-server has it off."""
    flags = {"model_id": model_id, "quantize": quantize, "threads": threads, "speculate": 0}
    with PrivateServer(flags, for_throughput=False) as server:
        yield server.url


def llama_server(
    program: Path, gguf: Path, threads: int | None, workload: Workload
) -> contextlib.AbstractContextManager[str]:
    settings = {
        "-m": gguf,
        "--host": "127.0.0.1",
        "-t": threads or machine.host_partition(0, 1)[1],
        "-np": workload.streams,
        "-c": max(_SLOT_TOKENS, workload.length + 1) * workload.streams,
    }
    return running(
        [str(program.absolute()), *(str(part) for pair in settings.items() for part in pair)]
    )


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[str]:
    """Runs any server on a free port, and yields its URL once /health answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        except OSError as error:
            raise CommandError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            while not _healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    output = log.read()[-2000:].decode(errors="replace")
                    raise CommandError(f"{command[0]} did not start:\n{output}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            process.wait()


def _healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
