"""The life of one model in the router: reading its files, running its replicas, and closing."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from shardline_proto import pooling_files
from shardline_proto import shard_pb2 as pb
from shardline_proto.text_files import FileError
from shardline_router.core.errors import StartupError
from shardline_router.core.loading import LoadRequest
from shardline_router.engine.engine import TASK_NAMES, Engine, EngineOptions
from shardline_router.replicas.pool import PoolOptions, ReplicaPool
from shardline_router.runtime import log_label
from shardline_router.runtime.budget import MemoryBudget
from shardline_router.runtime.stream_waker import StreamWaker
from shardline_router.telemetry.calls import Telemetry
from shardline_router.text.tokenizer import Tokenizer

__all__ = ["HostedModel", "LoadRequest", "ModelOptions", "Provider"]

_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelOptions:
    name: str
    path: Path  # a folder, or a GGUF file
    task: str  # as in --task
    tokenizer_settings: Path | None
    chat_template: Path | None
    tool_format: str | None
    engine: EngineOptions
    pool: PoolOptions
    origin: Any = None  # how the `Provider` recognizes the model


class Provider(Protocol):
    """Gets the files and the shards for the models that are loaded while serving."""

    restarts_shards: bool  # If not, whoever runs them may bring a failed model's shards back.
    is_restart: bool  # whether this router takes the place of one that served these models

    async def provide(self, request: LoadRequest, current: ModelOptions | None) -> ModelOptions:
        """Raises `RequestError`. `current` is the model that has the name now."""

    async def release(self, model: ModelOptions, keep: bool = False) -> None:
        """Returns once the model's shards have stopped, if they are the provider's.

        With `keep`, the model may still be passed to `provide`, until it is released again.
        """

    def notify(self, model: ModelOptions, event: str, **details: Any) -> None:
        """Passes on what the model's `ReplicaPool` reports, and when it is first `ready`."""

    def remember(self, models: Sequence["HostedModel"], is_labelled: bool) -> None:
        """Takes note of what is served now, adapters included, in case the router is restarted."""


class HostedModel:
    """Creating one takes seconds, and may be done on any thread. It raises `StartupError`."""

    def __init__(
        self,
        options: ModelOptions,
        provider: Provider,
        telemetry: Telemetry,
        memory_budget: MemoryBudget,
        waker: StreamWaker,
    ) -> None:
        self.options, self._provider = options, provider
        try:
            pooling = pooling_files.read(options.path, options.task)
        except FileError as error:
            raise StartupError(str(error)) from None
        tasks = {name: task for task, name in TASK_NAMES.items()}
        settings = replace(options.engine, task=tasks[pooling.task] if pooling else pb.GENERATE)
        tokenizer = Tokenizer(
            options.path, options.tokenizer_settings, options.tool_format, options.chat_template
        )
        pool = ReplicaPool(options.pool, options.name, tokenizer, telemetry, self._notify)
        self.engine = Engine(
            options.name, tokenizer, pool, telemetry, settings, memory_budget, waker
        )
        self.has_been_ready = False
        self.error: Exception | None = None  # what ended its replicas for good
        self._last_loss: str | None = None
        self._running: asyncio.Task[None] | None = None

    def start(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when readiness, `needs_restart` or `error` changes."""
        self._running = asyncio.create_task(self._run(on_change))

    async def wait_until_ready(self, patience: float) -> None:
        """Raises `StartupError` if a replica cannot form. Missing shards get `patience` seconds."""
        pool, waited = self.engine.pool, 0.0
        while not self.has_been_ready:
            if reason := self.engine.failure or self.error or self._last_loss:
                raise StartupError(str(reason))
            # Once the model is known, a replica is starting, and its session watches for progress.
            if pool.model_info is None and (waited > patience or pool.lasting_problems):
                raise StartupError(pool.unready)
            await asyncio.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS

    async def close(self, reason: str) -> None:
        """Fails the open requests, and lets go of the shards. Closing twice is harmless."""
        self.engine.failure = self.engine.failure or reason
        self.engine.pool.refuse_all(reason)
        if self._running:
            self._running.cancel()
            await asyncio.wait([self._running])
        await self.engine.pool.close(reason)
        await self.engine.compiler.close()

    async def _run(self, on_change: Callable[[], None]) -> None:
        log_label.model.set(self.engine.telemetry.label)
        pool = self.engine.pool
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(pool.run())
                while True:
                    await pool.changed.wait()
                    pool.changed.clear()
                    if pool.replicas and not self.has_been_ready:
                        self.has_been_ready = True
                        self._provider.notify(self.options, "ready")
                    on_change()
        except ExceptionGroup as group:
            error: Exception = group
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self.error = error if isinstance(error, StartupError) else group
            on_change()

    def _notify(self, event: str, **details: Any) -> None:
        if event == "lost":
            self._last_loss = details["reason"]
        self._provider.notify(self.options, event, **details)
