"""Keeps the adapters on one replica's shards equal to those in the registry."""

import asyncio
from collections.abc import Callable

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_router.adapters.adapter import Adapter
from shardline_router.adapters.registry import AdapterRegistry
from shardline_router.core.errors import StartupError
from shardline_router.replicas.session import ReplicaLost
from shardline_router.replicas.shard import Shard
from shardline_router.scheduling.residency import AdapterResidency

_LOAD_SECONDS = 600
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNKNOWN)


class AdapterSync:
    """Loads go to the shards in calls of their own. Drops must follow the steps that used the
    adapter, so the step loop sends them: `wake` tells it to call `take_commands`."""

    def __init__(
        self,
        shards: list[Shard],
        registry: AdapterRegistry,
        residency: AdapterResidency,
        wake: Callable[[], None],
    ) -> None:
        self._shards, self._registry = shards, registry
        self._residency, self._wake = residency, wake
        self._loaded: set[Adapter] = set()  # including those on their way
        self._drops: list[pb.Command] = []
        self._failure: str | None = None  # set if a shard neither took nor refused an adapter

    async def load(self, adapter: Adapter) -> None:
        """Sets the adapter's `info` or `refusal`. Any other outcome ends the replica."""
        self._loaded.add(adapter)
        calls = (shard.load_adapter(adapter.chunks(), _LOAD_SECONDS) for shard in self._shards)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        for shard, answer in zip(self._shards, answers, strict=True):
            if isinstance(answer, pb.AdapterInfo):
                adapter.info = answer
            elif isinstance(answer, grpc.aio.AioRpcError) and answer.code() in _REFUSALS:
                adapter.refusal = answer.details()
            else:
                self._loaded.discard(adapter)
                why = answer.details() if isinstance(answer, grpc.aio.AioRpcError) else repr(answer)
                self._failure = (
                    f"sending the adapter {adapter.name!r} to shard {shard.address} failed: {why}"
                )
                self._wake()

    def drop(self, adapter: Adapter) -> None:
        self._loaded.discard(adapter)
        self._drops.append(pb.Command(drop_adapter=adapter.id))
        self._residency.forget(adapter.id)
        self._wake()

    async def catch_up(self) -> None:
        """Gives new shards every adapter, including those that are added in the meantime."""
        registry = self._registry
        while adapter := next((live for live in registry.live if live not in self._loaded), None):
            was_accepted = bool(adapter.info.kind)  # by another replica
            with registry.holding({adapter}):
                await self.load(adapter)
            self._raise_failure()
            reason = adapter.refusal or registry.misfit([adapter])
            if reason and was_accepted:
                adapter.refusal = None
                raise ReplicaLost(f"it refuses the adapter {adapter.name!r}: {reason}")
            if reason and registry.named.get(adapter.name) is adapter:
                raise StartupError(f"the adapter {adapter.name!r} is refused: {reason}")
        for adapter in self._loaded.difference(registry.live):
            self.drop(adapter)

    def take_commands(self) -> list[pb.Command]:
        """The drops to send. Raises ReplicaLost if a load has failed."""
        self._raise_failure()
        drops, self._drops = self._drops, []
        return drops

    def _raise_failure(self) -> None:
        if self._failure:
            raise ReplicaLost(self._failure)
