"""The models that the router serves: picks one for each call, and loads and unloads them."""

import asyncio
import contextlib
import gc
import json
import logging
import re
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from shardline_proto import shard_pb2 as pb
from shardline_router.adapters.adapter import Adapter
from shardline_router.core.errors import ErrorKind, RequestError, StartupError, excerpt, invalid
from shardline_router.core.loading import MAX_MODELS, MAX_REQUEST_CHARACTERS, LoadRequest
from shardline_router.engine.engine import ABILITIES, Engine
from shardline_router.engine.hosting import HostedModel, ModelOptions, Provider
from shardline_router.engine.picker_gauges import picker_gauges
from shardline_router.runtime import log_label, memory
from shardline_router.runtime.budget import MemoryBudget
from shardline_router.runtime.stream_waker import StreamWaker
from shardline_router.runtime.threads import in_daemon_thread
from shardline_router.telemetry.calls import Call, Telemetry

T = TypeVar("T")

_NAME = re.compile(r"[\w.:/@+-]{1,256}", re.ASCII)
_SHARD_PATIENCE_SECONDS = 10  # for the shards of a model that the admin API loads
_STOPPING = "the server is stopping"

log = logging.getLogger(__name__)


class Models:
    """Iterates over the engines, in the order in which their names were first loaded.

    All models share the memory budget. `changed` is set when any readiness may have changed.
    """

    def __init__(
        self,
        initial: Sequence[ModelOptions],
        provider: Provider,
        telemetry: Telemetry,
        request_memory: int,
    ) -> None:
        """Blocks while it reads the tokenizers. Raises `StartupError`."""
        self.telemetry, self.memory_budget = telemetry, MemoryBudget(request_memory)
        telemetry.exporter.memory_usage = lambda: self.memory_budget.used / request_memory
        telemetry.exporter.picker_gauges = lambda: picker_gauges([m.engine for m in self._open])
        self.changed = asyncio.Event()
        self.draining = False
        self._provider, self._waker = provider, StreamWaker()
        self._served: dict[str, HostedModel] = {}
        self._open: set[HostedModel] = set()  # with those that are loading, or finishing requests
        self._loading: set[str] = set()
        self._load_lock = asyncio.Lock()  # A model sizes its cache from what the others have left.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._has_been_ready = provider.is_restart
        for options in initial:
            try:
                model = self._read(options, telemetry.for_model(options.name))
                self._check_names(model)
            except (StartupError, RequestError) as error:
                raise self._named(options, error) from None
            self._open.add(model)
            self._serve(model)

    def __iter__(self) -> Iterator[Engine]:
        return iter([model.engine for model in self._served.values()])

    def find(
        self, name: str | None, task: pb.Task.ValueType | None = None, field: str = "model"
    ) -> Engine:
        """The engine of the model or the adapter that has this name. Raises `RequestError`.

        With no name, it is the first that has the task. With no task either, it is the first that
        generates, or else the first.
        """
        if name:
            if not (engine := self.owner_of(name)):
                known = [n for e in self for n in (e.model_id, *e.pool.adapters.named)]
                fix = f"use {excerpt(', '.join(known))}" if known else "no model is loaded"
                raise RequestError(
                    ErrorKind.NOT_FOUND, f"{excerpt(name)} is not served here; {fix}", field
                )
            if task is not None:
                engine.require(task)
            return engine
        engines = list(self)
        if not engines:
            raise RequestError(ErrorKind.UNAVAILABLE, "no model is loaded")
        able = [engine for engine in engines if engine.task == (task or pb.GENERATE)]
        if able or task is None:
            return (able or engines)[0]
        served = "; ".join(f"{e.model_id} can only {ABILITIES[e.task]}" for e in engines[:4])
        raise invalid(field, f"cannot be chosen, as none here can {ABILITIES[task]}: {served}")

    def pick(self, call: Call, name: str | None, task: pb.Task.ValueType | None = None) -> Engine:
        """Like `find`, but the engine lasts until the call ends, even if it is unloaded, and the
        call is reported as one to that model. `Engine.adapters_for_model` resolves an adapter."""
        engine = self.find(name, task)
        engine.hold(call)
        return engine

    def owner_of(self, name: str) -> Engine | None:
        if model := self._served.get(name):
            return model.engine
        return next((engine for engine in self if name in engine.pool.adapters.named), None)

    @property
    def unready(self) -> str | None:
        """Why the server should get no requests, or None if it is ready.

        At the start, every model must be ready, or held by other routers. After that one is
        enough, or a load balancer would take the healthy models away along with a failed one. So
        a router that joins others does not wait for a model whose shards are all down.
        """
        if self.draining:
            return _STOPPING
        reasons = {engine.model_id: reason for engine in self if (reason := engine.unready)}
        awaited = [engine for engine in self if engine.pool.is_shared] or list(self)
        is_starting = any(engine.unready and not engine.pool.is_standby for engine in awaited)
        if len(reasons) < len(self._served) and (self._has_been_ready or not is_starting):
            self._has_been_ready = True
            return None
        return self._join(reasons) or "no model is loaded"

    @property
    def needs_restart(self) -> str | None:
        """Why only a restart can help, if that is so for every model."""
        reasons = {e.model_id: reason for e in self if (reason := e.pool.needs_restart)}
        return self._join(reasons) if reasons and len(reasons) == len(self._served) else None

    async def load(self, request: LoadRequest) -> Engine:
        """Returns once the model serves. If it raises `RequestError`, nothing has changed.

        A model that it replaces finishes its open requests, and is then unloaded. A load goes on
        even if its caller stops waiting.
        """
        name = request.name or request.source
        if not name:
            raise invalid("source", "is needed: a Hub id, or a path in --model-folder")
        if not _NAME.fullmatch(name) and name not in self._served:
            raise invalid("name", "must be 1 to 256 letters, digits or ._:/@+-")
        request = replace(request, shards=list(request.shards), flags=dict(request.flags))
        if len(json.dumps(vars(request))) > MAX_REQUEST_CHARACTERS:
            raise invalid("flags", f"and the rest may have {MAX_REQUEST_CHARACTERS} characters")
        self._check_settled(name)
        if name in self._served and not request.replace:
            raise _conflict(f"{name!r} is loaded already; ask to replace it")
        if len(self._served.keys() | self._loading | {name}) > MAX_MODELS:
            raise RequestError(ErrorKind.OVERLOADED, f"{MAX_MODELS} models are loaded; unload one")
        self._loading.add(name)
        return await asyncio.shield(self._spawn(self._load(replace(request, name=name))))

    async def unload(self, name: str) -> None:
        """New calls cannot reach the model from now on. Returns once the open ones have ended, and
        its shards have stopped."""
        self._check_settled(name)
        if name not in self._served:
            known = excerpt(", ".join(self._served))
            raise RequestError(
                ErrorKind.NOT_FOUND, f"{excerpt(name)} is not among the models, {known}", "name"
            )
        model = self._served.pop(name)
        self._remember()
        self.changed.set()
        await asyncio.shield(self._spawn(self._retire(model)))

    async def load_adapter(
        self, call: Call, model: str | None, name: str, source: str, replace: bool
    ) -> Adapter:
        """By default it goes to the model that has an adapter of that name, or else to the first
        that generates."""
        owner = self.owner_of(name)
        engine = self.pick(call, model or (owner.model_id if owner else None), pb.GENERATE)
        if owner not in (None, engine):
            raise _conflict(f"{name!r} is taken by another model, or by one of its adapters")
        adapter = await engine.pool.adapters.load(name, source, replace)
        self._remember()
        return adapter

    def unload_adapter(self, name: str) -> None:
        self.find(name or " ", field="name").pool.adapters.unload(name)
        self._remember()

    def start(self) -> None:
        self._remember()
        for model in self._open:
            model.start(self.changed.set)

    def handle_failures(self) -> None:
        """Gives up each model whose replicas have ended with an error. Raises that error if the
        server has never been ready, or has no other model."""
        for model in list(self._served.values()):
            if not model.error or model.engine.failure:
                continue
            error, is_expected = model.error, isinstance(model.error, StartupError)
            if not self._has_been_ready or sum(not engine.failure for engine in self) == 1:
                raise self._named(model.options, error) if is_expected else error
            if not is_expected:
                log.error("the replicas of %s crashed", model.options.name, exc_info=error)
            self.give_up(model.options.origin, str(error) if is_expected else "see the log")

    def give_up(self, origin: object, reason: str) -> None:
        """Fails a model's requests. It stays listed, and says why, until it is loaded again."""
        for model in self._open:
            if model.options.origin == origin and not model.engine.failure:
                model.engine.failure = f"the model {model.options.name} has failed: {reason}"
                log.error("%s", model.engine.failure)
                self._spawn(self._after_failure(model))
        self.changed.set()

    def drain(self) -> None:
        self.draining = True
        for model in self._open:
            model.engine.draining = True
        self.changed.set()

    def refuse_all(self, reason: str) -> None:
        for model in self._open:
            model.engine.pool.refuse_all(reason)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(model.close(_STOPPING) for model in self._open))

    def _read(self, options: ModelOptions, telemetry: Telemetry) -> HostedModel:
        token = log_label.model.set(telemetry.label)
        try:
            return HostedModel(options, self._provider, telemetry, self.memory_budget, self._waker)
        finally:
            log_label.model.reset(token)

    def _check_settled(self, name: str) -> None:
        if self.draining:
            raise RequestError(ErrorKind.UNAVAILABLE, _STOPPING)
        if not self._has_been_ready:
            raise RequestError(ErrorKind.UNAVAILABLE, f"not ready: {self.unready}")
        if name in self._loading:
            raise _conflict(f"{excerpt(name)} is being loaded; try again when that has ended")

    def _check_names(self, model: HostedModel) -> None:
        """One name must lead to one model."""
        for name in (model.options.name, *model.engine.pool.adapters.named):
            if (owner := self.owner_of(name)) and owner.model_id != model.options.name:
                raise _conflict(f"{name!r} is taken by {owner.model_id}, or by one of its adapters")

    def _serve(self, model: HostedModel) -> None:
        engine = model.engine
        self._served[engine.model_id] = model
        engine.telemetry.metrics.loads.append(engine.load)
        self.telemetry.publish(engine.telemetry)
        self.changed.set()

    def _remember(self) -> None:
        self._provider.remember(list(self._served.values()), self.telemetry.exporter.labelled)

    async def _load(self, request: LoadRequest) -> Engine:
        current = self._served.get(request.name)
        try:
            async with self._load_lock, contextlib.AsyncExitStack() as undo:
                options = await self._provider.provide(
                    request, current.options if current else None
                )
                undo.push_async_callback(self._provider.release, options)
                model = await self._start(options, undo)
                await model.wait_until_ready(_SHARD_PATIENCE_SECONDS)
                self._check_names(model)
                undo.pop_all()
        except StartupError as error:
            raise invalid("source", f"could not be loaded: {error}") from None
        finally:
            self._loading.remove(request.name)
        self._swap_in(model)
        log.info("%s %s", "swapped" if current else "loaded", request.name)
        return model.engine

    async def _start(self, options: ModelOptions, undo: contextlib.AsyncExitStack) -> HostedModel:
        telemetry = self.telemetry.for_model(options.name)
        model = await in_daemon_thread(lambda: self._read(options, telemetry))
        self._open.add(model)
        undo.callback(self._open.discard, model)
        undo.push_async_callback(model.close, "the model could not be loaded")
        model.engine.draining = self.draining
        model.start(self.changed.set)
        return model

    def _swap_in(self, model: HostedModel) -> None:
        old = self._served.get(model.options.name)
        self._serve(model)
        self._remember()
        if old:
            self._spawn(self._retire(old))

    async def _retire(self, model: HostedModel) -> None:
        engine = model.engine
        await engine.wait_until_unused()
        await model.close("the model was unloaded")
        self._open.discard(model)
        engine.telemetry.metrics.forget(engine.load)
        if not engine.telemetry.metrics.loads:
            self.telemetry.unpublish(engine.telemetry)
        await self._provider.release(model.options)
        log.info(
            "unloaded %s",
            ("the earlier " if self.owner_of(engine.model_id) else "") + engine.model_id,
        )
        # An engine is full of reference cycles, and its tokenizer may take hundreds of megabytes.
        asyncio.get_running_loop().call_later(1, _free_memory)

    async def _after_failure(self, model: HostedModel) -> None:
        options = model.options
        await model.close(model.engine.failure or "")
        await self._provider.release(options, keep=True)
        if self._provider.restarts_shards:
            return
        # This does for one model what restarting the router would: it accepts new weights.
        async with contextlib.AsyncExitStack() as undo:
            await asyncio.sleep(options.pool.heartbeat_timeout)
            try:
                fresh = await self._start(options, undo)
            except StartupError as error:
                return log.error("%s cannot be opened again: %s", options.name, error)
            if self._served.get(options.name) is model:
                undo.pop_all()
                self._swap_in(fresh)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        def finished(task: "asyncio.Task[T]") -> None:
            self._tasks.discard(task)
            if task.cancelled() or not (error := task.exception()):
                return
            if isinstance(error, RequestError):
                log.warning("a model was not loaded: %s", excerpt(str(error)))
            else:
                log.error("loading or unloading a model failed", exc_info=error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task

    def _join(self, reasons: dict[str, str]) -> str:
        labelled = self.telemetry.exporter.labelled
        return "; ".join(f"{name}: " * labelled + reason for name, reason in reasons.items())

    def _named(self, options: ModelOptions, error: Exception) -> StartupError:
        return StartupError(self._join({options.name: str(error)}))


def _conflict(reason: str) -> RequestError:
    return RequestError(ErrorKind.CONFLICT, reason, "name")


def _free_memory() -> None:
    gc.collect()
    asyncio.get_running_loop().run_in_executor(None, memory.return_freed_memory)
