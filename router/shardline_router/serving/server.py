"""Builds the router from its options, and runs it: start, serve, drain, stop."""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shardline_router.api.options import ApiOptions
from shardline_router.core.errors import ErrorKind, RequestError, StartupError
from shardline_router.engine.engine import Engine, EngineOptions
from shardline_router.replicas.pool import Notify, PoolOptions, ReplicaPool
from shardline_router.runtime import memory
from shardline_router.serving.listeners import Listeners
from shardline_router.telemetry.calls import Telemetry, TraceOptions
from shardline_router.text.tokenizer import Tokenizer

_FLUSH_SECONDS = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RouterOptions:
    model_id: str
    model: Path  # a folder, or a GGUF file
    tokenizer_settings: Path | None
    chat_template: Path | None
    tool_format: str | None
    graceful_termination_timeout: float
    api: ApiOptions
    engine: EngineOptions
    pool: PoolOptions
    traces: TraceOptions
    dropped_log_lines: Callable[[], int]


class Router:
    """`run` serves until `drain` or `stop` is called. Create it inside the event loop."""

    def __init__(self, options: RouterOptions, notify: Notify) -> None:
        tokenizer = Tokenizer(
            options.model, options.tokenizer_settings, options.tool_format, options.chat_template
        )
        telemetry = Telemetry(options.model_id, options.traces)
        telemetry.metrics.watch_log(options.dropped_log_lines)
        self._pool = ReplicaPool(options.pool, options.model_id, tokenizer, telemetry, notify)
        self.engine = Engine(options.model_id, tokenizer, self._pool, telemetry, options.engine)
        self.listeners = Listeners(self.engine, options.api)
        self._drain_seconds = options.graceful_termination_timeout
        self._deadline = 0.0
        self._stop_reason = "the server is stopping"

    def drain(self) -> None:
        """Refuses new requests, and stops once the open ones are done or the time is up."""
        if not self.engine.draining:
            self.engine.draining = True
            self._deadline = time.monotonic() + self._drain_seconds
            self._pool.changed.set()

    def stop(self, reason: str | None = None) -> None:
        """Fails the open requests, and stops."""
        self.drain()
        self._deadline, self._stop_reason = 0.0, reason or self._stop_reason

    async def run(self, on_ready: Callable[[], None]) -> None:
        await self.listeners.start()
        gc.freeze()
        # A full step allocates fewer objects than this, so it frees them before any collection.
        gc.set_threshold(10_000)
        # While a worker thread runs Python, the event loop waits this long each time for the GIL.
        sys.setswitchinterval(0.0005)
        memory.disable_huge_pages()
        memory.limit_freed_memory()
        memory.return_freed_memory()  # Reading the vocabulary leaves much freed memory behind.
        try:
            async with asyncio.TaskGroup() as tasks:
                replicas = tasks.create_task(self._pool.run())
                await self._serve(on_ready)
                self._fail_open_calls(self._stop_reason)
                replicas.cancel()
        except ExceptionGroup as group:
            self._deadline = 0.0
            self._fail_open_calls("the router failed")
            error: Exception = group
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise (error if isinstance(error, StartupError) else group) from None
        finally:
            grace_left = self._deadline - time.monotonic()
            await self.listeners.stop(_FLUSH_SECONDS, max(_FLUSH_SECONDS, grace_left))
            self._pool.adapters.close()
            await self.engine.compiler.close()
            self.engine.telemetry.close()

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        announced = False
        while not self.engine.draining:
            await self._pool.changed.wait()
            self._pool.changed.clear()
            ready = self.engine.unready is None
            await self.listeners.set_health(ready, live=self._pool.needs_restart is None)
            if ready and not announced:
                announced = True
                on_ready()
        await self.listeners.set_health(ready=False, live=True)
        if self._num_active_calls() and time.monotonic() < self._deadline:
            log.info("finishing %d open requests", self._num_active_calls())
        while self._num_active_calls() and time.monotonic() < self._deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    def _num_active_calls(self) -> int:
        """Counts the calls whose request has arrived, and whose response is not yet fully sent."""
        return sum(not allowance.receiving for allowance in self.engine.memory_budget.allowances)

    def _fail_open_calls(self, reason: str) -> None:
        self._pool.refuse_all(reason)
        for allowance in list(self.engine.memory_budget.allowances):
            allowance.interrupt(RequestError(ErrorKind.UNAVAILABLE, reason))
