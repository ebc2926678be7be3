"""Polls the shards that are in no replica, so that shards and router may start in any order."""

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
_SLOW_RETRY_SECONDS = 2.0  # while a replica serves
_PROBE_SECONDS = 2.0

log = logging.getLogger(__name__)


class Discovery:
    """Passes each complete set of shards to `start`, and leaves them alone until `release`.

    The caller runs rounds of `look` and `pause`. A host name may stand for many shards, and is
    resolved again in each round.
    """

    def __init__(
        self,
        addresses: Sequence[Address],
        credentials: Credentials,
        router_id: str,
        refusal_reason: Callable[[pb.ShardInfo], str | None],
        start: Callable[[list[Shard]], None],
    ) -> None:
        self.problems: list[Problem] = []  # from the last round, the lasting ones first
        self._addresses, self._credentials, self._router_id = addresses, credentials, router_id
        self._refusal_reason, self._start = refusal_reason, start
        self._in_replicas: dict[Address, str] = {}  # the shard's instance id, by address
        # By the instance ids of shards that failed to start together. An entry stays until they
        # succeed, or one of them is gone.
        self._failed_starts: dict[frozenset[str], Problem] = {}
        self._reported: set[str] = set()
        self._probed: dict[Address, Shard] = {}  # in the current round
        self._wake = asyncio.Event()

    def started(self, shards: list[Shard]) -> None:
        self._failed_starts.pop(_instances(shards), None)

    def release(self, shards: list[Shard], start_failure: str | None = None) -> None:
        """Resumes polling the shards of a replica that has ended."""
        instances = {self._in_replicas[shard.address] for shard in shards}
        self._in_replicas = {at: id for at, id in self._in_replicas.items() if id not in instances}
        if start_failure:
            reason = f"a replica could not start: {start_failure}"
            problem = Problem(ProblemKind.CANNOT_JOIN, reason, shards)
            self._failed_starts.setdefault(_instances(shards), problem)
        self._wake.set()

    async def close(self) -> None:
        """Closes the connections of a round that was cancelled."""
        await asyncio.gather(*(shard.close() for shard in self._probed.values()))

    async def pause(self) -> None:
        """Waits until the next round is due."""
        seconds = _SLOW_RETRY_SECONDS if self._in_replicas else _RETRY_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wake.wait()
            await asyncio.sleep(_RETRY_SECONDS)

    async def look(self) -> None:
        """One round: starts the replicas that can form, and finds out why the others cannot."""
        self._wake.clear()
        present = set(self._in_replicas.values())
        problems: list[Problem] = []
        shards = self._probed = {}
        resolved = await asyncio.gather(*map(resolve, self._addresses))
        for named, found in zip(self._addresses, resolved, strict=True):
            if not found:
                problems.append(Problem(ProblemKind.ABSENT, f"{named.host} does not resolve"))
            for address in set(found) - self._in_replicas.keys() - shards.keys():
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
            elif answer.instance in self._in_replicas.values():
                self._in_replicas[shard.address] = answer.instance
            elif answer.router not in ("", self._router_id):
                reason = f"shard {shard.address} is refused: it serves another router"
                problems.append(Problem(ProblemKind.BUSY, reason, [shard]))
            elif why := self._refusal_reason(answer):
                reason = f"shard {shard.address} is refused: {why}"
                problems.append(Problem(ProblemKind.REFUSED, reason, [shard]))
            else:
                free.setdefault(answer.instance, shard)

        for members in assemble(free.values()):
            if isinstance(members, Problem):
                problems.append(members)
            # Checked again, as an earlier replica of this round may have settled the model.
            elif not any(self._refusal_reason(shard.info) for shard in members):
                self._start(members)
                for shard in members:
                    self._in_replicas[shard.address] = shards.pop(shard.address).info.instance
        await asyncio.gather(*(shard.close() for shard in shards.values()))

        present |= free.keys()
        self._failed_starts = {
            members: problem
            for members, problem in self._failed_starts.items()
            if members <= present
        }
        problems += self._failed_starts.values()
        self.problems = sorted(problems, key=lambda problem: not problem.kind.is_lasting)
        self._report()
        await self.tell_shards()

    async def tell_shards(self, giving_up: bool = False) -> None:
        """Tells each shard with a lasting problem why. It exits if restarting it could help."""

        async def tell(shard: Shard, problem: Problem) -> None:
            # A new router could accept a shard that this one refused, so that shard may stay.
            must_exit = giving_up and problem.kind is ProblemKind.CANNOT_JOIN
            refusal = pb.Refusal(router=self._router_id, reason=problem.reason, must_exit=must_exit)
            connection = Shard(shard.address, shard.name, self._credentials)
            try:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await connection.refuse(refusal, _PROBE_SECONDS)
            finally:
                await connection.close()

        lasting = [problem for problem in self.problems if problem.kind.is_lasting]
        await asyncio.gather(*(tell(s, problem) for problem in lasting for s in problem.shards))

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
