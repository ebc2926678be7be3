"""What the APIs call: checks requests, bounds how many are open, and hands them to the replicas."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardline_router.adapters.adapter_set import AdapterSet
from shardline_router.core import limits
from shardline_router.core.errors import ErrorKind, RequestError, fields_called, invalid
from shardline_router.core.limits import Caps
from shardline_router.core.request import AdapterUse, Request
from shardline_router.engine import validation
from shardline_router.engine.prompts import Prompts
from shardline_router.generation.generation import Generation, ProcessedInput
from shardline_router.generation.job import Job
from shardline_router.generation.output_format import OutputFormat
from shardline_router.grammar.compiler import Compiler
from shardline_router.grammar.matcher import Grammar
from shardline_router.kv_cache.block_pool import extend_keys
from shardline_router.replicas.handshake import ModelInfo
from shardline_router.replicas.pool import ReplicaPool
from shardline_router.runtime.budget import MemoryBudget
from shardline_router.runtime.stream_waker import StreamWaker
from shardline_router.runtime.workers import BYTES_PER_UNIT, INLINE_SIZE
from shardline_router.telemetry.calls import Call, Telemetry
from shardline_router.telemetry.timeline import Timeline
from shardline_router.text.length import TokenLimit
from shardline_router.text.tokenizer import Tokenizer

_MAX_TOKENIZING = 128
_BYTES_PER_PROMPT_TOKEN = 48  # for each choice: its id, its block's key and its block table


@dataclass(frozen=True)
class EngineOptions:
    caps: Caps
    prefix_caching: bool
    grammars: bool
    compile_seconds: float
    request_memory: int  # in bytes


class Engine:
    def __init__(
        self,
        model_id: str,
        tokenizer: Tokenizer,
        pool: ReplicaPool,
        telemetry: Telemetry,
        options: EngineOptions,
    ) -> None:
        self.model_id, self.tokenizer, self.pool = model_id, tokenizer, pool
        self.telemetry, self.caps = telemetry, options.caps
        self.draining = False
        self.compiler = Compiler(tokenizer, options.grammars, options.compile_seconds)
        self._prefix_caching = options.prefix_caching
        self.budget, self.prompts = MemoryBudget(options.request_memory), Prompts(tokenizer)
        self._turns = StreamWaker()
        self._arriving = 0  # accepted, but still being tokenized or compiled
        self._tokenizing = 0
        telemetry.metrics.watch(self.load)

    @property
    def model_info(self) -> ModelInfo:
        if self.pool.model_info is None:
            raise RequestError(
                ErrorKind.UNAVAILABLE, f"not ready: {self.unready}; try again shortly"
            )
        return self.pool.model_info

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
            "kv_tokens": blocks and self.model_info.limits.tokens_in(blocks),
            "kv_tokens_in_use": used and self.model_info.limits.tokens_in(used),
            "kv_usage": used and used / blocks,
            "ready_replicas": len(schedulers),
            "request_memory_usage": self.budget.used / self.budget.capacity,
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
        most = self.model_info.limits.max_concurrent_requests
        if self.draining:
            raise RequestError(ErrorKind.UNAVAILABLE, "the server is stopping")
        if count > most:
            raise invalid(
                "n",
                f"makes more replies than the {most} of --max-concurrent-requests",
            )
        if self.open_requests + count > most:
            raise RequestError(
                ErrorKind.OVERLOADED,
                f"the server is full (--max-concurrent-requests is {most}); try again shortly",
            )

    @contextlib.contextmanager
    def tokenizing(self) -> Iterator[TokenLimit]:
        """Counted apart, so that calls which only tokenize cannot crowd generation out."""
        if self._tokenizing >= _MAX_TOKENIZING:
            raise RequestError(
                ErrorKind.OVERLOADED,
                f"{_MAX_TOKENIZING} texts are being tokenized; try again shortly",
            )
        context = self.pool.model_info.limits.max_total_tokens if self.pool.model_info else 0
        self._tokenizing += 1
        try:
            yield TokenLimit(max(limits.MIN_TOKENIZE_TOKENS, context), "the limit for tokenizing")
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
        self, requests: Sequence[Request], call: Call, streams: bool, caps: Caps | None = None
    ) -> AsyncIterator[Job]:
        """Starts all of the requests or none; they may differ only in input and seed.
        Leaving the block stops whatever still runs."""
        served = self.model_info
        validation.check_settings(requests[0], served.vocab_size, caps or self.caps)
        mix = AdapterSet.of(requests[0], self.pool.adapters, served.info.layers)
        with self.pool.adapters.holding(set(mix.adapters)):
            with self._arrival(len(requests)):
                starts = await self._starts(requests, call, mix, streams)
            job = Job(self.pool.withdraw, self._turns, call.allowance)
            for request, start in zip(requests, starts, strict=True):
                Generation(job, request, start, self.tokenizer, Timeline(call))
            self.pool.submit(job.generations)
            call.generations = job.generations
            try:
                yield job
            finally:
                job.cancel()

    async def _starts(
        self, requests: Sequence[Request], call: Call, mix: AdapterSet, streams: bool
    ) -> list[ProcessedInput]:
        """One for each request. The choices for an input follow each other, and share one."""
        salt = mix.salt + (b"" if self._prefix_caching else secrets.token_bytes(16))
        grammars: dict[str, Grammar] = {}  # by source
        starts: list[ProcessedInput] = []
        field = "top_logprobs" if requests[0].top_logprobs else "n"
        prompt_tokens = scores_bytes = reply_bytes = 0
        for index, request in enumerate(requests):
            if index == 0 or request.input is not requests[index - 1].input:
                # Pay as we go, so that a call never holds many prompts that it has no room for.
                call.allowance.take(prompt_tokens * _BYTES_PER_PROMPT_TOKEN)
                prompt_tokens = 0
                start = await self._start(request, call, mix, salt, grammars)
            starts.append(start)
            sizes = request, len(start.prompt), start.budget
            prompt_tokens += len(start.prompt)
            scores_bytes += validation.certain_reply_bytes(*sizes, streams=True)
            reply_bytes += validation.certain_reply_bytes(*sizes, streams)
            validation.check_reply_bytes(field, reply_bytes, self.budget.max_reply_bytes)
        call.allowance.take(prompt_tokens * _BYTES_PER_PROMPT_TOKEN + scores_bytes)
        return starts

    async def _start(
        self,
        request: Request,
        call: Call,
        mix: AdapterSet,
        salt: bytes,
        grammars: dict[str, Grammar],
    ) -> ProcessedInput:
        served, allowance = self.model_info, call.allowance
        limit = TokenLimit(
            served.limits.max_input_tokens,
            "the limit that the context (--max-total-tokens) and --max-input-tokens set",
        )
        ids, text = await self.prompts.tokenize(
            request.input, request.add_special_tokens, call, limit, request.truncate
        )
        budget = validation.reply_budget(request, len(ids), served.limits, mix.passes)
        keys: list[bytes] = []

        def check_and_hash() -> None:
            validation.check_ids(validation.input_field(request.input), ids, served.vocab_size)
            extend_keys(keys, ids, served.limits.tables.block_size, salt)

        await allowance.run(len(ids) // 4, check_and_hash)
        shape, grammar = OutputFormat(request, text, self.tokenizer), None
        if shape.constrained:
            with fields_called(constraint="tools" if shape.calls_required else "constraint"):
                size = INLINE_SIZE + 1 + call.request_bytes // BYTES_PER_UNIT
                source = await allowance.run(size, shape.grammar)
                if source not in grammars:
                    grammars[source] = await self.compiler.compile(source, allowance)
            grammar = grammars[source]
        return ProcessedInput(ids, salt, keys, budget, mix, shape, grammar)
