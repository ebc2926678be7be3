"""How many tokens a second one router carries, against a shard that does no work.

Three processes: `shardline router`, the shard, and this one as the client. Times include starting
and ending the requests. `--streams=1 --step-ms=25` gives the cost of a step, with cold caches.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import psutil
import uvloop

from shardline import _hub
from shardline._cli.flags import DEFAULT_MODEL
from shardline_proto import generation_pb2, shard_pb2, shard_pb2_grpc
from shardline_proto.link import CHANNEL_OPTIONS, PROTOCOL_VERSION, Address
from shardline_router.text.tokenizer import Tokenizer

APIS = ("completions", "chat", "tgi", "grpc")
CONTEXT = 8192


class IdleShard(shard_pb2_grpc.ShardServicer):
    """Answers with this project's documents, each seat from another place in them."""

    def __init__(self, seconds: float) -> None:
        tokenizer = Tokenizer(_hub.resolve(DEFAULT_MODEL, None, weights=False))
        pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
        ids = tokenizer.encode("".join(page.read_text() for page in pages), False)
        self._ids = [id for id in ids if id not in tokenizer.special_ids]
        self._vocab_size, self._seconds = tokenizer.vocab_size, seconds

    def Info(self, request: Any, context: Any) -> shard_pb2.ShardInfo:
        return shard_pb2.ShardInfo(
            protocol_version=PROTOCOL_VERSION, vocab_size=self._vocab_size, proportions=[1],
            context_length=CONTEXT, block_size=16, block_capacity=1 << 20, step_tokens=4096,
        )  # fmt: skip

    def Run(self, commands: Any, context: Any) -> Iterator[shard_pb2.StepResult]:
        for command in commands:
            if command.HasField("allocate"):
                yield shard_pb2.StepResult()
            elif command.HasField("step"):
                if self._seconds:
                    time.sleep(self._seconds)
                fours = zip(*[iter(command.step.chunks)] * 4, strict=True)
                tokens = [
                    self._ids[(seat * 997 + first + count) % len(self._ids)]
                    for seat, first, count, outputs in fours
                    if outputs
                ]
                logprobs = [-1 / (1 + id % 97) for id in tokens]
                yield shard_pb2.StepResult(tokens=tokens, logprobs=logprobs, seconds=self._seconds)


def run_shard(address: str, seconds: float) -> None:
    server = grpc.server(ThreadPoolExecutor(2), options=CHANNEL_OPTIONS)
    shard_pb2_grpc.add_ShardServicer_to_server(IdleShard(seconds), server)
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


class Server(NamedTuple):
    router: psutil.Process
    http: Address
    grpc: str


@contextlib.contextmanager
def serving(streams: int, step_seconds: float) -> Iterator[Server]:
    with contextlib.ExitStack() as stack:
        address = f"unix:{stack.enter_context(tempfile.TemporaryDirectory())}/shard"
        spawn = multiprocessing.get_context("spawn")
        shard = spawn.Process(target=run_shard, args=(address, step_seconds))
        shard.start()
        stack.callback(shard.kill)
        command = [sys.executable, "-m", "shardline", "router", f"--shards={address}"]
        command += ["--port=0", "--grpc-port=0", f"--max-concurrent-requests={streams}"]
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        router = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        stack.enter_context(router)
        stack.callback(router.kill)
        found = (re.search(r"127\.0\.0\.1:\d+", line) for line in router.stdout)
        if not (ports := [own[0] for own in itertools.islice(filter(None, found), 2)]):
            log.seek(0)
            sys.exit(f"the router did not start:\n{log.read()}")
        yield Server(router, Address.parse(ports[0]), ports[1])


class Counts(NamedTuple):
    tokens: int
    writes: int  # HTTP chunks, or gRPC messages


class Download(asyncio.Protocol):
    def __init__(self) -> None:
        self.data, self.closed = bytearray(), asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.data += data

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def http_stream(address: Address, api: str, prompt: str, tokens: int) -> Counts:
    openai = {"max_tokens": tokens, "stream": True}
    path, body, other_events = {
        "completions": ("/v1/completions", openai | {"prompt": prompt}, 1),
        "chat": (
            "/v1/chat/completions",
            openai | {"messages": [{"role": "user", "content": prompt}]},
            2,
        ),
        "tgi": (
            "/generate_stream",
            {"inputs": prompt, "parameters": {"max_new_tokens": tokens}},
            0,
        ),
    }[api]
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n"
    loop = asyncio.get_running_loop()
    transport, download = await loop.create_connection(Download, address.host, address.port or 0)
    transport.write(f"{head}content-length: {len(text)}\r\n\r\n{text}".encode())
    await download.closed.wait()
    return Counts(
        *(download.data.count(end + b"data: ") - other_events for end in (b"\n", b"\r\n"))
    )


async def grpc_stream(channel: grpc.aio.Channel, prompt: str, tokens: int) -> Counts:
    request = generation_pb2.GenerateRequest(prompt=prompt, max_tokens=tokens)
    method = channel.unary_stream("/shardline.v1.Generation/GenerateStream")
    count = len([message async for message in method(request.SerializeToString())])
    return Counts(count, count)


async def load(server: Server, api: str, streams: int, tokens: int) -> int:
    """Gives how many writes brought the tokens."""
    prompts = [f"Write page {number} of a manual for a server." for number in range(streams)]
    async with grpc.aio.insecure_channel(server.grpc) as channel:
        counts = await asyncio.gather(
            *(
                grpc_stream(channel, prompt, tokens)
                if api == "grpc"
                else http_stream(server.http, api, prompt, tokens)
                for prompt in prompts
            )
        )
    if (lengths := {own.tokens for own in counts}) != {tokens}:
        sys.exit(f"{api}: streams had {sorted(lengths)} tokens, not {tokens}")
    return sum(own.writes for own in counts)


def measure(server: Server, api: str, streams: int, tokens: int) -> None:
    def clocks() -> tuple[float, float, float]:
        return time.monotonic(), sum(server.router.cpu_times()[:2]), time.process_time()

    uvloop.run(load(server, api, streams, -(-tokens // 16)))
    before = clocks()
    shared = streams * tokens / uvloop.run(load(server, api, streams, tokens))
    wall, router, client = (
        (end - start) / (streams * tokens) for start, end in zip(before, clocks(), strict=True)
    )
    print(f"{api:12}{1 / wall:9.0f}{shared:14.1f}{router * 1e6:17.1f}{client * 1e6:17.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--apis", nargs="+", choices=APIS, default=APIS)
    parser.add_argument("--tokens", type=int, default=512, help="in each stream")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--step-ms", type=float, default=0, help="how long the shard sleeps")
    options = parser.parse_args()
    with serving(options.streams, options.step_ms / 1000) as server:
        print("API          tokens/s  tokens/write  router us/token  client us/token")
        for api in options.apis:
            measure(server, api, options.streams, options.tokens)


if __name__ == "__main__":
    main()
