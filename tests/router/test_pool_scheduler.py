"""Packing the inputs of pooling calls into steps."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from shardline_router.core.tenants import Tenant
from shardline_router.scheduling.pooling import PoolJob, PoolScheduler


def scheduler_of(*jobs):
    scheduler = PoolScheduler()
    for job in jobs:
        scheduler.add(job)
    return scheduler


@given(
    st.lists(st.tuples(st.lists(st.integers(1, 80), min_size=1), st.integers(0, 2)), max_size=5),
    st.lists(st.booleans(), max_size=3),
)
def test_every_input_runs_once_in_steps_that_fit_whatever_is_lost(calls, losses):
    jobs = [PoolJob(*call) for call in calls]
    scheduler, done = scheduler_of(*jobs), Counter()
    while steps := [step for _ in range(2) if (step := scheduler.schedule(64, 5))]:
        for step in steps:
            assert len(step) <= 5
            assert len(step) == 1 or sum(job.lengths[input] for job, input in step) <= 64
        if losses and losses.pop():
            assert scheduler.requeue(steps) is None
            continue
        for step in steps:
            scheduler.finish(step)
            done.update(step)
    assert done == Counter((job, input) for job in jobs for input in range(len(job.lengths)))
    assert not any(job.num_in_flight for job in jobs)


def test_a_query_joins_the_next_step_and_only_priority_makes_it_wait():
    indexing = PoolJob([30] * 2048, priority=0)
    scheduler = scheduler_of(indexing)
    scheduler.schedule(512, 512)
    scheduler.add(query := PoolJob([9], priority=0))
    scheduler.add(background := PoolJob([1], priority=1))
    assert {job for job, _ in scheduler.schedule(512, 512)} == {indexing, query}
    scheduler.add(urgent := PoolJob([32] * 16, priority=-1))
    assert {job for job, _ in scheduler.schedule(512, 512)} == {urgent}
    scheduler.remove(indexing)
    assert scheduler.schedule(512, 512) == [(background, 0)]


def test_short_inputs_neither_starve_a_long_one_nor_leave_steps_empty():
    scheduler = scheduler_of(PoolJob([5] * 1000, 0), long := PoolJob([600], 0))
    scheduler.schedule(512, 512)
    assert scheduler.schedule(512, 512) == [(long, 0)]
    mixed = PoolJob([300] * 10 + [20] * 100, 0)
    scheduler = scheduler_of(mixed)
    assert len([*iter(lambda: scheduler.schedule(512, 512), [])]) == 10


def test_only_the_job_that_crashes_the_shards_is_blamed():
    innocent, guilty = PoolJob([5] * 3, 0), PoolJob([5], 0)
    scheduler, crashes, culprit = scheduler_of(innocent, guilty), 0, None
    while not culprit:
        step = scheduler.schedule(512, 512)
        if (guilty, 0) in step:
            crashes, culprit = crashes + 1, scheduler.requeue([step])
        else:
            scheduler.finish(step)
    assert (culprit, crashes) == (guilty, 4)


def test_a_removed_job_is_not_queued_again():
    scheduler = scheduler_of(job := PoolJob([5] * 4, 0))
    step = scheduler.schedule(10, 10)
    scheduler.remove(job)
    scheduler.requeue([step])
    assert scheduler.schedule(10, 10) == [] and not scheduler.jobs


def tokens_by_job(scheduler, num_steps):
    tokens = Counter()
    for _ in range(num_steps):
        for job, input in scheduler.schedule(512, 512):
            tokens[job] += job.lengths[input]
    return tokens


def test_tenants_share_the_tokens_by_weight_whatever_their_calls_and_lengths():
    many = [PoolJob([100] * 200, 0, Tenant("many")) for _ in range(30)]
    scheduler = scheduler_of(*many)
    tokens_by_job(scheduler, 50)  # of which the other tenant saves up only its head start
    scheduler.add(one := PoolJob([10] * 20000, 0, Tenant("one", weight=3)))
    assert tokens_by_job(scheduler, 1).keys() == {one}
    tokens = tokens_by_job(scheduler, 200)
    assert 3 < tokens[one] / sum(tokens[job] for job in many) < 3.1


def test_each_less_urgent_call_gets_a_step_now_and_then():
    urgent, low, lowest = (PoolJob([32] * 2000, priority) for priority in (-1, 0, 7))
    tokens = tokens_by_job(scheduler_of(lowest, low, urgent), 90)
    assert (tokens[urgent], tokens[low], tokens[lowest]) == (80 * 512, 5 * 512, 5 * 512)
