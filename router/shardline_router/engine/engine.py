"""Admits calls, and hands their requests to the replicas."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardline_router.adapters.adapter_set import AdapterSet
from shardline_router.core import limits
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.core.limits import Caps
from shardline_router.core.request import AdapterUse, ChoiceCounts, Request
from shardline_router.engine import validation
from shardline_router.engine.input_processor import InputProcessor
from shardline_router.generation.generation import Generation
from shardline_router.generation.job import Job
from shardline_router.grammar.compiler import Compiler
from shardline_router.replicas.handshake import ModelInfo
from shardline_router.replicas.pool import ReplicaPool
from shardline_router.runtime.budget import MemoryBudget
from shardline_router.runtime.stream_waker import StreamWaker
from shardline_router.runtime.workers import BYTES_PER_UNIT
from shardline_router.telemetry.calls import Call, Telemetry
from shardline_router.telemetry.timeline import Timeline
from shardline_router.text.length import TokenLimit
from shardline_router.text.tokenizer import Tokenizer

_MAX_TOKENIZE_CALLS = 128  # open at once

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineOptions:
    caps: Caps
    prefix_caching: bool
    grammars: bool
    compile_seconds: float
    request_memory: int  # in bytes
    generation_config: bool = True  # whether the checkpoint's sampling defaults apply


class Engine:
    """The one way from an API to the model.

    An API translates its call into `Request`s, passes them to `generate`, and translates the
    job's `Event`s back. Only the engine checks readiness and --max-concurrent-requests, so every
    API refuses the same calls. A refusal is a `RequestError`. The transports may refuse a call
    earlier, for its size or for lack of memory.
    """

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
        # By `Request`'s field names. The /v1 routes use them for what a call leaves unset.
        self.sampling_defaults = tokenizer.sampling_defaults if options.generation_config else {}
        if self.sampling_defaults:
            log.info(
                "the /v1 routes default to the checkpoint's %s (see --ignore-generation-config)",
                ", ".join(f"{name}={value:g}" for name, value in self.sampling_defaults.items()),
            )
        self.draining = False
        self.compiler = Compiler(tokenizer, options.grammars, options.compile_seconds)
        self.input_processor = InputProcessor(
            tokenizer, self.compiler, options.prefix_caching, options.grammars
        )
        self.memory_budget = MemoryBudget(options.request_memory)
        self._waker = StreamWaker()
        self._num_preparing = 0  # requests that are admitted but not yet submitted to the pool
        self._num_tokenize_calls = 0
        telemetry.metrics.watch(self.load)

    @property
    def model_info(self) -> ModelInfo:
        """Raises `RequestError` until the first replica has reported its model."""
        if self.pool.model_info is None:
            raise RequestError(
                ErrorKind.UNAVAILABLE, f"not ready: {self.unready}; try again shortly"
            )
        return self.pool.model_info

    @property
    def unready(self) -> str | None:
        """Why the server should get no new requests, or None if it is ready."""
        return "the server is stopping" if self.draining else self.pool.unready

    @property
    def open_requests(self) -> int:
        return self._num_preparing + len(self.pool)

    def load(self) -> dict[str, Any]:
        """The figures that the metrics and `Info` report: the replicas', and the engine's."""
        load = self.pool.load()
        return load | {
            "waiting_requests": self.open_requests - load["running_requests"],
            "request_memory_usage": self.memory_budget.used / self.memory_budget.capacity,
        }

    def adapters_for_model(self, name: str | None) -> list[AdapterUse]:
        """Resolves an API's `model` field: no adapter for the base model, or the one it names."""
        if not name or name == self.model_id:
            return []
        return [AdapterUse(self.pool.adapters.get(name, "model").name)]

    @contextlib.asynccontextmanager
    async def generate(
        self,
        call: Call,
        counts: ChoiceCounts,
        make_requests: Callable[[], Sequence[Request]],
        stream: bool,
        caps: Caps | None = None,
    ) -> AsyncIterator[Job]:
        """Starts all of a call's requests or none. Leaving the block stops those that still run.

        The call is admitted on `counts` alone, so a full server spends nothing more on it. Only
        then does `make_requests` run, possibly on a worker thread. It must return `best_of`
        requests in a row for each input, which differ in nothing but input and seed.
        """
        caps = caps or self.caps
        validation.check_counts(counts, stream, caps)
        with contextlib.ExitStack() as stack:
            with self._admit(counts):
                cost = call.request_bytes // BYTES_PER_UNIT
                requests = await call.allowance.run(cost, make_requests)
                model, registry = self.model_info, self.pool.adapters
                await call.allowance.run(
                    len(requests[0].allowed_token_ids) // 4,
                    lambda: validation.check_settings(requests[0], model.vocab_size, caps),
                )
                adapter_set = AdapterSet.of(requests[0], registry, model.info.layers)
                stack.enter_context(registry.holding(set(adapter_set.adapters)))
                inputs = await self.input_processor.process(
                    requests, counts.best_of, call, model, adapter_set, stream
                )
            # Nothing is awaited between here and `submit`, so no other call can take the capacity.
            job = Job(self.pool.withdraw, self._waker, call.allowance)
            generations = [
                Generation(job, request, processed, self.tokenizer, Timeline(call))
                for request, processed in zip(requests, inputs, strict=True)
            ]
            self.pool.submit(generations)
            call.generations = generations
            stack.callback(job.cancel)
            yield job

    @contextlib.contextmanager
    def admit_tokenize_call(self) -> Iterator[TokenLimit]:
        """Admits a call that only tokenizes, and yields its limit.

        Such calls have a count of their own, so that they cannot crowd out generation.
        """
        if self._num_tokenize_calls >= _MAX_TOKENIZE_CALLS:
            raise RequestError(
                ErrorKind.OVERLOADED,
                f"{_MAX_TOKENIZE_CALLS} texts are being tokenized; try again shortly",
            )
        context = self.pool.model_info.limits.max_total_tokens if self.pool.model_info else 0
        self._num_tokenize_calls += 1
        try:
            yield TokenLimit(max(limits.MIN_TOKENIZE_TOKENS, context), "the limit for tokenizing")
        finally:
            self._num_tokenize_calls -= 1

    @contextlib.contextmanager
    def _admit(self, counts: ChoiceCounts) -> Iterator[None]:
        """Counts the requests as open for the length of the block, or refuses them all."""
        capacity = self.model_info.limits.max_concurrent_requests
        if self.draining:
            raise RequestError(ErrorKind.UNAVAILABLE, "the server is stopping")
        validation.check_capacity(counts, capacity)
        num_requests = counts.num_inputs * counts.best_of
        if self.open_requests + num_requests > capacity:
            raise RequestError(
                ErrorKind.OVERLOADED,
                f"the server is full (--max-concurrent-requests is {capacity}); try again shortly",
            )
        self._num_preparing += num_requests
        try:
            yield
        finally:
            self._num_preparing -= num_requests
