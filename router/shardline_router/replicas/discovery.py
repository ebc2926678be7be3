"""Keeps asking the shards that are in no replica, so that they may start in any order."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import Address, Credentials
from shardline_router.replicas.handshake import Problem, ProblemKind, assemble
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
        router_id: str,
        objection: Callable[[pb.ShardInfo], str | None],
        start: Callable[[list[Shard]], None],
    ) -> None:
        self.problems: list[Problem] = []  # as the last round found them, the worst first
        self._addresses, self._credentials, self._router_id = addresses, credentials, router_id
        self._objection, self._start = objection, start
        self._taken: dict[Address, str] = {}  # to the instance there
        # By the instances that tried. Each lasts until they succeed, or one of them is gone.
        self._failed_starts: dict[frozenset[str], Problem] = {}
        self._reported: set[str] = set()
        self._wake = asyncio.Event()

    def started(self, shards: list[Shard]) -> None:
        self._failed_starts.pop(_instances(shards), None)

    def give_back(self, shards: list[Shard], start_failure: str | None = None) -> None:
        instances = {self._taken[shard.address] for shard in shards}
        self._taken = {at: it for at, it in self._taken.items() if it not in instances}
        if start_failure:
            reason = f"a replica could not start: {start_failure}"
            problem = Problem(ProblemKind.CANNOT_JOIN, reason, shards)
            self._failed_starts.setdefault(_instances(shards), problem)
        self._wake.set()

    async def pause(self) -> None:
        """Until the next round is due."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SLOW_RETRY_SECONDS if self._taken else _RETRY_SECONDS):
                await self._wake.wait()
            await asyncio.sleep(_RETRY_SECONDS)

    async def look(self) -> None:
        """One round: starts the replicas that can form, and finds out why the others cannot."""
        self._wake.clear()
        present = set(self._taken.values())
        problems: list[Problem] = []
        shards: dict[Address, Shard] = {}
        resolved = await asyncio.gather(*map(resolve, self._addresses))
        for named, found in zip(self._addresses, resolved, strict=True):
            if not found:
                problems.append(Problem(ProblemKind.ABSENT, f"{named.host} does not resolve"))
            for address in set(found) - self._taken.keys() - shards.keys():
                shards[address] = Shard(address, named.host, self._credentials)

        probes = [shard.refresh(_PROBE_SECONDS, measure_memory=True) for shard in shards.values()]
        answers = await asyncio.gather(*probes, return_exceptions=True)
        # One shard may answer at several addresses.
        free: dict[str, Shard] = {}
        for shard, answer in zip(shards.values(), answers, strict=True):
            if isinstance(answer, grpc.aio.AioRpcError):
                problems.append(self._unanswered(shard, answer))
            elif isinstance(answer, BaseException):
                raise answer
            elif answer.instance in self._taken.values():
                self._taken[shard.address] = answer.instance
            elif answer.router not in ("", self._router_id):
                reason = f"shard {shard.address} is refused: it serves another router"
                problems.append(Problem(ProblemKind.BUSY, reason, [shard]))
            elif objection := self._objection(answer):
                reason = f"shard {shard.address} is refused: {objection}"
                problems.append(Problem(ProblemKind.REFUSED, reason, [shard]))
            else:
                free.setdefault(answer.instance, shard)

        for team in assemble(free.values()):
            if isinstance(team, Problem):
                problems.append(team)
            # Asked again, as an earlier team of this round may have settled what is served.
            elif not any(self._objection(shard.info) for shard in team):
                self._start(team)
                for shard in team:
                    self._taken[shard.address] = shards.pop(shard.address).info.instance
        await asyncio.gather(*(shard.close() for shard in shards.values()))

        present |= free.keys()
        self._failed_starts = {
            team: problem for team, problem in self._failed_starts.items() if team <= present
        }
        problems += self._failed_starts.values()
        self.problems = sorted(problems, key=lambda problem: not problem.kind.blocks)
        self._report()
        await self.tell_shards()

    async def tell_shards(self, giving_up: bool = False) -> None:
        """A shard that is told why it is not used exits, if a new start of it could help."""

        async def tell(shard: Shard, problem: Problem) -> None:
            # A new router could accept a shard that this one refused, so that shard may stay.
            must_exit = giving_up and problem.kind is ProblemKind.CANNOT_JOIN
            refusal = pb.Refusal(router=self._router_id, reason=problem.reason, must_exit=must_exit)
            connection = Shard(shard.address, shard.name, self._credentials)
            with contextlib.suppress(grpc.aio.AioRpcError):
                await connection.refuse(refusal, _PROBE_SECONDS)
            await connection.close()

        blocking = [problem for problem in self.problems if problem.kind.blocks]
        await asyncio.gather(*(tell(s, problem) for problem in blocking for s in problem.shards))

    def _unanswered(self, shard: Shard, error: grpc.aio.AioRpcError) -> Problem:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return Problem(ProblemKind.REFUSED, f"shard {shard.address} refuses: {error.details()}")
        secure = " (or its TLS differs)" if self._credentials.tls else ""
        reason = f"shard {shard.address} does not answer yet{secure}"
        return Problem(ProblemKind.ABSENT, reason, [shard])

    def _report(self) -> None:
        """Logs each problem once, except that shards are still missing, which is normal."""
        normal = (ProblemKind.ABSENT, ProblemKind.INCOMPLETE)
        reasons = {problem.reason for problem in self.problems if problem.kind not in normal}
        for reason in reasons - self._reported:
            log.error("%s", reason)
        self._reported = reasons


def _instances(shards: list[Shard]) -> frozenset[str]:
    return frozenset(shard.info.instance for shard in shards)
