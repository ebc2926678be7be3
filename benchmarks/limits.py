"""The router's peak memory and longest stall, while callers do the worst that the limits allow.

One router with default flags and a key takes every case in turn, from 128 callers at once, with
the key and without; then random mixes of the cases. It fails above 1 GB or a 0.25 s stall.
A stall is the smaller of loop_probe.py's two bounds; the table also has the CPU one alone.
"""

import argparse
import asyncio
import contextlib
import random
import re
import socket
import sys
import tempfile
from collections import Counter
from pathlib import Path

import grpc
import psutil
import uvloop

from idle_shard import CONTEXT, Server, serving
from limit_cases import OPEN_RPCS, SERVICE, Case, cases

MAX_BYTES, MAX_STALL_SECONDS = 10**9, 0.25
KEY = "a-key"


async def http_call(server: Server, case: Case, body: bytes | None, key: str) -> str:
    loop = asyncio.get_running_loop()
    head = f"{'GET' if body is None else 'POST'} {case.path} HTTP/1.1\r\nconnection: close\r\n"
    head += f"authorization: Bearer {key}\r\ncontent-length: {len(body or '')}\r\n\r\n"
    with socket.socket() as connection:
        connection.setblocking(False)
        await loop.sock_connect(connection, (server.http.host, server.http.port))
        with contextlib.suppress(ConnectionError):  # a refusal may come before all is sent
            await loop.sock_sendall(connection, head.encode())
            await loop.sock_sendall(
                connection, memoryview(body or b"")[: None if case.finishes else -1]
            )
        status = (await loop.sock_recv(connection, 12))[9:].decode() or "closed"
        if status == "200" and not case.reads:
            await asyncio.Event().wait()
        tail = b""
        while status == "200" and (data := await loop.sock_recv(connection, 1 << 20)):
            tail = (tail + data)[-500:]
        return "ended by an error" if b'data: {"error"' in tail else status


async def grpc_call(server: Server, case: Case, body: bytes | None, key: str) -> str:
    options = [
        ("grpc.use_local_subchannel_pool", 1),  # one connection per caller
        ("grpc.max_receive_message_length", -1),
        ("grpc.http2.bdp_probe", int(case.reads)),  # otherwise gRPC would read ahead
    ]
    async with grpc.aio.insecure_channel(server.grpc, options) as channel:
        call = channel.unary_stream(case.path)(body, metadata=[("authorization", f"Bearer {key}")])
        with contextlib.suppress(grpc.RpcError):
            while case.reads and await call.read() is not grpc.aio.EOF:
                pass
        return (await call.code()).name


async def outcome(server: Server, case: Case, body: bytes | None, key: str, seconds: float) -> str:
    call = grpc_call if case.path.startswith((SERVICE, *OPEN_RPCS)) else http_call
    try:
        return await asyncio.wait_for(call(server, case, body, key), seconds)
    except TimeoutError:
        return "still open"
    except ConnectionError:
        return "closed"


async def run_callers(
    server: Server, callers: list[tuple[Case, str]], seconds: float
) -> tuple[Counter[str], int]:
    """Runs all callers at once. Returns their outcomes, and the peak bytes of router children."""
    bodies = [case.body(random.randrange(10**6)) for case, _ in callers]
    outcomes = asyncio.gather(
        *(
            outcome(server, case, body, key, seconds if case.finishes else seconds / 5)
            for (case, key), body in zip(callers, bodies, strict=True)
        )
    )
    children_bytes = 0
    while not outcomes.done():
        with contextlib.suppress(psutil.NoSuchProcess):
            now = sum(child.memory_info().rss for child in server.router.children())
            children_bytes = max(children_bytes, now)
        await asyncio.wait([outcomes], timeout=0.1)
    ordinary = Case("/v1/completions", "", lambda _: None)
    async with asyncio.timeout(60):
        while await outcome(server, ordinary, b'{"prompt": "a", "n": 128}', KEY, 60) != "200":  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    return Counter(outcomes.result()), children_bytes


def take_peak_bytes(process: psutil.Process) -> int:
    """Returns the peak resident bytes of the process since the last call."""
    folder = Path(f"/proc/{process.pid}")
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", (folder / "status").read_text())
    (folder / "clear_refs").write_text("5")
    return int(kibibytes) << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regex that selects cases by path and name")
    parser.add_argument("--callers", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=20, help="how long a caller waits")
    parser.add_argument("--mixes", type=int, default=10)
    parser.add_argument("--mixes-only", action="store_true")
    parser.add_argument("--context", type=int, default=CONTEXT)
    options = parser.parse_args()
    random.seed(0)
    chosen = [c for c in cases(options.context) if re.search(options.only, f"{c.path} {c.name}")]
    rounds = {
        f"{case.path.removeprefix(SERVICE + '/')}: {case.name}{'' if key else ', no key'}": [
            (case, key)
        ]
        * options.callers
        for case in ([] if options.mixes_only else chosen)
        for key in (KEY, "")
    }
    for number in range(options.mixes):
        keys = random.choices([KEY, ""], [4, 1], k=options.callers)
        rounds[f"mix {number}"] = [(random.choice(chosen), key) for key in keys]

    worst_bytes, worst_stall, worst_cpu = 0, 0.0, 0.0
    with contextlib.ExitStack() as stack:
        stalls = stack.enter_context(tempfile.NamedTemporaryFile("r"))
        probe = [str(Path(__file__).with_name("loop_probe.py")), stalls.name]
        server = stack.enter_context(serving([f"--api-key={KEY}"], 0, options.context, probe))
        print(f"{'case':64}peak MB  stall s    CPU s  outcomes")
        for name, callers in rounds.items():
            outcomes, children_bytes = uvloop.run(run_callers(server, callers, options.seconds))
            peak = take_peak_bytes(server.router) + children_bytes
            bounds = [tuple(map(float, line.split())) for line in stalls.readlines()] or [(0, 0)]
            stall, cpu = max(map(min, bounds)), max(cpu for cpu, _ in bounds)
            worst_bytes, worst_stall = max(worst_bytes, peak), max(worst_stall, stall)
            worst_cpu = max(worst_cpu, cpu)
            counts = ", ".join(f"{count} x {what}" for what, count in sorted(outcomes.items()))
            print(f"{name:64}{peak / 1e6:7.0f}{stall:9.3f}{cpu:9.3f}  {counts}", flush=True)
    name = f"the worst of {len(rounds)}"
    print(f"{name:64}{worst_bytes / 1e6:7.0f}{worst_stall:9.3f}{worst_cpu:9.3f}")
    sys.exit(worst_bytes > MAX_BYTES or worst_stall > MAX_STALL_SECONDS)


if __name__ == "__main__":
    main()
