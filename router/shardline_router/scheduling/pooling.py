"""Packs the inputs of all open pooling calls into steps."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

# After this many shard crashes a job is a suspect, and shares no step. As many again prove it.
_SUSPECT_CRASHES = 2


class PoolJob:
    """One call's inputs. The scheduler knows each by its index and its number of tokens."""

    def __init__(self, lengths: Sequence[int], priority: int) -> None:
        self.lengths, self.priority = lengths, priority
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

    Jobs of the most urgent priority take turns, one input at a time. So a new query is in one of
    the next steps, however many inputs are ahead of it. Pass every step to `finish` or `requeue`.
    """

    def __init__(self) -> None:
        self.jobs: set[Job] = set()
        self._turns: dict[int, deque[Job]] = {}  # the jobs that have pending inputs, by priority

    def add(self, job: Job) -> None:
        self.jobs.add(job)
        self._turns.setdefault(job.priority, deque()).append(job)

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
        while self._turns and len(step) < max_inputs:
            turns = self._turns[min(self._turns)]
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
            job.num_in_flight += 1
            if job.pending:
                turns.rotate(-1)
            else:
                self._leave_turns(job)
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
                self._turns.setdefault(job.priority, deque()).appendleft(job)
            job.pending.appendleft(input)
        # A shard runs its steps in order, so the oldest is the one that it was running.
        running = {job for job, _ in steps[0]} if steps else set()
        for job in running:
            job.num_crashes += len(running) == 1 or not job.is_suspect
        return next((j for j in running & self.jobs if j.num_crashes >= 2 * _SUSPECT_CRASHES), None)

    def _open_entries(self, steps: Sequence[Sequence[Entry[Job]]]) -> Iterator[Entry[Job]]:
        """The last comes first, so that putting each at the front restores their order."""
        return (e for step in reversed(steps) for e in reversed(step) if e.job in self.jobs)

    def _leave_turns(self, job: Job) -> None:
        turns = self._turns[job.priority]
        turns.remove(job)
        if not turns:
            del self._turns[job.priority]
