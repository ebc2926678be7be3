"""When steps leave in bursts, and how long those are. Steps take made-up times."""

import pytest

from support.fake_shard import BLOCK
from support.rig import Rig


def bursting_rig(step_seconds=0.005, blocks=400, slots=4, **options):
    return Rig(blocks, slots, 64, device=(step_seconds, 0), bursts=True, **options)


def run(rig, messages):
    """Receives results as a shard sends them. Returns the steps in flight after each message."""
    depths = []
    for _ in range(messages):
        while len(rig.pipeline.in_flight) > 1:
            rig.receive()
        if not rig.send():
            rig.receive()
        depths.append(len(rig.pipeline.in_flight))
    return depths


@pytest.mark.parametrize(("seconds", "depth"), [(1e-4, 16), (0.004, 11), (0.02, 2), (0.3, 2)])
def test_the_steps_in_flight_take_under_50_ms_or_are_two(seconds, depth):
    rig = bursting_rig(seconds)
    rig.add([1, 2, 3], 400)
    depths = run(rig, 20)
    assert depths[-1] == max(depths) == depth


def test_bursts_shrink_when_steps_slow_down():
    rig = bursting_rig(0.004)
    rig.add([1, 2, 3], 400)
    run(rig, 12)
    while len(rig.pipeline.in_flight) > 1:
        rig.receive(seconds=0.03)
    assert run(rig, 1) == [2]


def test_a_new_request_is_in_the_next_message_and_bursts_start_short_again():
    rig = bursting_rig(0.004)
    rig.add([1, 2, 3], 400)
    assert run(rig, 12)[-1] == 11
    new = rig.add([4, 5], 400)
    assert run(rig, 1) == [2] and rig.pipeline.in_flight[-1].new_sequences == [new]
    depths = run(rig, 12)
    assert depths[:3] == [2, 2, 2] and depths[-1] == 11


def test_no_step_is_scheduled_past_max_tokens():
    rig = bursting_rig()
    rig.add([1, 2, 3], 50)
    rig.drain()
    assert rig.counts["steps"] == 50 and rig.counts["following"] > 25


@pytest.mark.parametrize("reason", ["a request waits", "a grammar", "no block is free"])
def test_there_are_no_bursts_while(reason):
    rig = bursting_rig(slots=1, blocks=8 if reason == "no block is free" else 400)
    sequence = rig.add([1] * 7 * BLOCK + [2], BLOCK - 1 if reason == "no block is free" else 100)
    sequence.has_grammar = reason == "a grammar"
    rig.pipeline._bursts._num_calm_steps = 100
    if reason == "a request waits":
        rig.add([4, 5], 10)
    assert max(run(rig, 20)) == 2


def test_speculation_bursts_where_nothing_repeats_and_still_drafts_once_something_does():
    def model(context):
        return len(context) if len(context) < 100 else context[-40]

    rig = Rig(400, 4, 64, model=model, device=(0.004, 0.0004), bursts=True, max_draft_tokens=8)
    rig.add([1, 2, 3], 200)
    rig.drain()
    assert rig.counts["following"] > 70 and rig.counts["accepted"] > 70
