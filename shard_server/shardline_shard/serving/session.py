"""One router's use of this shard: from its Allocate until its call ends."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeAlias

import grpc

from shardline_proto import offload_pb2
from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.store import AdapterStore
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.models.pooling.loaded import PoolingModel, ops_of
from shardline_shard.offload.tiers import Tiers
from shardline_shard.offload.transfers import Transfers
from shardline_shard.ops.interface import Ops
from shardline_shard.runner import device
from shardline_shard.runner.base import AwaitResult, ModelRunner, no_masks
from shardline_shard.runner.drafting import DraftingRunner
from shardline_shard.runner.host import HostRunner
from shardline_shard.runner.pooling.runner import PoolingRunner
from shardline_shard.serving.outbox import Outbox

if TYPE_CHECKING:
    from shardline_shard.serving.spans import Spans

_STUCK_SECONDS = 30
_Runner: TypeAlias = ModelRunner[Any] | DraftingRunner

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _kernels_of_replica(ops: Ops[Any], config: pb.Allocate) -> Iterator[None]:
    """Runs the kernels that the replica agreed on. The next session's peers may agree on others."""
    own_fallbacks, own_choices = set(ops.fallbacks), dict(ops.kernel_choices)
    ops.fallbacks.update(config.fallbacks)
    for key in own_choices.keys() & set(config.kernel_choices):
        ops.kernel_choices[key] = config.kernel_choices[key]
    try:
        yield
    finally:
        ops.fallbacks -= set(config.fallbacks) - own_fallbacks
        ops.kernel_choices.update(own_choices)


class Session:
    """One thread receives commands and another runs them, so that a step never waits for gRPC.

    A third, gRPC's own in `ShardService.Run`, takes `replies` and sends them.
    """

    def __init__(
        self,
        model: Model | PoolingModel,
        draft: Model | None,
        config: pb.Allocate,
        group: TensorParallelGroup,
        commands: Iterator[pb.Command],
        tiers: Tiers | None = None,
    ) -> None:
        self.router = config.router
        self._model, self._draft, self._group = model, draft, group
        self._ops, self._ended = ops_of(model), False
        self.adapters = AdapterStore(model) if isinstance(model, Model) else None
        self._commands: SimpleQueue[pb.Command | pb.Step | None] = SimpleQueue()
        self._num_received_steps = self._num_started_steps = 0  # each has one thread that writes it
        self._masks: SimpleQueue[pb.Masks | None] = SimpleQueue()
        self._spans: Spans | None = None
        self._tiers = tiers
        self._transfers: Transfers | None = None  # from the answer to the Allocate on
        # For each message, a function that waits for it. Last comes why the session ended.
        self.replies: SimpleQueue[AwaitResult | str] = SimpleQueue()
        self._outbox = Outbox(self.replies)
        self._worker = threading.Thread(target=self._work, args=(config,), daemon=True)
        self._worker.start()
        threading.Thread(target=self._receive, args=(commands,), daemon=True).start()

    def _receive(self, commands: Iterator[pb.Command]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for command in commands:
                if command.HasField("step"):
                    self._num_received_steps += 1 + len(command.following)
                    for step in command.step, *command.following:
                        self._commands.put(step)
                elif not command.HasField("masks"):
                    self._commands.put(command)
                elif self._group.rank == 0:
                    self._masks.put(command.masks)
        self.close()

    def _work(self, config: pb.Allocate) -> None:
        reason = "the session was closed"
        try:
            with _kernels_of_replica(self._ops, config):
                self._run(config)
        except (LoadError, ConnectionError) as error:
            reason = str(error)  # which the router reports
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            if not self._ended:
                log.exception("a step failed")
        if self._transfers:
            self._transfers.close()
        self._group.close()
        if self.adapters:
            self.adapters.clear()
        if self._spans:
            self._spans.close()
        self.replies.put(reason)
        if not device.is_usable(self._ops.device):
            log.critical("the GPU failed; exiting")
            os._exit(1)
        device.release_memory()
        self._group.wait_until_released()  # the next session needs that memory

    def _run(self, config: pb.Allocate) -> None:
        device.set_current(self._ops.device)
        self._group.join()
        if isinstance(self._model, PoolingModel):
            self._pool(PoolingRunner(self._model, config, self._group))
        else:
            self._generate(self._model, config)

    def _commands_after_allocate(self) -> Iterator[pb.Command | pb.Step]:
        self.replies.put(lambda: pb.StepResult())  # an empty result answers the Allocate
        while (command := self._commands.get()) is not None and not self._ended:
            yield command

    def _pool(self, runner: PoolingRunner) -> None:
        for command in self._commands_after_allocate():
            if isinstance(command, pb.Step):
                raise ValueError("a model that pools cannot generate")
            if command.HasField("pool"):
                start = time.perf_counter()
                result = runner.step(command.pool)
                result.seconds = time.perf_counter() - start
                if self._group.rank == 0:
                    self._outbox.put_finished(result, num_queued_steps=0)

    def _generate(self, model: Model, config: pb.Allocate) -> None:
        assert self.adapters is not None
        adapters = self.adapters if config.adapter_values else None
        model_runner = device.runner(model, config, self._group, adapters)
        runner: _Runner = model_runner
        if config.draft_slots:
            drafter = device.create_drafter(self._draft, config) if self._draft else None
            runner = DraftingRunner(model_runner, drafter, self._group)
        if self._tiers:
            self._transfers = Transfers(self._tiers, model, config, model_runner.caches)
        if config.otlp_endpoint:
            from shardline_shard.serving.spans import Spans

            self._spans = Spans(config, self._group.rank)
        for command in self._commands_after_allocate():
            if isinstance(command, pb.Step):
                self._step(runner, command, ends_in_submit=isinstance(model_runner, HostRunner))
            elif command.HasField("transfers"):
                self._transfer(command.transfers)
            elif command.drop_adapter:
                self.adapters.pop(command.drop_adapter, None)
            elif self._spans:
                self._spans.report(command.trace_report)

    def _step(self, runner: _Runner, step: pb.Step, ends_in_submit: bool) -> None:
        self._num_started_steps += 1
        is_rank_0, start = self._group.rank == 0, time.time_ns()
        if step.HasField("transfers"):
            self._transfer(step.transfers)
        wait = runner.submit(step, self._next_masks if is_rank_0 and step.masked else no_masks)
        end = time.time_ns()
        if is_rank_0 and ends_in_submit:
            result = wait()
            result.seconds = (end - start) / 1e9
            self._outbox.put_finished(result, self._num_received_steps - self._num_started_steps)
        elif is_rank_0:
            self._outbox.put_running(wait, start)
        if self._spans:
            self._spans.count(step, start, end)

    def _transfer(self, transfers: offload_pb2.Transfers) -> None:
        if self._transfers:
            self._transfers.apply(transfers)

    def find_blocks(self, blocks: offload_pb2.BlockList) -> offload_pb2.FoundBlocks:
        if self._transfers:
            return self._transfers.find(blocks)
        return offload_pb2.FoundBlocks(tiers=bytes(len(blocks.groups)))

    def await_restore(self, restore: offload_pb2.RestoreId) -> offload_pb2.RestoreResult:
        if self._transfers:
            return self._transfers.await_restore(restore.id)
        return offload_pb2.RestoreResult()

    def _next_masks(self) -> pb.Masks:
        if (masks := self._masks.get()) is None:
            raise ConnectionError("the router has gone")
        return masks

    def close(self) -> None:
        """Returns once the device is free. If a step is stuck for good, the process exits."""
        self._ended = True
        if self._transfers:
            self._transfers.abort()
        self._group.abort()
        self._commands.put(None)
        self._masks.put(None)
        while self._worker.is_alive():
            progress = self._ops.progress
            self._worker.join(_STUCK_SECONDS)
            if self._worker.is_alive() and progress == self._ops.progress:
                log.critical("a step has been stuck for %d s; exiting", _STUCK_SECONDS)
                os._exit(1)
