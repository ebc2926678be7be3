"""Admits calls, and hands their requests to the replicas."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardline_proto import shard_pb2 as pb
from shardline_router.adapters.adapter_set import AdapterSet
from shardline_router.core import limits
from shardline_router.core.errors import ErrorKind, RequestError, excerpt, invalid
from shardline_router.core.limits import TGI_CAPS, Caps
from shardline_router.core.request import AdapterUse, ChoiceCounts, Request
from shardline_router.engine import validation
from shardline_router.engine.chat_images import ChatImages
from shardline_router.engine.input_processor import InputProcessor
from shardline_router.generation.generation import Generation
from shardline_router.generation.job import Job
from shardline_router.grammar.compiler import Compiler
from shardline_router.images.options import ImageOptions
from shardline_router.replicas.handshake import ModelInfo
from shardline_router.replicas.pool import ReplicaPool
from shardline_router.runtime.admission import Ticket, Tickets
from shardline_router.runtime.budget import Allowance, MemoryBudget
from shardline_router.runtime.stream_waker import StreamWaker
from shardline_router.runtime.workers import BYTES_PER_UNIT
from shardline_router.telemetry.calls import Call, Telemetry
from shardline_router.telemetry.timeline import Timeline
from shardline_router.text.length import TokenLimit
from shardline_router.text.tokenizer import Tokenizer

_MAX_TOKENIZE_CALLS = 128  # open at once
TASK_NAMES = {pb.GENERATE: "generate", pb.EMBED: "embed", pb.CLASSIFY: "classify"}  # as in --task
ABILITIES = {pb.GENERATE: "generate text", pb.EMBED: "embed", pb.CLASSIFY: "rerank or classify"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineOptions:
    caps: Caps
    prefix_caching: bool
    grammars: bool
    compile_seconds: float
    generation_config: bool = True  # whether the checkpoint's sampling defaults apply
    tgi_caps: Caps = TGI_CAPS
    images: ImageOptions = field(default_factory=ImageOptions)
    task: pb.Task.ValueType = (
        pb.GENERATE
    )  # according to the model's files; its shards have the last word
    model_sha: str | None = None  # the commit on the Hub


class Engine:
    """The one way from an API to a model. `Models.pick` gives a call its engine.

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
        memory_budget: MemoryBudget,
        waker: StreamWaker,
    ) -> None:
        self.model_id, self.tokenizer, self.pool = model_id, tokenizer, pool
        self.telemetry, self.caps = telemetry, options.caps
        self.options, self.created = options, int(time.time())
        # By `Request`'s field names. The /v1 routes use them for what a call leaves unset.
        self.sampling_defaults = tokenizer.sampling_defaults if options.generation_config else {}
        if self.sampling_defaults:
            log.info(
                "the /v1 routes default to the checkpoint's %s (see --ignore-generation-config)",
                ", ".join(f"{name}={value:g}" for name, value in self.sampling_defaults.items()),
            )
        self.draining = False
        self.failure: str | None = None  # why the model was given up, if it was
        grammars = options.grammars and options.task == pb.GENERATE
        self.compiler = Compiler(tokenizer, grammars, options.compile_seconds)
        images = ChatImages(tokenizer.path, tokenizer, options.images, lambda: self.model_info)
        self.input_processor = InputProcessor(
            tokenizer, self.compiler, options.prefix_caching, options.grammars, images
        )
        self.memory_budget, self._waker = memory_budget, waker  # All engines share these.
        self._holders: set[Allowance] = set()
        self._released = asyncio.Event()
        self._num_preparing = 0  # requests that are admitted but not yet submitted to the pool
        self._tickets, self._tokenize_tickets = Tickets(), Tickets()

    @property
    def task(self) -> pb.Task.ValueType:
        return self.pool.model_info.info.task if self.pool.model_info else self.options.task

    @property
    def takes_images(self) -> bool:
        model = self.pool.model_info
        return bool(model and model.limits.image_cache_tokens)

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
        """Why the model should get no new requests, or None if it is ready."""
        return "the server is stopping" if self.draining else self.failure or self.pool.unready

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

    def hold(self, call: Call) -> None:
        """Makes `wait_until_unused` wait for the end of the call, which counts as this model's."""
        call.assign(self.telemetry)
        allowance = call.allowance

        def release() -> None:
            self._holders.discard(allowance)
            self._released.set()

        if allowance in self.memory_budget.allowances:
            self._holders.add(allowance)
            allowance.on_close.append(release)

    async def wait_until_unused(self) -> None:
        while self._holders:
            self._released.clear()
            await self._released.wait()

    def require(self, task: pb.Task.ValueType) -> None:
        if task != self.task:
            raise invalid(
                "model",
                f"is {excerpt(self.model_id)}, which cannot {ABILITIES[task]}; it can only "
                f"{ABILITIES[self.task]}",
            )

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
        *,
        priority: int = 0,
    ) -> AsyncIterator[Job]:
        """Starts all of a call's requests or none. Leaving the block stops those that still run.

        The call is admitted on `counts` and `priority` alone, so a full server spends nothing more
        on it. Only then does `make_requests` run, possibly on a worker thread. It must return
        `best_of` requests in a row for each input, which differ in nothing but input and seed.
        """
        self.require(pb.GENERATE)
        caps = caps or self.caps
        validation.check_counts(counts, stream, caps)
        async with contextlib.AsyncExitStack() as stack:
            ticket = await stack.enter_async_context(self.admit(call, counts, priority))
            with self.preparing(ticket):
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
            # A resumed call may have replies that had finished already.
            unfinished = [generation for generation in generations if not generation.ended]
            self.pool.submit(unfinished)
            call.generations = unfinished
            ticket.num_open = lambda: sum([not generation.ended for generation in unfinished])
            stack.callback(job.cancel)
            yield job

    @contextlib.contextmanager
    def admit_tokenize_call(self, call: Call) -> Iterator[TokenLimit]:
        """Admits a call that only tokenizes, and yields its limit.

        Such calls have a count of their own, so that they cannot crowd out generation.
        """
        tickets, ticket = (
            self._tokenize_tickets,
            Ticket(call.tenant, 0, lambda: 1),
        )
        if not tickets.fits(ticket, tickets.num_open(), _MAX_TOKENIZE_CALLS):
            raise RequestError(
                ErrorKind.OVERLOADED,
                f"{_MAX_TOKENIZE_CALLS} texts are being tokenized; try again shortly",
                retry_after=tickets.seconds_until_room(ticket),
            )
        context = self.pool.model_info.limits.max_total_tokens if self.pool.model_info else 0
        with tickets.holding(ticket):
            yield TokenLimit(max(limits.MIN_TOKENIZE_TOKENS, context), "the limit for tokenizing")

    @contextlib.asynccontextmanager
    async def admit(self, call: Call, counts: ChoiceCounts, priority: int) -> AsyncIterator[Ticket]:
        """Counts the call against its tenant's limits for the length of the block, or refuses all
        its requests. The block must enter `preparing` before it awaits anything."""
        if reason := self.failure or self.pool.referral:
            raise RequestError(ErrorKind.UNAVAILABLE, reason)
        capacity = self.model_info.limits.max_concurrent_requests
        if self.draining:
            raise RequestError(ErrorKind.UNAVAILABLE, "the server is stopping")
        validation.check_capacity(counts, capacity)
        tenant, account, count = (
            call.tenant,
            call.allowance.account,
            counts.num_inputs * counts.best_of,
        )
        ticket = Ticket(tenant, tenant.allowed_priority(priority), lambda: count)
        if refusal := self._refusal(ticket, account.tickets, capacity):
            if tenant.has_neighbours:
                await asyncio.sleep(account.refusals.delay())
            raise refusal
        with self._tickets.holding(ticket), account.tickets.holding(ticket):
            yield ticket

    @contextlib.contextmanager
    def preparing(self, ticket: Ticket) -> Iterator[None]:
        """Counts the admitted requests as open, until the pool does."""
        count = ticket.num_open()
        self._num_preparing += count
        try:
            yield
        finally:
            self._num_preparing -= count

    def _refusal(self, ticket: Ticket, own: Tickets, capacity: int) -> RequestError | None:
        """`own` has the tenant's open calls, over all models."""
        count, limit = ticket.num_open(), ticket.tenant.max_open_requests
        if limit is not None and count > limit:
            return RequestError(
                ErrorKind.INVALID,
                f"the call asks for {count} replies, but this key may have only {limit} open "
                "(max_open_requests); ask for fewer at once",
            )
        if limit is not None and own.num_open() + count > limit:
            reason, tickets = f"this key is at its limit (max_open_requests is {limit})", own
        elif not (tickets := self._tickets).fits(ticket, self.open_requests, capacity):
            reason = f"the server is full (--max-concurrent-requests is {capacity})"
        else:
            return None
        seconds = tickets.seconds_until_room(ticket)
        return RequestError(
            ErrorKind.OVERLOADED, f"{reason}; try again shortly", retry_after=seconds
        )
