"""A router in front of a shard that does no work, so that the router is all that is measured."""

import contextlib
import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import psutil

from shardline import _hub
from shardline._cli.flags import DEFAULT_MODEL
from shardline_proto import shard_pb2, shard_pb2_grpc
from shardline_proto.link import CHANNEL_OPTIONS, PROTOCOL_VERSION, Address
from shardline_router.text.tokenizer import Tokenizer

CONTEXT = 8192


class IdleShard(shard_pb2_grpc.ShardServicer):
    """Replies with the text of this project's docs, from a different offset in each slot."""

    def __init__(self, step_seconds: float, context: int) -> None:
        tokenizer = Tokenizer(_hub.resolve(DEFAULT_MODEL, None, weights=False))
        documents = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
        ids = tokenizer.encode("".join(document.read_text() for document in documents), False)
        self._ids = [id for id in ids if id not in tokenizer.special_ids]
        self._vocab_size, self._seconds, self._context = tokenizer.vocab_size, step_seconds, context
        self._top_logprobs: dict[int, int] = {}  # by slot

    def Info(self, request: Any, context: Any) -> shard_pb2.ShardInfo:
        return shard_pb2.ShardInfo(
            protocol_version=PROTOCOL_VERSION, vocab_size=self._vocab_size, proportions=[1],
            context_length=self._context, block_size=16, max_step_tokens=4096,
            cache_groups=[shard_pb2.CacheGroup(block_bytes=1 << 10)], cache_bytes=1 << 30,
        )  # fmt: skip

    def Attend(self, states: Any, context: Any) -> Iterator[shard_pb2.Roster]:
        return (shard_pb2.Roster(routers=[state]) for state in states)

    def Run(self, commands: Any, context: Any) -> Iterator[shard_pb2.StepResult]:
        steps: deque[shard_pb2.Step] = deque()
        for command in commands:
            if command.HasField("allocate"):
                yield shard_pb2.StepResult()
            elif command.HasField("step"):
                steps.append(command.step)
            elif command.HasField("masks"):
                yield self._run(steps.popleft(), command.masks)
            while steps and not steps[0].masked:
                yield self._run(steps.popleft(), shard_pb2.Masks())

    def _run(self, step: shard_pb2.Step, masks: shard_pb2.Masks) -> shard_pb2.StepResult:
        if self._seconds:
            time.sleep(self._seconds)
        for new_sequence in step.new_sequences:
            self._top_logprobs[new_sequence.slot] = new_sequence.sampling.top_logprobs
        bits, width = masks.bits, -(-self._vocab_size // 32) * 4
        allowed = {
            slot: int.from_bytes(bits[index * width : (index + 1) * width], "little")
            for index, slot in enumerate(masks.slots)
        }
        tokens: list[int] = []
        top_ids: list[int] = []
        for slot, first, count, outputs in zip(*[iter(step.chunks)] * 4, strict=True):
            for position in range(first + count - outputs, first + count):
                offset = (slot * 997 + position) % (len(self._ids) - 32)
                tokens.append(self._ids[offset])
                top_ids += self._ids[offset : offset + self._top_logprobs[slot]]
            if slot in allowed and not allowed[slot] >> tokens[-1] & 1:
                tokens[-1] = allowed[slot].bit_length() - 1
        return shard_pb2.StepResult(
            tokens=tokens,
            logprobs=[-1 / (1 + id % 97) for id in tokens],
            top_ids=top_ids,
            top_logprobs=[-1 / 7] * len(top_ids),
            seconds=self._seconds,
        )


def run_shard(address: str, step_seconds: float, context: int) -> None:
    server = grpc.server(ThreadPoolExecutor(3), options=CHANNEL_OPTIONS)
    shard_pb2_grpc.add_ShardServicer_to_server(IdleShard(step_seconds, context), server)
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


class Server(NamedTuple):
    router: psutil.Process
    http: Address
    grpc: str


@contextlib.contextmanager
def serving(
    flags: Sequence[str],
    step_seconds: float = 0,
    context: int = CONTEXT,
    program: Sequence[str] = ("-m", "shardline"),
) -> Iterator[Server]:
    with contextlib.ExitStack() as stack:
        address = f"unix:{stack.enter_context(tempfile.TemporaryDirectory())}/shard"
        spawn = multiprocessing.get_context("spawn")
        shard = spawn.Process(target=run_shard, args=(address, step_seconds, context))
        shard.start()
        stack.callback(shard.kill)
        command = [sys.executable, *program, "router", f"--shards={address}"]
        command += ["--port=0", "--grpc-port=0", *flags]
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        router = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        stack.enter_context(router)
        stack.callback(router.kill)
        found = (re.search(r"127\.0\.0\.1:\d+", line) for line in router.stdout)
        if not (ports := [match[0] for match in itertools.islice(filter(None, found), 2)]):
            log.seek(0)
            sys.exit(f"the router did not start:\n{log.read()}")
        yield Server(router, Address.parse(ports[0]), ports[1])
