"""Polls the shards that are in no replica, so that shards and routers may start in any order."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import Address, Credentials
from shardline_router.replicas.fleet import Fleet
from shardline_router.replicas.handshake import Problem, ProblemKind, assemble, instances
from shardline_router.replicas.shard import Shard, resolve
from shardline_router.replicas.silence import SilentAddresses, is_silence

_RETRY_SECONDS = 0.2
_SLOW_RETRY_SECONDS = 2.0  # while a replica serves, or other routers hold every shard
_PROBE_SECONDS = 2.0
_WAKE_SECONDS = 0.02  # Changes come in groups, such as one from each shard of a replica.
# After a failed start, other routers get the first claim on those shards for this long.
_SHUN_SECONDS = 30.0

log = logging.getLogger(__name__)


class _FailedStart(NamedTuple):
    problem: Problem  # the first
    time: float  # of the latest


class Discovery:
    """Passes each complete set of shards that is this router's to take to `start`, and leaves them
    alone until `release`.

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
        has_requests: Callable[[], bool],
    ) -> None:
        self.problems: list[Problem] = []  # from the last round, the lasting ones first
        self.is_cut_off = False  # whether, in the last round, every address was silent
        self.is_draining = False
        self.wake = asyncio.Event()  # While it is set, the last round's findings are out of date.
        self.fleet = Fleet(router_id, self.wake.set)
        self._addresses, self._credentials, self._router_id = addresses, credentials, router_id
        self._refusal_reason, self._start, self._has_requests = refusal_reason, start, has_requests
        self._held: list[list[Shard]] = []  # from `start` until `release`
        self._in_replicas: dict[Address, str] = {}  # their instance ids, by each of their addresses
        self._num_left_free = 0  # complete replicas that wait for a router
        # By the instance ids of shards that failed to start together. An entry stays until they
        # succeed, or one of them is gone.
        self._failed_starts: dict[frozenset[str], _FailedStart] = {}
        self._reported: set[str] = set()
        self._probed: dict[Address, Shard] = {}  # in the current round
        self._silent = SilentAddresses(_PROBE_SECONDS, self.wake.set)

    @property
    def is_settled(self) -> bool:
        """Whether the last round is up to date, and left no replica between two routers."""
        return not (self.wake.is_set() or self._num_left_free)

    def started(self, shards: list[Shard]) -> None:
        self._failed_starts.pop(instances(shards), None)
        self.wake.set()

    def failed(self, shards: list[Shard], why: str) -> None:
        problem = Problem(ProblemKind.CANNOT_JOIN, f"a replica could not start: {why}", shards)
        earlier = self._failed_starts.get(instances(shards))
        self._failed_starts[instances(shards)] = _FailedStart(
            earlier.problem if earlier else problem, time.monotonic()
        )
        self.wake.set()

    def release(self, shards: list[Shard]) -> None:
        """Resumes polling the shards of a replica that has ended."""
        self._held.remove(shards)
        ids = {self._in_replicas[shard.address] for shard in shards}
        self._in_replicas = {at: id for at, id in self._in_replicas.items() if id not in ids}
        self.publish()
        self.wake.set()

    def publish(self) -> None:
        """Tells the other routers this one's state."""
        shunned = self._shunned()
        num_replicas = sum(shunned.isdisjoint(instances(shards)) for shards in self._held)
        self.fleet.publish(num_replicas, self.is_draining, not self._held and self._has_requests())

    async def close(self) -> None:
        """Leaves the fleet, and closes the connections of a round that was cancelled."""
        self._silent.keep(())
        await self.fleet.attend({})
        await asyncio.gather(*(shard.close() for shard in self._probed.values()))

    async def pause(self) -> None:
        """Waits until the next round is due."""
        all_busy = {problem.kind for problem in self.problems} == {ProblemKind.BUSY}
        is_slow = (self._held or all_busy) and not self._num_left_free
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SLOW_RETRY_SECONDS if is_slow else _RETRY_SECONDS):
                await self.wake.wait()
            await asyncio.sleep(_WAKE_SECONDS)

    async def look(self) -> None:
        """One round: starts the replicas that it should, and finds out why others cannot form."""
        self.wake.clear()
        own = {shard.info.instance: shard for shards in self._held for shard in shards}
        answering, problems = await self._probe()
        free: dict[str, Shard] = {}
        busy: dict[str, Shard] = {}
        for shard in answering:
            # One that was not probed may have come free since, but its memory is not measured yet.
            is_free = shard.address in self._probed and shard.info.router in ("", self._router_id)
            if not is_free:
                reason = f"shard {shard.address} serves another router"
                problems.append(Problem(ProblemKind.BUSY, reason, [shard]))
            if why := self._refusal_reason(shard.info):
                reason = f"shard {shard.address} is refused: {why}"
                problems.append(Problem(ProblemKind.REFUSED, reason, [shard]))
            else:
                (free if is_free else busy)[shard.info.instance] = shard

        usable = own | free | busy
        self._failed_starts = {
            members: failure
            for members, failure in self._failed_starts.items()
            if members <= usable.keys()
        }
        problems += [f.problem for ids, f in self._failed_starts.items() if ids.isdisjoint(busy)]
        self.publish()
        await self.fleet.attend({id: usable[id] for id in usable.keys() - self._shunned()})
        assembled = list(assemble(free.values()))
        problems += [problem for problem in assembled if isinstance(problem, Problem)]
        self._take([members for members in assembled if isinstance(members, list)])
        await asyncio.gather(*(shard.close() for shard in self._probed.values()))

        self.problems = sorted(problems, key=lambda problem: not problem.kind.is_lasting)
        self._report()
        await self.tell_shards()

    async def _probe(self) -> tuple[list[Shard], list[Problem]]:
        """The shards outside this router's replicas that answer, and why the others do not."""
        problems: list[Problem] = []
        shards = self._probed = {}
        resolved = await asyncio.gather(*map(resolve, self._addresses))
        # One shard may answer at several addresses.
        answering: dict[str, Shard] = {}
        known = self.fleet.held_by_peers
        addresses = {address for found in resolved for address in found}
        self._silent.keep(addresses)
        for named, found in zip(self._addresses, resolved, strict=True):
            if not found:
                problems.append(Problem(ProblemKind.ABSENT, f"{named.host} does not resolve"))
            for address in set(found) - self._in_replicas.keys() - shards.keys():
                if shard := known.get(address):
                    answering[shard.info.instance] = shard
                else:
                    shards[address] = Shard(address, named.host, self._credentials)

        problems += [self._absent(shard) for at, shard in shards.items() if at in self._silent]
        asked = [shard for at, shard in shards.items() if at not in self._silent]
        probes = [shard.refresh(_PROBE_SECONDS, measure_memory=True) for shard in asked]
        answers = await asyncio.gather(*probes, return_exceptions=True)
        for shard, answer in zip(asked, answers, strict=True):
            if isinstance(answer, grpc.aio.AioRpcError):
                problems.append(self._unanswered(shard, answer))
                if is_silence(answer):
                    self._silent.add(shard)
            elif isinstance(answer, BaseException):
                raise answer
            elif answer.instance in self._in_replicas.values():
                self._in_replicas[shard.address] = answer.instance
            else:
                answering.setdefault(answer.instance, shard)
        self.is_cut_off = bool(addresses) and all(at in self._silent for at in addresses)
        return list(answering.values()), problems

    def _take(self, free: list[list[Shard]]) -> None:
        taken = self.fleet.to_take(free)
        self._num_left_free = len(free) - len(taken)
        for members in taken:
            # Checked again, as an earlier replica of this round may have settled the model.
            if not any(self._refusal_reason(shard.info) for shard in members):
                self._start(members)
                self._held.append(members)
                for shard in members:
                    self._in_replicas[shard.address] = self._probed.pop(shard.address).info.instance
        self.publish()

    def _shunned(self) -> set[str]:
        """This router does not attend these shards, so no peer leaves them to it."""
        oldest = time.monotonic() - _SHUN_SECONDS
        return {id for ids, f in self._failed_starts.items() if f.time > oldest for id in ids}

    async def tell_shards(self, giving_up: bool = False) -> None:
        """Tells each shard with a lasting problem why. It exits if restarting it could help."""

        async def tell(shard: Shard, problem: Problem) -> None:
            # A new router could accept a shard that this one refused, so that shard may stay.
            must_exit = giving_up and problem.kind is ProblemKind.CANNOT_JOIN
            refusal = pb.Refusal(router=self._router_id, reason=problem.reason, must_exit=must_exit)
            connection = shard.reconnected()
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
        return self._absent(shard)

    def _absent(self, shard: Shard) -> Problem:
        secure = " (or its TLS differs)" if self._credentials.tls else ""
        reason = f"shard {shard.address} does not answer yet{secure}"
        return Problem(ProblemKind.ABSENT, reason, [shard])

    def _report(self) -> None:
        """Logs each lasting problem once. It is normal that shards are missing, or busy."""
        reasons = {problem.reason for problem in self.problems if problem.kind.is_lasting}
        for reason in reasons - self._reported:
            log.error("%s", reason)
        self._reported = reasons
