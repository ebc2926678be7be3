"""Decides when this router gives one of its ready replicas to another router."""

from shardline_router.replicas.base import BaseReplica
from shardline_router.replicas.fleet import Fleet
from shardline_router.replicas.handshake import instances
from shardline_router.replicas.replica import Replica


class Handovers:
    """A replica that is told to leave ends by itself, and its pool then moves its requests."""

    def __init__(self, fleet: Fleet, replicas: list[BaseReplica]) -> None:
        """`replicas` is the pool's list of the ready ones, and not a copy."""
        self._fleet, self._replicas = fleet, replicas

    @property
    def is_settled(self) -> bool:
        """Whether none of this router's replicas is starting or leaving."""
        return len(self._staying()) == self._fleet.state.num_replicas

    @property
    def shards_of_peers(self) -> frozenset[str]:
        """The instance ids of the shards that are held by routers which are still there."""
        peers, held = self._fleet.peers, self._fleet.held_by_peers.values()
        return instances(shard for shard in held if shard.info.router in peers)

    def even_out(self) -> bool:
        """Hands a replica over if this router has too many. Returns whether one is due to it."""
        staying, own_id = self._staying(), self._fleet.state.id
        handover = self._fleet.next_handover([replica.shards for replica in staying])
        if handover and handover.giver == own_id:
            staying[handover.replica].leaving.set()
        return bool(handover and handover.taker == own_id)

    def drain(self, has_open_requests: bool) -> None:
        """Hands over the replicas that the open requests do not need."""
        staying = self._staying()
        for replica in staying[:-1] if has_open_requests else staying:
            if not _num_sequences(replica) and self._fleet.has_taker(replica.shards):
                replica.leaving.set()

    def _staying(self) -> list[BaseReplica]:
        """Those that are not being handed over, the easiest to give up first."""
        staying = [replica for replica in self._replicas if not replica.leaving.is_set()]
        return sorted(staying, key=lambda r: (r.limits.blocks, _num_sequences(r)))


def _num_sequences(replica: BaseReplica) -> int:
    """A pooling replica has none: its calls wait in the queue that all replicas share."""
    return len(replica.scheduler) if isinstance(replica, Replica) else 0
