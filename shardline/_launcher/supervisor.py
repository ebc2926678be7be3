"""Runs the router, and the shards of each model that it serves or asks for.

Every wait here has a deadline, and none of them runs out while `serve` itself is suspended.
docs/recovery.md lists the states.
"""

import asyncio
import contextlib
import itertools
import logging
import signal
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardline._errors import CommandError
from shardline._launcher import sharing
from shardline._launcher.router import RouterProcess
from shardline._launcher.shards import ModelLaunch, ModelShards
from shardline_proto import scratch
from shardline_router.core.errors import RequestError, bugs_as_errors, invalid
from shardline_router.core.loading import LoadRequest
from shardline_router.runtime import awake
from shardline_router.runtime.threads import in_daemon_thread

_FLUSH_SECONDS = 10  # after the grace period: 2 s for last replies, 3 s for traces, 2 s for logs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    router_flags: Mapping[str, object]  # those of the whole server
    models: Sequence[ModelLaunch]
    is_list: bool  # whether a config file lists the models
    # Checks and downloads what the admin API asks for, given the model that has the name now. It
    # raises RequestError. None if there is no admin API.
    load: Callable[[LoadRequest, ModelLaunch | None], ModelLaunch] | None
    heartbeat_timeout: float
    graceful_termination_timeout: float
    max_restarts: int  # of the router
    on_serving: Callable[[str, str], None]  # gets the HTTP and gRPC addresses of each ready router


class Supervisor:
    """Runs until the router has exited for good.

    A model that fails before the server has first been ready stops everything. After that, only
    the failure of the last working model does.
    """

    def __init__(self, launch: Launch, sockets: scratch.HeldFolder) -> None:
        self._launch, self._sockets = launch, sockets
        self._models: dict[int, ModelShards] = {}  # by number
        self._numbers = itertools.count()
        self._router = RouterProcess(
            launch.router_flags, launch.heartbeat_timeout, launch.max_restarts
        )
        # What the next router must serve: each model's adapters, by the model's number. Until a
        # router has reported them they are None, which stands for those in the model's flags.
        self._served: dict[int, object] = {}
        self._is_labelled = launch.is_list
        self._signalled = self._stopping = False
        self._failure: str | None = None
        self._timers: list[asyncio.Task[None]] = []
        self._tasks = asyncio.TaskGroup()
        self._errands: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        launch = self._launch
        models = [self._add(model, launch.is_list) for model in launch.models]
        self._served = {model.number: None for model in models}
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        async with self._tasks:
            self._spawn(self._start_all([models[i] for i in sharing.start_order(launch.models)]))
            failure = await self._router.run(self._on_router_message, self._before_restart)
            for errand in self._errands:
                errand.cancel()
            await asyncio.gather(*(model.stop() for model in self._models.values()))
        if failure := self._failure or failure:
            raise CommandError(failure)

    def _add(self, launch: ModelLaunch, labelled: bool) -> ModelShards:
        number, timeout = next(self._numbers), self._launch.heartbeat_timeout
        self._models[number] = ModelShards(
            launch, number, launch.name * labelled, self._sockets, timeout, self._on_model_failure
        )
        return self._models[number]

    def _spawn(self, errand: Coroutine[None, None, None]) -> None:
        self._errands.add(task := self._tasks.create_task(errand))
        task.add_done_callback(self._errands.discard)

    async def _start_all(self, models: list[ModelShards]) -> None:
        launches, swaps = [model.launch for model in models], bool(self._launch.load)
        for i, model in enumerate(models):
            divisor = sharing.divisor_at_start(model.launch, launches[:i], launches[i + 1 :], swaps)
            model.start(self._tasks, divisor)
            if model.launch.gpus:  # The next one must see what this one leaves free.
                await model.served.wait()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTERM and not self._signalled:
            self._router.drain()
            seconds = self._launch.graceful_termination_timeout + _FLUSH_SECONDS
            self._timers.append(asyncio.create_task(self._limit_drain(seconds)))
        else:
            self._stop("the server is stopping")
        self._signalled = True

    async def _limit_drain(self, seconds: float) -> None:
        await awake.sleep(seconds)
        cause = f"did not stop within {seconds:g} s of SIGTERM"
        self._failure = self._failure or f"the router {cause}, and was killed"
        self._router.kill(cause)

    def _stop(self, reason: str) -> None:
        if not self._stopping:
            self._stopping = True
            self._router.stop(reason)

    def _give_up(self, reason: str) -> None:
        if not self._signalled:
            self._failure = self._failure or reason
        self._stop(reason)

    async def _before_restart(self) -> None:
        """Stops the models that were being loaded or unloaded, and forgets those that failed."""
        for errand in self._errands:
            errand.cancel()
        for number, model in list(self._models.items()):
            model.forget_router()
            if model.is_stopped or number not in self._served:
                self._served.pop(number, None)
                await self._models.pop(number).stop()

    def _on_router_message(self, message: dict[str, Any]) -> None:
        event, model = message["event"], self._models.get(message.get("model", -1))
        if event == "serving":
            self._launch.on_serving(message["http"], message["grpc"])
        elif event == "models":
            models = [
                {"model": number, "flags": self._models[number].router_flags, "adapters": adapters}
                for number, adapters in self._served.items()
                if not self._models[number].is_stopped
            ]
            self._router.send(
                "answer",
                question=message["question"],
                models=models,
                is_labelled=self._is_labelled,
                is_restart=self._router.has_served,
            )
        elif event == "served":
            self._served, self._is_labelled = dict(message["models"]), message["is_labelled"]
        elif event == "load":
            self._spawn(self._load(message["question"], LoadRequest(**message["request"]), model))
        elif event == "unload":
            self._spawn(self._unload(message["question"], model, message.get("keep", False)))
        elif model:
            model.on_router_message(message)

    async def _load(self, question: int, request: LoadRequest, current: ModelShards | None) -> None:
        """Answers once the shards have loaded their weights."""
        load = self._launch.load
        try:
            with bugs_as_errors():
                assert load
                launch = await in_daemon_thread(
                    lambda: load(request, current.launch if current else None)
                )
            running = [model.launch for model in self._models.values() if not model.is_stopped]
            model = self._add(launch, labelled=True)
            model.start(self._tasks, sharing.divisor_while_serving(launch, running))
            await model.settled.wait()
            if model.failure:
                await model.stop()
                del self._models[model.number]
                raise invalid("source", f"could not be loaded: {model.failure}")
            answer: dict[str, Any] = {"model": model.number, "flags": model.router_flags}
        except RequestError as error:
            answer = {"kind": error.kind.name, "refusal": error.reason, "field": error.field}
        self._router.send("answer", question=question, **answer)

    async def _unload(self, question: int, model: ModelShards | None, keep: bool) -> None:
        """`keep` is for a model that has failed, as loading it again will need its flags."""
        if model:
            await model.stop()
            if not keep:
                self._models.pop(model.number, None)
        self._router.send("answer", question=question)

    def _on_model_failure(self, model: ModelShards) -> None:
        working = [m for m in self._models.values() if m.has_served and not m.is_stopped]
        is_last = working == [model]
        if not self._router.has_served or is_last:
            name = f"{model.launch.name}: " * (self._launch.is_list or len(self._models) > 1)
            return self._give_up(f"{name}{model.failure}")
        model.is_stopped = True
        self._router.send("failed", model=model.number, reason=model.failure)


def supervise(launch: Launch) -> None:
    scratch.sweep()
    with contextlib.ExitStack() as stack:
        try:
            sockets = stack.enter_context(scratch.temporary_folder())
        except OSError as error:
            raise CommandError(scratch.explain(error)) from None
        stack.callback(scratch.sweep)  # a killed shard may leave adapter files behind
        asyncio.run(Supervisor(launch, sockets).run())
