"""One router's use of this shard: from its Allocate until its call ends."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_shard import device
from shardline_shard.adapters.store import Store
from shardline_shard.model.loaded import Model
from shardline_shard.parallel.group import Group

_STUCK_SECONDS = 30

log = logging.getLogger(__name__)


class Session:
    """Receives, computes and sends on three threads, so that the next step never waits for gRPC."""

    def __init__(
        self, model: Model, plan: pb.Allocate, group: Group, commands: Iterator[pb.Command]
    ) -> None:
        self.router = plan.router
        self._model, self._group = model, group
        self._ended = False
        self.adapters = Store(model)
        self._commands: SimpleQueue[pb.Command | None] = SimpleQueue()
        # What waits for each result, then why they ended.
        self.replies: SimpleQueue[Callable[[], pb.StepResult] | str] = SimpleQueue()
        self._worker = threading.Thread(target=self._work, args=(plan,), daemon=True)
        self._worker.start()
        threading.Thread(target=self._receive, args=(commands,), daemon=True).start()

    def _receive(self, commands: Iterator[pb.Command]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for command in commands:
                self._commands.put(command)
        self.close()

    def _work(self, plan: pb.Allocate) -> None:
        reason = "the session was closed"
        try:
            self._run(plan)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            if not self._ended:
                log.exception("a step failed")
        self._group.close()
        self.adapters.clear()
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
        self.replies.put(pb.StepResult)
        while (command := self._commands.get()) is not None and not self._ended:
            if command.drop_adapter:
                self.adapters.pop(command.drop_adapter, None)
                continue
            result = runner.submit(command.step)
            if self._group.rank == 0:
                self.replies.put(result)

    def close(self) -> None:
        """Returns once the device is free. A device that never frees ends the process."""
        self._ended = True
        self._group.abort()
        self._commands.put(None)
        while self._worker.is_alive():
            progress = self._model.decoder.ops.progress
            self._worker.join(_STUCK_SECONDS)
            if self._worker.is_alive() and progress == self._model.decoder.ops.progress:
                log.critical("a step has been stuck for %d s; exiting", _STUCK_SECONDS)
                os._exit(1)
