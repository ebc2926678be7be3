"""Packs the inputs of all open pooling calls into steps."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from shardline_router.core.tenants import DEFAULT_TENANT, Tenant
from shardline_router.scheduling.starvation import LaneKey, StarvedLanes
from shardline_router.scheduling.token_counters import TokenCounters

# After this many shard crashes a job is a suspect, and shares no step. As many again prove it.
_SUSPECT_CRASHES = 2


class PoolJob:
    """One call's inputs. The scheduler knows each by its index and its number of tokens."""

    def __init__(
        self, lengths: Sequence[int], priority: int, tenant: Tenant = DEFAULT_TENANT
    ) -> None:
        self.lengths, self.tenant = lengths, tenant
        self.lane = LaneKey(priority, tenant.name)
        # The inputs that are in no step yet, the longest first.
        self.pending = deque(sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True))
        self.num_in_flight = 0
        self.num_crashes = 0  # since one of its steps last succeeded

    @property
    def is_suspect(self) -> bool:
        return self.num_crashes >= _SUSPECT_CRASHES


Job = TypeVar("Job", bound=PoolJob)


class Entry(NamedTuple, Generic[Job]):
    job: Job
    input: int  # its index in the job


class PoolScheduler(Generic[Job]):
    """One queue for all replicas, each of which takes a step whenever it has capacity.

    At the most urgent priority, the tenant that is furthest below its share goes next, and its jobs
    take turns, one input at a time. So a new query is in one of the next steps, however many inputs
    are ahead of it. Pass every step to `finish` or `requeue`.
    """

    def __init__(self) -> None:
        self.jobs: set[Job] = set()
        self._turns: dict[LaneKey, deque[Job]] = {}  # the jobs that have pending inputs
        self._counters: dict[int, TokenCounters] = {}  # by priority
        self._starved = StarvedLanes()

    def add(self, job: Job) -> None:
        self.jobs.add(job)
        self._turns.setdefault(job.lane, deque()).append(job)

    def remove(self, job: Job) -> None:
        """Drops its pending inputs. A job that is not there is left alone."""
        if job in self.jobs and job.pending:
            job.pending.clear()
            self._leave_turns(job)
        self.jobs.discard(job)

    def schedule(self, max_tokens: int, max_inputs: int) -> list[Entry[Job]]:
        """The next step, which is empty if nothing waits. An input of more than `max_tokens` is
        a step by itself."""
        step: list[Entry[Job]] = []
        served: Counter[LaneKey] = Counter()
        old = self._counters
        self._counters = {p: old.get(p) or TokenCounters() for p, _ in self._turns}
        starved = self._starved.first
        if starved not in self._turns or not self._starved.take_turn(max_tokens):
            starved = None
        while self._turns and len(step) < max_inputs:
            turns = (starved and self._turns.get(starved)) or min(
                self._turns.values(), key=self._rank
            )
            job = turns[0]
            if step and job is not step[0].job and (job.is_suspect or step[0].job.is_suspect):
                break
            if not step or job.lengths[job.pending[0]] <= max_tokens:
                input = job.pending.popleft()
            elif job.lengths[job.pending[-1]] <= max_tokens:
                input = job.pending.pop()  # Short inputs fill what the long ones leave.
            else:
                break  # The job keeps its turn, so it starts the next step.
            step.append(Entry(job, input))
            max_tokens -= job.lengths[input]
            served[job.lane] += job.lengths[input]
            self._counters[job.lane.priority].charge(job.tenant, job.lengths[input])
            job.num_in_flight += 1
            if job.pending:
                turns.rotate(-1)
            else:
                self._leave_turns(job)
        wanting = [turns[0] for turns in self._turns.values()]
        for priority, counters in self._counters.items():
            counters.end_step(job.tenant for job in wanting if job.lane.priority == priority)
        self._starved.end_step([lane for lane in self._turns if not served[lane]], served)
        return step

    def finish(self, step: Sequence[Entry[Job]]) -> None:
        for job, _ in step:
            job.num_in_flight -= 1
            job.num_crashes = 0

    def requeue(self, steps: Sequence[Sequence[Entry[Job]]]) -> Job | None:
        """Takes back a lost replica's steps, oldest first. Returns the job that makes the shards
        crash, if that is certain."""
        for job, input in self._open_entries(steps):
            job.num_in_flight -= 1
            if not job.pending:
                self._turns.setdefault(job.lane, deque()).appendleft(job)
            job.pending.appendleft(input)
        # A shard runs its steps in order, so the oldest is the one that it was running.
        running = {job for job, _ in steps[0]} if steps else set()
        for job in running:
            job.num_crashes += len(running) == 1 or not job.is_suspect
        return next((j for j in running & self.jobs if j.num_crashes >= 2 * _SUSPECT_CRASHES), None)

    def _rank(self, turns: deque[Job]) -> tuple[int, float]:
        job = turns[0]
        return job.lane.priority, self._counters[job.lane.priority].count(job.tenant)

    def _open_entries(self, steps: Sequence[Sequence[Entry[Job]]]) -> Iterator[Entry[Job]]:
        """The last comes first, so that putting each at the front restores their order."""
        return (e for step in reversed(steps) for e in reversed(step) if e.job in self.jobs)

    def _leave_turns(self, job: Job) -> None:
        turns = self._turns[job.lane]
        turns.remove(job)
        if not turns:
            del self._turns[job.lane]
