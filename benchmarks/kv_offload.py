"""What KV offload gains, and what it costs: python benchmarks/kv_offload.py [PART...]

restart   the first token of a long prompt after a restart, computed and from disk
chats     multi-turn chats whose working set is four times the KV cache
no-reuse  prompts that never repeat, in a cache that evicts all the time

It exits with 1 if a reply differs, or a target is missed.
"""

import argparse
import asyncio
import contextlib
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from serving import serving
from shardline import Client, _hub
from shardline._bench.load import Measurement, measure, throughput
from shardline._bench.turns import take_turns
from shardline._bench.workloads import Prompts, Workload
from shardline._cli.flags import DEFAULT_MODEL
from shardline_router.text.tokenizer import Tokenizer

PROMPT_TOKENS = 4000
CHATS, STREAMS, TURNS = 8, 2, 6
OPENING_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 480, 32, 32
CHAT_CACHE_TOKENS = CHATS * (OPENING_TOKENS + TURNS * (QUESTION_TOKENS + ANSWER_TOKENS)) // 4
NO_REUSE = Workload("no reuse", 8, 8, 128, 32, temperature=0.8, top_p=0.95)


class Benchmark:
    def __init__(self, model_id: str, quantize: str | None, folder: Path, turns: int) -> None:
        self._flags = {"model_id": model_id, "quantize": quantize}
        self._prompts = Prompts(Tokenizer(_hub.resolve(model_id, None, weights=True)), seed=0)
        self._folder, self._turns = folder, turns

    def restart(self) -> bool:
        prompt, folder = self._prompts.take(PROMPT_TOKENS), self._folder / "restart"

        def first_token() -> tuple[float, object, int]:
            with self._client(kv_offload_dir=folder, max_total_tokens=4096) as client:
                client.generate(prompt[-20:], max_tokens=2)  # pages the weights in
                start = time.perf_counter()
                first = client.generate(prompt, max_tokens=1, temperature=0, top_logprobs=5)
                seconds = time.perf_counter() - start
                reply = client.generate(prompt, max_tokens=16, seed=1, ignore_eos=True)
                return seconds, [*first.tokens, *reply.tokens], first.usage.cached_tokens

        computed, expected, _ = first_token()
        print(f"restart, computed: {computed:.2f} s")
        passed = True
        for name, prepare in ("cold", _drop_from_page_cache), ("warm", Path.read_bytes):
            for path in folder.rglob("*.kv"):
                prepare(path)
            seconds, reply, cached = first_token()
            print(
                f"restart, from disk, {name} page cache: {seconds:.3f} s, {cached} tokens cached, "
                f"{computed / seconds:.1f}x (target 10x), {_bits(reply == expected)}"
            )
            passed &= reply == expected and computed / seconds >= 10
        return passed

    def chats(self) -> bool:
        """The times include each chat's first turn, which every server must compute."""
        openings = [self._prompts.take(OPENING_TOKENS) for _ in range(CHATS)]
        questions = [self._prompts.take(QUESTION_TOKENS) for _ in range(TURNS)]

        def run(tier: dict[str, Any]) -> tuple[float, list[list[int]]]:
            def take_turn(history: list[int], question: list[int]) -> list[int]:
                reply = client.generate(
                    history + question, max_tokens=ANSWER_TOKENS, seed=1, ignore_eos=True
                )
                return history + question + [token.id for token in reply.tokens]

            sizes = {"kv_cache_tokens": CHAT_CACHE_TOKENS, "max_total_tokens": CHAT_CACHE_TOKENS}
            with self._client(**sizes, **tier) as client, ThreadPoolExecutor(STREAMS) as threads:
                histories, start = openings, time.perf_counter()
                for question in questions:
                    histories = list(threads.map(take_turn, histories, [question] * CHATS))
                return time.perf_counter() - start, histories

        results = {name: run(tier) for name, tier in self._tiers("chats").items()}
        baseline, expected = results.pop("none")
        print(f"chats, no offload: {baseline:.1f} s")
        for name, (seconds, histories) in results.items():
            print(
                f"chats, {name}: {seconds:.1f} s, {baseline / seconds:.2f}x (target 2x), "
                f"{_bits(histories == expected)}"
            )
        return all(h == expected and baseline / seconds >= 2 for seconds, h in results.values())

    def no_reuse(self) -> bool:
        """The cache just holds one run, so every block of the next one evicts another."""
        tokens = NO_REUSE.streams * NO_REUSE.length
        sizes = {"kv_cache_tokens": tokens, "max_total_tokens": tokens}
        with contextlib.ExitStack() as stack:
            urls = {
                name: stack.enter_context(serving(**self._flags, **sizes, **tier))
                for name, tier in self._tiers("no-reuse").items()
            }
            prompts = [self._prompts.of(NO_REUSE) for _ in range(self._turns + 1)]

            def run(name: str, turn: int) -> Measurement:
                measurement = asyncio.run(measure(urls[name], NO_REUSE, prompts[turn]))
                time.sleep(0.2)  # or the last writes would count against the next server
                return measurement

            take_turns(urls, 1, lambda name, _: run(name, -1))  # fills the caches
            results = take_turns(urls, self._turns, run)
        baseline = results.values("none", throughput)
        spread = statistics.pstdev(baseline) / statistics.fmean(baseline)
        print(f"no reuse, no offload: {statistics.median(baseline):.1f} tokens/s ± {spread:.1%}")
        costs = {n: 1 - results.paired_ratio(n, "none", throughput) for n in ("host", "disk")}
        for name, cost in costs.items():
            print(f"no reuse, {name}: costs {cost:+.1%} (target under 3%)")
        return max(costs.values()) < 0.03

    def _tiers(self, part: str) -> dict[str, dict[str, Any]]:
        disk = {"kv_offload_dir": self._folder / part}
        return {"none": {}, "host": {"kv_offload_gb": 0.5}, "disk": disk}

    @contextlib.contextmanager
    def _client(self, **flags: Any) -> Iterator[Client]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with serving(**self._flags, **flags, grpc_port=port), Client(f"127.0.0.1:{port}") as client:
            yield client


def _drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())  # dirty pages would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bits(are_same: bool) -> str:
    return "same bits" if are_same else "DIFFERENT BITS"


def main() -> None:
    parts = {
        "restart": Benchmark.restart,
        "chats": Benchmark.chats,
        "no-reuse": Benchmark.no_reuse,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--quantize")
    parser.add_argument("--dir", type=Path, help="on the disk to measure; /tmp may be in memory")
    parser.add_argument("--turns", type=int, default=41, help="of no-reuse")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"{min(unknown)} is not one of {', '.join(parts)}")
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        benchmark = Benchmark(args.model_id, args.quantize, Path(folder), args.turns)
        passed = [parts[name](benchmark) for name in args.parts or parts]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
