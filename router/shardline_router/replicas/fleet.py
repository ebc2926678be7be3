"""This router's part among the routers that share one model's shards. See docs/fleet.md."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import Address
from shardline_router.replicas import sharing
from shardline_router.replicas.attendance import Attendance
from shardline_router.replicas.handshake import assemble, instances
from shardline_router.replicas.shard import Shard

_ANSWER_SECONDS = 2.0
# A shard that has just appeared is left free this long, for a stranded router to find it too.
_GATHER_SECONDS = 1.0
# A router that leaves its replica free this long may be frozen. It is then passed over for about
# as long as the shards need to notice that.
_TURN_SECONDS = 3.0
_PASS_OVER_SECONDS = 20.0


class Fleet:
    """Attends the shards that this router could use, and applies `sharing` to their rosters.

    A replica is given as its shards, in rank order. `on_change` is called after each new roster.
    """

    def __init__(self, router_id: str, on_change: Callable[[], None]) -> None:
        self.state = pb.RouterState(id=router_id)
        self.is_shared = False  # whether the last rosters that it had listed another router
        self._on_change = on_change
        self._attended: dict[str, Attendance] = {}  # by the shard's instance id
        self._met_peers_at = math.inf
        # For a free replica and the peer whose turn it is: since when.
        self._turns: dict[tuple[frozenset[str], str], float] = {}
        self._passed_over: dict[str, float] = {}  # until when, by router

    @property
    def peers(self) -> dict[str, pb.RouterState]:
        """Rosters may lag behind each other. The highest count errs towards moving nothing."""
        rosters = (attendance.roster for attendance in self._attended.values())
        states = [state for roster in rosters if roster for state in roster.routers]
        states.sort(key=lambda state: state.num_replicas)
        return {state.id: state for state in states if state.id != self.state.id}

    @property
    def held_by_peers(self) -> dict[Address, Shard]:
        """These shards need no polling, as their rosters tell when they are free."""
        return {
            attendance.shard.address: attendance.shard
            for attendance in self._attended.values()
            if attendance.roster and attendance.roster.holder not in ("", self.state.id)
        }

    def publish(self, num_replicas: int, is_draining: bool, is_stranded: bool) -> None:
        state = pb.RouterState(
            id=self.state.id,
            num_replicas=num_replicas,
            is_draining=is_draining,
            is_stranded=is_stranded,
        )
        if state != self.state:
            self.state = state
            for attendance in self._attended.values():
                attendance.publish(state)

    async def attend(self, shards: Mapping[str, Shard]) -> None:
        """Attends just these, given by instance id. Returns once it has the new ones' rosters."""
        for id, attendance in list(self._attended.items()):
            if id not in shards or attendance.has_ended:
                await self._attended.pop(id).close()
        new = {
            id: Attendance(shards[id].reconnected(keepalive=True), self.state, self._on_change)
            for id in shards.keys() - self._attended.keys()
        }
        self._attended |= new
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                for attendance in new.values():
                    await attendance.answered.wait()
        if any(attendance.roster for attendance in self._attended.values()):
            self.is_shared = bool(self.peers)
        if self.is_shared:
            self._met_peers_at = min(self._met_peers_at, time.monotonic())

    def to_take(self, free: Sequence[list[Shard]]) -> list[list[Shard]]:
        """Those of the free replicas that this router should start now."""
        now = time.monotonic()
        for (members, router), since in self._turns.items():
            if now - since > _TURN_SECONDS and members in map(instances, free):
                self._passed_over[router] = now + _PASS_OVER_SECONDS
        self._passed_over = {id: end for id, end in self._passed_over.items() if end > now}

        free = sorted(free, key=lambda shards: shards[0].info.instance)
        takers = sharing.takers([self._candidates(shards) for shards in free], self._routers)
        mine, turns = [], {}
        for shards, taker in zip(free, takers, strict=True):
            if taker == self.state.id:
                if not self._awaits_peers(shards, now):
                    mine.append(shards)
            # A peer's turn begins once this router's last session there has ended.
            elif taker and not any(shard.info.router for shard in shards):
                turn = instances(shards), taker
                turns[turn] = self._turns.get(turn, now)
        self._turns = turns
        return mine

    def next_handover(self, own: Sequence[list[Shard]]) -> sharing.Handover | None:
        """If this router is the giver, the handover's `replica` is an index into `own`."""
        by_holder = defaultdict(list)
        for shard in self.held_by_peers.values():
            by_holder[shard.info.router].append(shard)
        held = [sharing.HeldReplica(self.state.id, self._candidates(shards)) for shards in own]
        held += [
            sharing.HeldReplica(holder, self._candidates(members))
            for holder, shards in by_holder.items()
            for members in assemble(shards)
            if isinstance(members, list)
        ]
        return sharing.next_handover(held, self._routers)

    def has_taker(self, shards: list[Shard]) -> bool:
        """Whether a peer would take this replica if it were free."""
        return bool(sharing.neediest(self._candidates(shards) - {self.state.id}, self._routers))

    @property
    def _routers(self) -> sharing.Routers:
        return self.peers | {self.state.id: self.state}

    def _candidates(self, shards: list[Shard]) -> set[str]:
        """This router, and the peers that attend every one of the shards."""
        ids = self.peers.keys() - self._passed_over.keys()
        for shard in shards:
            attendance = self._attended.get(shard.info.instance)
            roster = attendance.roster if attendance else None
            ids &= {state.id for state in roster.routers} if roster else set()
        return ids | {self.state.id}

    def _awaits_peers(self, shards: list[Shard], now: float) -> bool:
        """The shards that a router finds as it joins a fleet are new only to that router."""
        if self.state.is_stranded:
            return False
        attended = (self._attended[id] for id in instances(shards) & self._attended.keys())
        return any(
            attendance.roster and now - attendance.since < _GATHER_SECONDS
            for attendance in attended
            if not attendance.has_seen_holder and attendance.since > self._met_peers_at
        )
