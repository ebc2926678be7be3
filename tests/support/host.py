"""A simulated host, whose checkpoint, temporary folders and free memory a test can disturb."""

import contextlib
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
from safetensors.torch import load_file, save_file

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.interface import Heads, KvFormat
from support import traffic
from support.server import Server, gone, wait_for

BLOCKS = 256  # the `tiny` model's whole context, so that one block less shortens it
# Of that model, which has two layers with two KV heads of 32. Each of two shards has half.
_BLOCK_BYTES = 2 * KvFormat(CpuOps(1).compact_kv_type).block_bytes(Heads(2, 2, 32, 1))
# Parts of the log lines for a shard that is refused, and for one whose KV cache is reduced.
REFUSED = "its weights differ from those being served"
REDUCED = "has less free memory than the first had"


class Host:
    def __init__(self, tiny):
        # Not under pytest's folder, whose path is too long for a Unix socket.
        self.folder = Path(tempfile.mkdtemp())
        self.tmp, self.shm = self.folder / "tmp", self.folder / "shm"
        self.tmp.mkdir()
        self.shm.mkdir()
        self._original = tiny / "model.safetensors"
        self.model = shutil.copytree(tiny, self.folder / "model")
        self.weights = self.model / "model.safetensors"
        self.env = {
            "TMPDIR": str(self.tmp),
            "PYTHONPATH": str(Path(__file__).with_name("host_faults")),
            "FAULT_FOLDER": str(self.folder),
        }
        self.set_memory(BLOCKS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.folder)

    def serve(self, *flags):
        host_flags = f"--shm-dir={self.shm}", f"--kv-cache-tokens={16 * BLOCKS}", "--threads=1"
        host_flags += ("--step-seconds=0",)  # or slow steps would cut prefill chunks to 16 tokens
        return Server.serve(self.model, *host_flags, *flags, env=self.env)

    def set_memory(self, blocks):
        """Sets the free memory to just fit that many KV blocks; shards use 90% of it."""
        (unfinished := self.folder / "draft").write_text(str(blocks * _BLOCK_BYTES * 10 // 9 + 10))
        unfinished.replace(self.folder / "free-memory")

    @contextlib.contextmanager
    def with_fault(self, fault):
        """Turns on a fault of host_faults/sitecustomize.py for the `with` body."""
        (self.folder / fault).touch()
        try:
            yield
        finally:
            (self.folder / fault).unlink()

    def change_checkpoint(self):
        """Negates 40% of one matrix, but not its start, middle or end. The file keeps its size."""
        tensors = load_file(self._original)
        values = tensors["model.layers.0.mlp.up_proj.weight"].view(20, -1)
        values[3:7] *= -1
        values[13:17] *= -1
        save_file(tensors, self.folder / "changed", {"format": "pt"})
        assert (self.folder / "changed").stat().st_size == self._original.stat().st_size
        shutil.copyfile(self.folder / "changed", self.weights)

    def restore_checkpoint(self):
        shutil.copy2(self._original, self.weights)

    def clean(self, what):
        """Acts as a /tmp cleaner. Returns how many paths it removed."""
        paths = {
            "sockets": lambda: [path for path in self.tmp.glob("*/*") if path.is_socket()],
            "files": lambda: [*self.tmp.iterdir(), *self.shm.iterdir()],
            "folders": lambda: [self.tmp, self.shm],
        }[what]
        found = []
        with contextlib.suppress(FileNotFoundError):  # not made again yet
            found = paths()
        for path in found:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        return len(found)


def signal_shard(server, rank, number=signal.SIGKILL):
    """Signals that rank's shard, as soon as there is one."""

    def signalled():
        assert server.popen.poll() is None
        for shard in server.shards():
            with contextlib.suppress(psutil.NoSuchProcess):
                if f"--rank={rank}" in shard.cmdline():
                    shard.send_signal(number)
                    return shard

    shard = wait_for(signalled)
    if number == signal.SIGKILL:
        wait_for(lambda: gone(shard))


@contextlib.contextmanager
def expect_log(server, words):
    """Waits, after the `with` body, for one more log line with these words."""
    before = server.log.count(words)
    yield
    wait_for(lambda: server.log.count(words) > before or server.popen.poll() is not None, 120)
    assert server.log.count(words) > before


class Streams(traffic.Streams):
    def errors(self):
        """Waits for every stream to end, and returns each one's exception or None."""
        return [future.exception() for future in self._futures]

    def traces(self):
        """Returns what each stream has received so far, even if it failed."""
        return [traffic.trace(messages) for messages in self._received]


@contextlib.contextmanager
def open_streams(host, server, requests):
    """Yields streams that have begun. Slow steps keep them open until the `with` body ends."""
    with host.with_fault("slow-steps"):
        streams = Streams(server.client, requests)
        wait_for(lambda: all(streams.traces()))
        yield streams
