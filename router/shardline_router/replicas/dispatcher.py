"""Decides which replica runs each generation."""

import asyncio
from collections.abc import Iterable

from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.generation.generation import Generation
from shardline_router.replicas.replica import Replica

# A prefix hit draws a request to a busier replica if it saves this many tokens per extra request.
_TOKENS_PER_REQUEST = 64


class Dispatcher:
    """From `submit` until it ends or is withdrawn, a generation is in exactly one place: a ready
    replica's scheduler, or the list of those that no replica can take now."""

    def __init__(self, recovery_timeout: float) -> None:
        self.replicas: list[Replica] = []  # those that are ready
        self._recovery_timeout = recovery_timeout
        self._unassigned: list[Generation] = []
        self._memory_deadlines: dict[Generation, asyncio.TimerHandle] = {}
        # Only the text. One error, raised again and again, would keep every request's traceback.
        self._refusal: str | None = None

    def __len__(self) -> int:
        return len(self._unassigned) + sum(len(replica.scheduler) for replica in self.replicas)

    def add_replica(self, replica: Replica) -> None:
        self.replicas.append(replica)
        unassigned, self._unassigned, self._refusal = self._unassigned, [], None
        self.submit(unassigned)

    def remove_replica(self, replica: Replica) -> int:
        """Moves its generations elsewhere, and returns how many it had."""
        self.replicas.remove(replica)
        if sequences := replica.scheduler.remove_all():
            self.submit(sequence.owner for sequence in sequences)
        return len(sequences)

    def submit(self, generations: Iterable[Generation]) -> None:
        if self._refusal:
            raise RequestError(ErrorKind.UNAVAILABLE, self._refusal)
        if not self.replicas:
            self._unassigned += generations
            return
        previous: Generation | None = None
        replica: Replica | None = None
        for generation in generations:
            # The choices of one prompt stay together, to share its blocks.
            is_sibling = previous and generation.sibling and generation.job is previous.job
            if not (is_sibling and replica and replica.can_extend(generation)):
                replica = self._best_replica(generation)
            if replica:
                self._cancel_deadline(generation)
                replica.add(generation)
            else:
                self._wait_for_memory(generation)
            previous = generation

    def withdraw(self, generation: Generation) -> None:
        for replica in self.replicas:
            if generation.sequence in replica.scheduler:
                return replica.remove(generation)
        self._unassigned.remove(generation)
        self._cancel_deadline(generation)

    def move_outgrown(self, replica: Replica) -> None:
        """Moves the sequences that have filled a small replica's whole cache, as its scheduler
        requires that each fits alone."""
        running: list[Generation] = [sequence.owner for sequence in replica.scheduler.running]
        for generation in running:
            if not replica.can_extend(generation):
                replica.remove(generation)
                self.submit([generation])

    def refuse_all(self, reason: str) -> None:
        """Fails the open requests, and also new ones until a replica is added."""
        self._refusal = reason
        schedulers = [replica.scheduler for replica in self.replicas]
        assigned = [sequence.owner for s in schedulers for sequence in (*s.running, *s.waiting)]
        for generation in assigned + self._unassigned:
            generation.fail(RequestError(ErrorKind.UNAVAILABLE, reason))

    def _best_replica(self, generation: Generation) -> Replica | None:
        def cost(replica: Replica) -> int:
            num_hit_tokens = replica.scheduler.num_hit_tokens(generation.sequence)
            return len(replica.scheduler) * _TOKENS_PER_REQUEST - num_hit_tokens

        large_enough = (replica for replica in self.replicas if replica.can_extend(generation))
        return min(large_enough, key=cost, default=None)

    def _wait_for_memory(self, generation: Generation) -> None:
        """Holds a request that was accepted when some replica had a larger cache than any now."""
        self._unassigned.append(generation)
        if generation not in self._memory_deadlines:
            seconds = self._recovery_timeout
            error = RequestError(
                ErrorKind.UNAVAILABLE,
                f"the shards have lost memory, and within {seconds:g} s no replica had room for "
                f"more than this request's {len(generation.tokens)} tokens",
            )
            loop = asyncio.get_running_loop()
            self._memory_deadlines[generation] = loop.call_later(seconds, generation.fail, error)

    def _cancel_deadline(self, generation: Generation) -> None:
        if deadline := self._memory_deadlines.pop(generation, None):
            deadline.cancel()
