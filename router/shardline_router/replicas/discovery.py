"""Keeps asking the shards that are in no replica, so that they may start in any order."""

import asyncio
import logging
from collections.abc import Callable, Sequence

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import Address, Credentials
from shardline_router.replicas.handshake import assemble
from shardline_router.replicas.shard import Shard, resolve

_RETRY_SECONDS = 0.2
_SLOW_RETRY_SECONDS = 2.0  # once some replica serves, or for a name to gain addresses
_PROBE_SECONDS = 2.0

log = logging.getLogger(__name__)


class Discovery:
    def __init__(
        self,
        addresses: Sequence[Address],
        credentials: Credentials,
        objection: Callable[[pb.ShardInfo], str | None],
        start: Callable[[list[Shard]], None],
    ) -> None:
        self.problems: list[str] = []
        self._addresses, self._credentials = addresses, credentials
        self._objection, self._start = objection, start
        self._taken: dict[Address, str] = {}  # to the instance there
        self._reported: set[str] = set()
        self._wake = asyncio.Event()

    def give_back(self, shards: list[Shard]) -> None:
        instances = {self._taken[shard.address] for shard in shards}
        self._taken = {at: it for at, it in self._taken.items() if it not in instances}
        self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            await self._look()
            try:
                async with asyncio.timeout(_SLOW_RETRY_SECONDS if self._taken else _RETRY_SECONDS):
                    await self._wake.wait()
                await asyncio.sleep(_RETRY_SECONDS)
            except TimeoutError:
                pass

    async def _look(self) -> None:
        waits: list[str] = []
        refusals: list[str] = []
        shards: dict[Address, Shard] = {}
        resolved = await asyncio.gather(*map(resolve, self._addresses))
        for named, found in zip(self._addresses, resolved, strict=True):
            waits += [] if found else [f"{named.host} does not resolve"]
            for address in set(found) - self._taken.keys() - shards.keys():
                shards[address] = Shard(address, named.host, self._credentials)

        probes = [shard.refresh(_PROBE_SECONDS) for shard in shards.values()]
        answers = await asyncio.gather(*probes, return_exceptions=True)
        # One shard may answer at several addresses.
        free: dict[str, Shard] = {}
        for shard, answer in zip(shards.values(), answers, strict=True):
            if isinstance(answer, grpc.aio.AioRpcError):
                if answer.code() == grpc.StatusCode.UNAUTHENTICATED:
                    refusals.append(f"shard {shard.address} refuses: {answer.details()}")
                else:
                    secure = " (or its TLS differs)" if self._credentials.tls else ""
                    waits.append(f"shard {shard.address} does not answer yet{secure}")
            elif isinstance(answer, BaseException):
                raise answer
            elif answer.instance in self._taken.values():
                self._taken[shard.address] = answer.instance
            elif reason := self._objection(answer):
                refusals.append(f"shard {shard.address} is refused: {reason}")
            else:
                free.setdefault(answer.instance, shard)

        for team in assemble(free.values()):
            if isinstance(team, str):
                (refusals if "refused" in team else waits).append(team)
            # Asked again, as an earlier team of this round may have settled what is served.
            elif not any(self._objection(shard.info) for shard in team):
                self._start(team)
                for shard in team:
                    self._taken[shard.address] = shards.pop(shard.address).info.instance
        await asyncio.gather(*(shard.close() for shard in shards.values()))

        for refusal in set(refusals) - self._reported:
            log.error("%s", refusal)
        self._reported, self.problems = set(refusals), refusals + waits
