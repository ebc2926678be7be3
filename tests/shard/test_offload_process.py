"""A `shardline shard` with tiers, driven over its socket."""

import contextlib
from queue import SimpleQueue

import grpc

from shardline_proto import offload_pb2
from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardStub
from shardline_shard.ops.sampling import GREEDY
from support.server import Process
from support.tiers import block_list

BLOCKS = range(40)
PROMPT = [5 + i % 200 for i in range(16 * len(BLOCKS))]


@contextlib.contextmanager
def session(model, socket, *flags):
    """Gives the process, its stub, and a function that sends a command."""
    with (
        Process("shard", f"--model-id={model}", f"--listen=unix:{socket}", *flags) as shard,
        grpc.insecure_channel(f"unix:{socket}", [("grpc.max_reconnect_backoff_ms", 200)]) as link,
    ):
        stub, commands = ShardStub(link), SimpleQueue()
        results = stub.Run(iter(commands.get, None), wait_for_ready=True, timeout=300)

        def send(**command):
            commands.put(pb.Command(**command))
            return None if "transfers" in command else next(results)

        size = len(PROMPT)
        send(
            allocate=pb.Allocate(
                blocks=len(BLOCKS), slots=1, max_sequence_tokens=size + 1, max_step_tokens=size,
                vocab_size=300, reduce_dtype="float32", router="test",
            )
        )  # fmt: skip
        yield shard, stub, send
        commands.put(None)


def prefill(start):
    return pb.Step(
        new_sequences=[pb.NewSequence(tokens=PROMPT, prompt_length=len(PROMPT), sampling=GREEDY)],
        block_updates=[number for block in BLOCKS for number in (0, 0, block, block)],
        chunks=[0, start, len(PROMPT) - start, 1],
    )


def test_saves_outlive_a_shard_that_is_stopped_at_once(tiny, tmp_path):
    flags = "--threads=1", f"--kv-offload-dir={tmp_path / 'kv'}", "--kv-offload-dir-gb=0.5"
    with session(tiny, tmp_path / "a", *flags, "--kv-offload-gb=0.01") as (shard, stub, send):
        info = stub.Info(pb.ShardInfoRequest())
        assert (info.host_tier_bytes, info.disk_tier_bytes) == (10**7, 5 * 10**8)
        computed = send(step=prefill(0))
        send(step=pb.Step(transfers={"saves": block_list(BLOCKS, BLOCKS)}))
        shard.popen.terminate()
        assert shard.popen.wait() == 0

    with session(tiny, tmp_path / "b", *flags) as (_, stub, send):
        assert stub.FindBlocks(block_list(BLOCKS)).tiers == bytes([2] * len(BLOCKS))
        send(transfers={"restores": [{"id": 1, "blocks": block_list(BLOCKS, BLOCKS)}]})
        assert stub.AwaitRestore(offload_pb2.RestoreId(id=1)).restored == bytes([1] * len(BLOCKS))
        restored = send(step=prefill(len(PROMPT) - 1))
        assert (restored.tokens, restored.logprobs) == (computed.tokens, computed.logprobs)
