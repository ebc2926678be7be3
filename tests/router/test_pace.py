import pytest

from shardline_router.scheduling.prefill_budget import PrefillBudget
from support.rig import Rig


def steps_while_reading(streams, seconds, row_seconds=0.002):
    """How long each step takes that reads a long prompt, whose later rows cost three times more."""
    rig = Rig(blocks=2000, slots=200, budget=256)
    pace = rig.scheduler.pace = PrefillBudget(seconds)
    for number in range(streams):
        rig.add([number + 3, 1, 2], 100)
    reader, found, running = None, [], rig.scheduler.running
    while not reader or len(reader.tokens) == reader.prompt_length:
        if not reader and not rig.scheduler.waiting and all(s.streaming for s in running):
            reader = rig.add([7] * 800, 2)
        plan = rig.send()
        took = sum(row_seconds * (1 + p / 400) for c in plan.chunks for p in range(c.start, c.end))
        if plan.prompt_room is not None:
            pace.learn(plan.tokens, took)
        rig.receive()
        if reader:
            assert len(plan.chunks) == streams + 1
            found.append((took, plan.tokens))
    return found[:-1]


def test_steps_stay_near_the_time_asked_for():
    times = [seconds for seconds, _ in steps_while_reading(streams=4, seconds=0.2)]
    assert 0.18 < min(times) <= max(times) < 0.25


@pytest.mark.parametrize(("streams", "seconds"), [(0, 0.2), (4, 0)])
def test_without_streams_or_a_limit_steps_are_full(streams, seconds):
    assert {tokens for _, tokens in steps_while_reading(streams, seconds)} == {256}


@pytest.mark.parametrize(("streams", "read"), [(2, 16), (40, 40)])
def test_a_slow_machine_still_reads_prompts(streams, read):
    steps = steps_while_reading(streams, seconds=0.2, row_seconds=1)
    assert {tokens for _, tokens in steps} == {streams + read}


def test_a_sequence_that_is_computed_again_is_no_stream_to_itself():
    rig = Rig(blocks=200, budget=256)
    sequence = rig.add([7] * 500, 10)
    while len(sequence.tokens) < 503:
        rig.send()
        rig.receive()
    rig.crash()
    rig.scheduler.pace = PrefillBudget(0.1)
    rig.scheduler.pace.learn(1, 1)
    assert rig.send().tokens == 256
