"""One router's use of this shard: from its Allocate until its call ends."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.store import Store
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.sampling import Runner
from shardline_shard.runner import device
from shardline_shard.runner.drafting import Drafting

if TYPE_CHECKING:
    from shardline_shard.serving.spans import Spans

_STUCK_SECONDS = 30

log = logging.getLogger(__name__)


class Session:
    """Receives, computes and sends on three threads, so that the next step never waits for gRPC."""

    def __init__(
        self,
        model: Model,
        draft: Model | None,
        plan: pb.Allocate,
        group: TensorParallelGroup,
        commands: Iterator[pb.Command],
    ) -> None:
        self.router = plan.router
        self._model, self._draft, self._group = model, draft, group
        self._last_result = 0
        self._ended = False
        self.adapters = Store(model)
        self._commands: SimpleQueue[pb.Command | None] = SimpleQueue()
        self._masks: SimpleQueue[pb.Masks | None] = SimpleQueue()
        self._spans: Spans | None = None
        # What waits for each result, then why they ended.
        self.replies: SimpleQueue[Callable[[], pb.StepResult] | str] = SimpleQueue()
        self._worker = threading.Thread(target=self._work, args=(plan,), daemon=True)
        self._worker.start()
        threading.Thread(target=self._receive, args=(commands,), daemon=True).start()

    def _receive(self, commands: Iterator[pb.Command]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for command in commands:
                if not command.HasField("masks"):
                    self._commands.put(command)
                elif self._group.rank == 0:
                    self._masks.put(command.masks)
        self.close()

    def _work(self, plan: pb.Allocate) -> None:
        reason = "the session was closed"
        try:
            self._run(plan)
        except (LoadError, ConnectionError) as error:
            reason = str(error)  # which the router reports
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            if not self._ended:
                log.exception("a step failed")
        self._group.close()
        self.adapters.clear()
        if self._spans:
            self._spans.close()
        self.replies.put(reason)
        if not device.works(self._model.decoder.ops.device):
            log.critical("the GPU failed; exiting")
            os._exit(1)
        device.release()

    def _run(self, plan: pb.Allocate) -> None:
        device.enter(self._model)
        self._group.join()
        runner = device.runner(
            self._model, plan, self._group, self.adapters if plan.adapter_values else None
        )
        if plan.draft_slots:
            drafter = device.drafter(self._draft, plan) if self._draft else None
            runner = Drafting(runner, drafter, self._group)
        if plan.otlp_endpoint:
            from shardline_shard.serving.spans import Spans

            self._spans = Spans(plan, self._group.rank)
        self.replies.put(pb.StepResult)
        while (command := self._commands.get()) is not None and not self._ended:
            if command.drop_adapter:
                self.adapters.pop(command.drop_adapter, None)
            elif command.HasField("step"):
                self._step(runner, command.step)
            elif self._spans:
                self._spans.report(command.trace_report)

    def _step(self, runner: Runner, step: pb.Step) -> None:
        leads, start = self._group.rank == 0, time.time_ns()
        result = runner.submit(step, self._next_masks if leads and step.masked else pb.Masks)
        if leads:
            self.replies.put(partial(self._timed, result, start))
        if self._spans:
            self._spans.count(step, start, time.time_ns())

    def _timed(self, wait: Callable[[], pb.StepResult], start: int) -> pb.StepResult:
        result = wait()
        # On a GPU a step is queued while the last one still runs.
        start, self._last_result = max(start, self._last_result), time.time_ns()
        result.seconds = (self._last_result - start) / 1e9
        return result

    def _next_masks(self) -> pb.Masks:
        if (masks := self._masks.get()) is None:
            raise ConnectionError("the router has gone")
        return masks

    def close(self) -> None:
        """Returns once the device is free. A device that never frees ends the process."""
        self._ended = True
        self._group.abort()
        self._commands.put(None)
        self._masks.put(None)
        while self._worker.is_alive():
            progress = self._model.decoder.ops.progress
            self._worker.join(_STUCK_SECONDS)
            if self._worker.is_alive() and progress == self._model.decoder.ops.progress:
                log.critical("a step has been stuck for %d s; exiting", _STUCK_SECONDS)
                os._exit(1)
