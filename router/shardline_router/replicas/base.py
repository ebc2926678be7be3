"""One set of shards that serves, from their handshake until one of them is lost."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from shardline_proto import shard_pb2 as pb
from shardline_router.replicas.handshake import ModelInfo
from shardline_router.replicas.session import ReplicaLost, ReplicaSession
from shardline_router.replicas.shard import Shard
from shardline_router.runtime import awake


class ReplicaHandedOver(ReplicaLost):
    """Not a fault: the replica ends so that another router can have its shards."""


class Activity(NamedTuple):
    num_steps: int  # whose results have arrived
    waits_for_shards: bool  # false while no step is in flight, or the shards wait for the router


class BaseReplica(ABC):
    """Opens a session, and watches the shards while a subclass sends its steps. It runs once."""

    def __init__(
        self, shards: list[Shard], model_info: ModelInfo, heartbeat_timeout: float
    ) -> None:
        self.shards, self._model_info, self._timeout = shards, model_info, heartbeat_timeout
        self.limits = model_info.limits_on(shards)
        self._session = session = ReplicaSession(shards)
        self.collective, self.fallbacks = session.collective, session.fallbacks
        self.shares_a_gpu = session.shares_a_gpu
        self.leaving = asyncio.Event()  # Setting it ends `run` with ReplicaHandedOver.
        self.ended = asyncio.Event()

    @property
    @abstractmethod
    def activity(self) -> Activity: ...

    @property
    def totals(self) -> dict[str, int]:
        return {"steps": self.activity.num_steps}

    async def run(
        self, settings: pb.Allocate, on_ready: Callable[[], None], on_step: Callable[[], None]
    ) -> ReplicaLost:
        """Serves until the replica is lost, and returns why. `settings` has the fields that are
        the same for every replica."""
        allocate = self._sizes()
        allocate.MergeFrom(settings)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch_progress())
                await self._session.open(allocate)
                # Only rank 0 answers steps. Reading from the others notices when they fail.
                for rank in range(1, len(self.shards)):
                    tasks.create_task(self._session.read(rank))
                tasks.create_task(self._leave_when_asked())
                await self._serve(tasks, on_ready, on_step)
        except* ReplicaLost as losses:
            lost = losses.exceptions[0]
        finally:
            self._session.close()
            self.ended.set()
        assert isinstance(lost, ReplicaLost)
        if not isinstance(lost, ReplicaHandedOver):
            self._count_lost_steps()
        return lost

    async def flush(self) -> None:  # noqa: B027 - by default there is nothing to save
        """Saves what the end of the session would lose. It is called before a planned end."""

    async def _leave_when_asked(self) -> NoReturn:
        await self.leaving.wait()
        await self.flush()
        raise ReplicaHandedOver("another router needs it")

    def _sizes(self) -> pb.Allocate:
        full = self._model_info.limits
        return pb.Allocate(
            blocks=self.limits.blocks,
            state_blocks=self.limits.state_blocks,
            slots=full.slots,
            max_sequence_tokens=full.max_total_tokens,
            max_step_tokens=full.max_step_tokens,
            vocab_size=self._model_info.vocab_size,
            image_cache_tokens=full.image_cache_tokens,
        )

    @abstractmethod
    async def _serve(
        self, tasks: asyncio.TaskGroup, on_ready: Callable[[], None], on_step: Callable[[], None]
    ) -> NoReturn:
        """Runs until it, or one of the tasks that it adds to `tasks`, raises ReplicaLost."""

    @abstractmethod
    def _count_lost_steps(self) -> None: ...

    async def _watch_progress(self) -> NoReturn:
        """A step may take any time, as long as every shard answers and kernels keep finishing."""
        last_seen, num_stalls = None, 0
        while True:
            is_waiting = self.activity.waits_for_shards
            await asyncio.sleep(self._timeout / (awake.CHECKS if is_waiting else 1))
            infos = await self._session.refresh(self._timeout)
            activity = self.activity
            seen = (activity, [info.progress for info in infos])
            if seen != last_seen or not activity.waits_for_shards:
                last_seen, num_stalls = seen, 0
            elif (num_stalls := num_stalls + 1) >= awake.CHECKS:
                raise ReplicaLost(f"a step made no progress for {self._timeout:g} s", self.shards)
