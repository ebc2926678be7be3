"""What the APIs call: checks requests, bounds how many are open, and hands them to the replicas."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from shardline_router import validation
from shardline_router.adapters.mix import Mix
from shardline_router.errors import Kind, RequestError, fields_called, invalid
from shardline_router.generation import Generation, Job, Start
from shardline_router.grammar.compiler import Compiler
from shardline_router.grammar.guide import Grammar
from shardline_router.limits import Caps
from shardline_router.replicas.handshake import Served
from shardline_router.replicas.pool import Pool
from shardline_router.request import AdapterUse, Chat, Gap, Input, Request
from shardline_router.shape import Shape
from shardline_router.telemetry.calls import Call, Telemetry
from shardline_router.telemetry.timeline import Timeline
from shardline_router.text.tokenizer import Tokenizer
from shardline_router.turns import Turns

T = TypeVar("T")

INLINE_SIZE, _HUGE_SIZE = 2000, 100_000
BYTES_A_UNIT = 16  # of a request to parse, as a size for offload()
_MAX_TOKENIZING = 128


@dataclass(frozen=True)
class EngineOptions:
    caps: Caps
    prefix_caching: bool
    grammars: bool
    compile_seconds: float


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None  # None if it was never one text


class Engine:
    def __init__(
        self,
        model_id: str,
        tokenizer: Tokenizer,
        pool: Pool,
        telemetry: Telemetry,
        options: EngineOptions,
    ) -> None:
        self.model_id, self.tokenizer, self.pool = model_id, tokenizer, pool
        self.telemetry, self.caps = telemetry, options.caps
        self.draining = False
        self.compiler = Compiler(tokenizer, options.grammars, options.compile_seconds)
        self._prefix_caching = options.prefix_caching
        self._huge_work = ThreadPoolExecutor(1)
        self._turns = Turns()
        self._arriving = 0  # accepted, but still being tokenized or compiled
        self._tokenizing = 0
        telemetry.metrics.watch(self.load)

    @property
    def served(self) -> Served:
        if self.pool.served is None:
            raise RequestError(Kind.UNAVAILABLE, f"not ready: {self.unready}; try again shortly")
        return self.pool.served

    @property
    def unready(self) -> str | None:
        """Why new requests should go elsewhere, if they should."""
        return "the server is stopping" if self.draining else self.pool.unready

    @property
    def open_requests(self) -> int:
        return self._arriving + len(self.pool)

    def load(self) -> dict[str, Any]:
        schedulers = [replica.scheduler for replica in self.pool.replicas]
        running = [sequence for scheduler in schedulers for sequence in scheduler.running]
        used = sum(scheduler.pool.in_use for scheduler in schedulers)
        blocks = sum(scheduler.pool.size for scheduler in schedulers)
        totals = self.pool.totals()
        return {
            "running_requests": len(running),
            "waiting_requests": self.open_requests - len(running),
            "promised_tokens": sum(sequence.max_length for sequence in running),
            "kv_tokens": blocks and self.served.limits.tokens_in(blocks),
            "kv_tokens_in_use": used and self.served.limits.tokens_in(used),
            "kv_usage": used and used / blocks,
            "ready_replicas": len(schedulers),
            **{
                name: totals[name]
                for name in ("steps", "preemptions", "recoveries", "adapter_swaps")
            },
        }

    def check_model(self, name: str | None) -> list[AdapterUse]:
        """Gives the adapter that it names, if any."""
        if not name or name == self.model_id:
            return []
        return [AdapterUse(self.pool.adapters.get(name, "model").name)]

    def check_room(self, count: int) -> None:
        most = self.served.limits.max_concurrent_requests
        if self.draining:
            raise RequestError(Kind.UNAVAILABLE, "the server is stopping")
        if count > most:
            raise invalid(
                "n",
                f"makes more replies than the {most} of --max-concurrent-requests",
            )
        if self.open_requests + count > most:
            raise RequestError(
                Kind.OVERLOADED,
                f"the server is full (--max-concurrent-requests is {most}); try again shortly",
            )

    @contextlib.contextmanager
    def tokenizing(self) -> Iterator[None]:
        """Counted apart, so that calls which only tokenize cannot crowd generation out."""
        if self._tokenizing >= _MAX_TOKENIZING:
            raise RequestError(
                Kind.OVERLOADED, f"{_MAX_TOKENIZING} texts are being tokenized; try again shortly"
            )
        self._tokenizing += 1
        try:
            yield
        finally:
            self._tokenizing -= 1

    @contextlib.contextmanager
    def _arrival(self, count: int) -> Iterator[None]:
        self.check_room(count)
        self._arriving += count
        try:
            yield
        finally:
            self._arriving -= count

    @contextlib.asynccontextmanager
    async def generate(
        self, requests: Sequence[Request], call: Call, caps: Caps | None = None
    ) -> AsyncIterator[Job]:
        """Starts all of the requests or none; they may differ only in input and seed.
        Leaving the block stops whatever still runs."""
        served = self.served
        validation.check_settings(requests[0], served.vocab_size, caps or self.caps)
        mix = Mix.of(requests[0], self.pool.adapters, served.info.layers)
        with self.pool.adapters.holding(set(mix.adapters)):
            with self._arrival(len(requests)):
                starts: dict[int, Start] = {}
                for request in requests:
                    if id(request.input) not in starts:
                        starts[id(request.input)] = await self._start(request, mix)
            job = Job(self.pool.withdraw, self._turns)
            private = b"" if self._prefix_caching else secrets.token_bytes(16)
            for request in requests:
                start = starts[id(request.input)]
                Generation(job, request, start, self.tokenizer, Timeline(call)).salt += private
            self.pool.submit(job.generations)
            call.generations = job.generations
            try:
                yield job
            finally:
                job.cancel()

    async def _start(self, request: Request, mix: Mix) -> Start:
        served = self.served
        ids, text = await self.tokenize(request.input, request.add_special_tokens)
        validation.check_ids(validation.input_field(request), ids, served.vocab_size)
        ids = self.tokenizer.last(ids, request.truncate) if request.truncate else ids
        budget = validation.reply_budget(request, len(ids), served.limits, mix.passes)
        shape = Shape(request, text, self.tokenizer)
        with fields_called(constraint="tools" if shape.calls_required else "constraint"):
            source = await asyncio.to_thread(shape.grammar) if shape.constrained else None
            grammar = Grammar(await self.compiler.compile(source)) if source else None
        return Start(ids, budget, mix, shape, grammar)

    async def tokenize(self, input: Input, add_special_tokens: bool | None) -> Prompt:
        if isinstance(input, list):
            return Prompt(input, None)
        if isinstance(input, Gap):
            size, special = sum(map(len, input)), add_special_tokens is not False
            return Prompt(
                await self.offload(size, lambda: self.tokenizer.gap(*input, special)), None
            )
        if isinstance(input, str):
            text, special = input, add_special_tokens is not False
        else:
            text, special = await self.render(input), bool(add_special_tokens)
        return Prompt(
            await self.offload(len(text), lambda: self.tokenizer.encode(text, special)), text
        )

    async def render(self, chat: Chat) -> str:
        if self.tokenizer.template is None:
            raise invalid(
                "messages", "need a chat template, and this model has none; send a prompt"
            )
        validation.check_tools(chat)
        return await asyncio.to_thread(self.tokenizer.template.render, chat)

    async def offload(self, size: int, work: Callable[[], T]) -> T:
        """Runs work on `size` characters or tokens where it holds up nothing much smaller."""
        if size <= INLINE_SIZE:
            return work()
        threads = self._huge_work if size > _HUGE_SIZE else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)
