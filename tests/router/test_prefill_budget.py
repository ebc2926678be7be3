import pytest

from support.rig import Rig


def prefill_steps(num_decoding, step_seconds, token_seconds=0.002):
    """The seconds and the size of each step of a long prefill, beside sequences that decode. The
    prompt's last tokens cost three times as much as its first."""
    rig = Rig(blocks=2000, slots=200, budget=256, step_seconds=step_seconds)
    for number in range(num_decoding):
        rig.add([number + 3, 1, 2], 100)
    long, steps, running = None, [], rig.scheduler.running
    while not long or len(long.tokens) == long.prompt_length:
        if not long and not rig.scheduler.waiting and all(s.is_decoding for s in running):
            long = rig.add([7] * 800, 2)
        step = rig.send()
        positions = [p for chunk in step.chunks for p in range(chunk.start, chunk.end)]
        rig.receive(seconds := sum(token_seconds * (1 + p / 400) for p in positions))
        if long:
            assert len(step.chunks) == num_decoding + 1
            steps.append((seconds, step.num_tokens))
    return steps[:-1]


def test_steps_stay_near_the_time_asked_for():
    times = [seconds for seconds, _ in prefill_steps(num_decoding=4, step_seconds=0.2)]
    assert 0.18 < min(times) <= max(times) < 0.25


@pytest.mark.parametrize(
    ("token_seconds", "least", "most"), [(0.0002, 0.04, 0.08), (0.004, 0.2, 0.3)]
)
def test_by_default_steps_are_longer_on_a_slow_device(token_seconds, least, most):
    times = [seconds for seconds, _ in prefill_steps(4, None, token_seconds)]
    assert least < min(times) <= max(times) < most


def test_by_default_steps_grow_only_to_an_efficient_size():
    assert {tokens for _, tokens in prefill_steps(4, None, token_seconds=0.0012)} == {64}


@pytest.mark.parametrize(("num_decoding", "step_seconds"), [(0, 0.2), (4, 0)])
def test_without_decoding_or_a_limit_steps_are_full(num_decoding, step_seconds):
    assert {tokens for _, tokens in prefill_steps(num_decoding, step_seconds)} == {256}


@pytest.mark.parametrize(("num_decoding", "prefill_tokens"), [(2, 16), (40, 40)])
def test_a_slow_machine_does_not_starve_prefill(num_decoding, prefill_tokens):
    steps = prefill_steps(num_decoding, step_seconds=0.2, token_seconds=1)
    assert {tokens for _, tokens in steps} == {num_decoding + prefill_tokens}


def test_a_sequence_that_is_being_recomputed_does_not_count_as_decoding():
    rig = Rig(blocks=200, budget=256, step_seconds=0.1)
    sequence = rig.add([7] * 500, 10)
    while len(sequence.tokens) < 503:
        rig.send()
        rig.receive()
    rig.crash()
    rig.scheduler.prefill_budget.observe(1, 1)
    assert rig.send().num_tokens == 256
