"""Keeps addresses that drop packets from slowing discovery down."""

import asyncio
from collections.abc import Callable, Container

import grpc

from shardline_proto.link import Address
from shardline_router.replicas.shard import Shard


def is_silence(error: grpc.aio.AioRpcError) -> bool:
    """A shard that has crashed refuses connections, whereas a cut link gives no answer at all."""
    return error.code() == grpc.StatusCode.DEADLINE_EXCEEDED


class SilentAddresses:
    """Probes them in the background, and calls `on_answer` when one is no longer silent.

    If every round waited for their timeouts, this router would miss its turn at a free replica.
    """

    def __init__(self, probe_seconds: float, on_answer: Callable[[], None]) -> None:
        self._probe_seconds, self._on_answer = probe_seconds, on_answer
        self._tasks: dict[Address, asyncio.Task[None]] = {}

    def __contains__(self, address: Address) -> bool:
        return address in self._tasks

    def add(self, shard: Shard) -> None:
        self._tasks[shard.address] = asyncio.create_task(self._probe(shard))

    def keep(self, addresses: Container[Address]) -> None:
        """Stops probing all others."""
        for address in [address for address in self._tasks if address not in addresses]:
            self._tasks.pop(address).cancel()

    async def _probe(self, shard: Shard) -> None:
        while await self._is_silent(shard.reconnected()):
            pass
        del self._tasks[shard.address]
        self._on_answer()

    async def _is_silent(self, connection: Shard) -> bool:
        try:
            await connection.refresh(self._probe_seconds)
        except grpc.aio.AioRpcError as error:
            return is_silence(error)
        finally:
            await connection.close()
        return False
