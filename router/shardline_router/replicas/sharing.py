"""Which router should hold which replica. No I/O and no clock.

Routers that see the same rosters reach the same answers, so they need not talk to each other. When
they see different ones, the worst outcome is a lost race for a shard, or a needless handover.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple, TypeAlias

from shardline_proto import shard_pb2 as pb

Routers: TypeAlias = Mapping[str, pb.RouterState]  # by id


class HeldReplica(NamedTuple):
    holder: str
    candidates: Set[str]  # the routers that could use all of its shards


class Handover(NamedTuple):
    replica: int  # its index
    giver: str
    taker: str


def neediest(candidates: Iterable[str], routers: Routers) -> str | None:
    """The one with the fewest replicas. One that drains wants none, unless it is stranded."""
    states = (routers[id] for id in candidates)
    willing = (state for state in states if state.is_stranded or not state.is_draining)
    return min(willing, key=_need, default=pb.RouterState()).id or None


def takers(free: Sequence[Set[str]], routers: Routers) -> list[str | None]:
    """Given the candidates for each free replica, says who should take it."""
    routers, chosen = dict(routers), []
    for candidates in free:
        chosen.append(id := neediest(candidates, routers))
        if id:
            before = routers[id]
            routers[id] = pb.RouterState(
                id=id, num_replicas=before.num_replicas + 1, is_draining=before.is_draining
            )
    return chosen


def next_handover(held: Sequence[HeldReplica], routers: Routers) -> Handover | None:
    """The one move that is most needed, if any router has two replicas more than a candidate.

    So a router never gives up its last replica, and every move makes the shares more even, which
    rules out cycles. Among one router's replicas, it prefers the earlier ones.
    """
    moves = [
        Handover(index, replica.holder, taker)
        for index, replica in enumerate(held)
        if replica.holder in routers
        and (taker := neediest(replica.candidates, routers))
        and routers[replica.holder].num_replicas >= routers[taker].num_replicas + 2
    ]

    def urgency(move: Handover) -> tuple[object, ...]:
        return _need(routers[move.taker]), -routers[move.giver].num_replicas, move.giver

    return min(moves, key=urgency, default=None)


def _need(state: pb.RouterState) -> tuple[int, bool, str]:
    return state.num_replicas, not state.is_stranded, state.id
