"""What the APIs call: checks requests, bounds how many are open, and hands them to the replicas."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from shardline_router import validation
from shardline_router.adapters.mix import Mix
from shardline_router.errors import Kind, RequestError, invalid
from shardline_router.generation import Generation, Job
from shardline_router.replicas.handshake import Served
from shardline_router.replicas.pool import Pool
from shardline_router.request import AdapterUse, Gap, Input, Request
from shardline_router.text.tokenizer import Tokenizer

T = TypeVar("T")

_INLINE_SIZE, _HUGE_SIZE = 2000, 100_000


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None  # None if it was never one text


class Engine:
    def __init__(self, model_id: str, tokenizer: Tokenizer, pool: Pool) -> None:
        self.model_id, self.tokenizer, self.pool = model_id, tokenizer, pool
        self.draining = False
        self._huge_work = ThreadPoolExecutor(1)
        self._arriving = 0  # accepted, but still being tokenized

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

    def check_model(self, name: str | None) -> list[AdapterUse]:
        """Gives the adapter that it names, if any."""
        if not name or name == self.model_id:
            return []
        return [AdapterUse(self.pool.adapters.get(name, "model").name)]

    @contextlib.asynccontextmanager
    async def generate(self, requests: Sequence[Request]) -> AsyncIterator[Job]:
        """Starts all of the requests or none. Leaving the block stops whatever still runs."""
        served = self.served
        self.check_room(len(requests))
        for request in requests:
            validation.check_settings(request, served.vocab_size)
        mixes = [Mix.of(request, self.pool.adapters, served.info.layers) for request in requests]
        job = Job(self.pool.withdraw)
        with self.pool.adapters.holding({own for mix in mixes for own in mix.adapters}):
            self._arriving += len(requests)
            try:
                previous = None
                for request, mix in zip(requests, mixes, strict=True):
                    if request.input is not previous:
                        ids, _ = await self.tokenize(request.input, request.add_special_tokens)
                        previous = request.input
                    validation.check_ids(validation.input_field(request), ids, served.vocab_size)
                    budget = validation.reply_budget(request, len(ids), served.limits, mix.passes)
                    Generation(job, request, ids, budget, self.tokenizer, mix)
            finally:
                self._arriving -= len(requests)
            self.pool.submit(job.generations)
            try:
                yield job
            finally:
                job.cancel()

    def check_room(self, count: int) -> None:
        most = self.served.limits.max_concurrent_requests
        if self.draining:
            raise RequestError(Kind.UNAVAILABLE, "the server is stopping")
        if count > most:
            raise invalid(
                "n",
                f"times the prompts makes {count} replies, but --max-concurrent-requests is {most}",
            )
        if self.open_requests + count > most:
            raise RequestError(
                Kind.OVERLOADED,
                f"the server is full (--max-concurrent-requests is {most}); try again shortly",
            )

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
        elif self.tokenizer.template is None:
            raise invalid(
                "messages", "need a chat template, and this model has none; send a prompt"
            )
        else:
            text = await asyncio.to_thread(self.tokenizer.template.render, input)
            special = bool(add_special_tokens)
        return Prompt(
            await self.offload(len(text), lambda: self.tokenizer.encode(text, special)), text
        )

    async def offload(self, size: int, work: Callable[[], T]) -> T:
        """Runs work on `size` characters or tokens where it holds up nothing much smaller."""
        if size <= _INLINE_SIZE:
            return work()
        threads = self._huge_work if size > _HUGE_SIZE else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)
