"""Measures the tokens per second that one router can relay from a shard that does no work.

It runs three processes: `shardline router`, the shard, and this one as the client. Times include
starting and ending the requests. `--streams=1 --step-ms=25` gives the cost of a step, with cold
caches.
"""

import argparse
import asyncio
import json
import sys
import time
from typing import NamedTuple

import grpc
import uvloop

from idle_shard import Server, serving
from shardline_proto import generation_pb2
from shardline_proto.generation_pb2_grpc import GenerationStub
from shardline_proto.link import Address

APIS = ("completions", "chat", "tgi", "grpc", "coalesced")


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


async def grpc_stream(
    channel: grpc.aio.Channel, prompt: str, tokens: int, coalesce: bool
) -> Counts:
    request = generation_pb2.GenerateRequest(prompt=prompt, max_tokens=tokens, coalesce=coalesce)
    call = GenerationStub(channel).GenerateStream(request)
    sizes = [1 + len(message.following) async for message in call]
    return Counts(sum(sizes), len(sizes))


async def load(server: Server, api: str, streams: int, tokens: int) -> int:
    """Runs the streams to their end. Returns how many writes delivered their tokens."""
    prompts = [f"Write page {number} of a manual for a server." for number in range(streams)]
    async with grpc.aio.insecure_channel(server.grpc) as channel:
        counts = await asyncio.gather(
            *(
                grpc_stream(channel, prompt, tokens, api == "coalesced")
                if api in ("grpc", "coalesced")
                else http_stream(server.http, api, prompt, tokens)
                for prompt in prompts
            )
        )
    if (lengths := {count.tokens for count in counts}) != {tokens}:
        sys.exit(f"{api}: streams had {sorted(lengths)} tokens, not {tokens}")
    return sum(count.writes for count in counts)


def measure(server: Server, api: str, streams: int, tokens: int) -> None:
    def clocks() -> tuple[float, float, float]:
        return time.monotonic(), sum(server.router.cpu_times()[:2]), time.process_time()

    uvloop.run(load(server, api, streams, -(-tokens // 16)))
    before = clocks()
    tokens_per_write = streams * tokens / uvloop.run(load(server, api, streams, tokens))
    wall, router, client = (
        (end - start) / (streams * tokens) for start, end in zip(before, clocks(), strict=True)
    )
    print(
        f"{api:12}{1 / wall:9.0f}{tokens_per_write:14.1f}{router * 1e6:17.1f}{client * 1e6:17.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--apis", nargs="+", choices=APIS, default=APIS)
    parser.add_argument("--tokens", type=int, default=512, help="tokens in each stream")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--step-ms", type=float, default=0, help="sleep in each step")
    options = parser.parse_args()
    flags = [f"--max-concurrent-requests={options.streams}"]
    with serving(flags, options.step_ms / 1000) as server:
        print("API          tokens/s  tokens/write  router us/token  client us/token")
        for api in options.apis:
            measure(server, api, options.streams, options.tokens)


if __name__ == "__main__":
    main()
