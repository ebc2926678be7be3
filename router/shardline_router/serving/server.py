"""Builds the router from its options, and runs it: start, serve, drain, stop."""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardline_router.api.options import ApiOptions
from shardline_router.core.errors import ErrorKind, RequestError, StartupError
from shardline_router.engine.hosting import ModelOptions, Provider
from shardline_router.engine.models import Models
from shardline_router.runtime import memory
from shardline_router.serving.listeners import Listeners
from shardline_router.telemetry.calls import Telemetry, TraceOptions

_FLUSH_SECONDS = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RouterOptions:
    models: Sequence[ModelOptions]
    is_list: bool  # whether a config file lists them; then even a single one is labelled
    graceful_termination_timeout: float
    request_memory: int  # in bytes
    api: ApiOptions
    traces: TraceOptions
    dropped_log_lines: Callable[[], int]


class Router:
    """`run` serves until `drain` or `stop` is called. Create it inside the event loop."""

    def __init__(self, options: RouterOptions, provider: Provider) -> None:
        gc.freeze()  # This comes before the models, so that one that is unloaded can be freed.
        telemetry = Telemetry("" if options.is_list else options.models[0].name, options.traces)
        telemetry.exporter.dropped_log_lines = options.dropped_log_lines
        self.models = Models(options.models, provider, telemetry, options.request_memory)
        self.listeners = Listeners(self.models, options.api)
        self._drain_seconds = options.graceful_termination_timeout
        self._deadline = 0.0
        self._stop_reason = "the server is stopping"

    def drain(self) -> None:
        """Refuses new requests, and stops once the open ones are done or the time is up."""
        if not self.models.draining:
            self.models.drain()
            self._deadline = time.monotonic() + self._drain_seconds

    def stop(self, reason: str | None = None) -> None:
        """Fails the open requests, and stops."""
        self.drain()
        self._deadline, self._stop_reason = 0.0, reason or self._stop_reason

    async def run(self, on_ready: Callable[[], None]) -> None:
        await self.listeners.start()
        # A full step allocates fewer objects than this, so it frees them before any collection.
        gc.set_threshold(10_000)
        # While a worker thread runs Python, the event loop waits this long each time for the GIL.
        sys.setswitchinterval(0.0005)
        memory.disable_huge_pages()
        memory.limit_freed_memory()
        memory.return_freed_memory()  # Reading the vocabulary leaves much freed memory behind.
        try:
            self.models.start()
            await self._serve(on_ready)
            self._fail_open_calls(self._stop_reason)
            await asyncio.gather(*(engine.pool.flush() for engine in self.models))
        except Exception as error:
            self._deadline = 0.0
            if not isinstance(error, StartupError):  # It may be restarted, so streams can resume.
                await self.listeners.drop_grpc_calls()
            self._fail_open_calls("the router failed")
            raise
        finally:
            grace_left = self._deadline - time.monotonic()
            await self.listeners.stop(_FLUSH_SECONDS, max(_FLUSH_SECONDS, grace_left))
            await self.models.close()
            self.models.telemetry.close()

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        announced = False
        while not self.models.draining:
            await self.models.changed.wait()
            self.models.changed.clear()
            self.models.handle_failures()
            ready = self.models.unready is None
            await self.listeners.set_health(ready, live=self.models.needs_restart is None)
            if ready and not announced:
                announced = True
                on_ready()
        await self.listeners.set_health(ready=False, live=True)
        if self._num_active_calls() and time.monotonic() < self._deadline:
            log.info("finishing %d open requests", self._num_active_calls())
        while True:
            for engine in self.models:
                engine.pool.drain(has_open_requests=engine.open_requests > 0)
            if not self._num_active_calls() or time.monotonic() >= self._deadline:
                return
            await asyncio.sleep(0.05)

    def _num_active_calls(self) -> int:
        """Counts the calls whose request has arrived, and whose response is not yet fully sent."""
        return sum(not allowance.receiving for allowance in self.models.memory_budget.allowances)

    def _fail_open_calls(self, reason: str) -> None:
        self.models.refuse_all(reason)
        for allowance in list(self.models.memory_budget.allowances):
            allowance.interrupt(RequestError(ErrorKind.UNAVAILABLE, reason))
