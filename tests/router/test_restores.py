"""When blocks are saved and restored, and what the other sequences do meanwhile."""

import random

import pytest

from shardline_router.scheduling.restores import DISK, HOST
from support.rig import Rig

PROMPT = list(range(100, 141))  # ten blocks and a token


def rig_with_offloaded_prompt(**settings):
    """The tiers hold PROMPT, and the device holds nothing."""
    rig = Rig(**{"blocks": 24, "budget": 16, "tiers": {"rng": random.Random(0)}} | settings)
    rig.add(PROMPT, 1)
    rig.drain()
    rig.restorer.save_cached(10**9)
    rig.send()
    rig.crash()
    rig.tiers.counts.clear()
    return rig


def start_transfer(rig):
    rig.send()
    rig.tiers.answer()
    rig.send()
    assert rig.tiers.calls[0].filling


def run_without_answers(rig, steps=60):
    for _ in range(steps):
        rig.send()
        rig.receive()


def test_an_evicted_prefix_is_saved_by_the_step_that_overwrites_it():
    rig = Rig(blocks=12, tiers={"rng": random.Random(0)})
    for prompt in PROMPT, [5] * 47, PROMPT:
        sequence = rig.add(prompt, 1)
        rig.drain()
    assert sequence.initial_hit_tokens == 40 and rig.tiers.counts["restored_blocks"] == 10


def test_a_lookup_counts_the_saves_that_it_has_overtaken():
    rig = Rig(blocks=12, budget=48, tiers={"rng": random.Random(0)})
    rig.add(PROMPT, 1)
    rig.drain()
    evicting = rig.add([5] * 47, 1)
    rig.send()
    rig.tiers.answer()
    assert rig.send()
    rig.pipeline.remove(evicting.owner)
    sequence = rig.add(PROMPT, 1)
    rig.send()
    rig.receive()
    restore = rig.tiers.calls[0]
    assert rig.restorer.plan(restore, bytes(len(restore.wanted)), rig.tiers.rates)
    rig.drain()
    assert sequence.initial_hit_tokens == 40


def test_a_cached_block_is_saved_once_after_each_use_and_no_rolling_snapshot_is():
    rig = Rig(blocks=40, state_blocks=20, tiers={"rng": random.Random(0)})
    sequence = rig.add(PROMPT, 40)
    rig.send()
    rig.tiers.answer()
    for _ in range(31):
        run_without_answers(rig, 1)
        rig.restorer.save_cached(10**9)
    run_without_answers(rig, 1)
    assert len(sequence.tokens) == 68
    assert rig.restorer.totals["saved_blocks"] == 16 + 2  # and the prompt's two snapshots


def test_a_cached_block_is_not_saved_until_its_step_has_a_result():
    rig = Rig(budget=8, tiers={"rng": random.Random(0)})
    rig.add(PROMPT, 1)
    rig.send()
    rig.tiers.answer()
    assert rig.send() and rig.send() and not rig.restorer.save_cached(10**9)
    rig.receive()
    assert rig.restorer.save_cached(10**9) == 2 * 1000


@pytest.mark.parametrize(
    ("settings", "blocks", "states"),
    [({"windows": (0, 6)}, 10 + 2, 0), ({"windows": (6,)}, 2, 0), ({"state_blocks": 12}, 10, 1)],
)
def test_only_what_the_next_token_reads_is_restored(settings, blocks, states):
    rig = rig_with_offloaded_prompt(**settings)
    sequence = rig.add(PROMPT, 1)
    rig.drain()
    counts = rig.tiers.counts
    assert sequence.initial_hit_tokens == 40
    assert (counts["restored_blocks"], counts["restored_states"]) == (blocks, states)


def test_sequences_with_a_common_prefix_share_a_restore():
    rig = rig_with_offloaded_prompt(blocks=60)
    sequences = [rig.add([*PROMPT, last], 1) for last in range(3)]
    rig.drain()
    assert [sequence.initial_hit_tokens for sequence in sequences] == [40] * 3
    assert (rig.tiers.counts["lookups"], rig.tiers.counts["restored_blocks"]) == (1, 10)


def test_a_later_sequence_passes_a_restore_only_if_both_fit():
    rig = rig_with_offloaded_prompt(slots=2)
    restored = rig.add(PROMPT, 1)
    start_transfer(rig)
    passing, held_back = rig.add([1] * 4, 20), rig.add([2] * 4, 1)
    run_without_answers(rig, 10)
    assert passing.owner.outputs and held_back.slot is None and not held_back.owner.outputs
    rig.drain()
    assert restored.initial_hit_tokens == 40


def test_a_running_sequence_takes_the_blocks_of_a_hung_restore_and_is_not_preempted():
    rig = rig_with_offloaded_prompt(blocks=14)
    running, waiting = rig.add([1] * 4, 40), rig.add(PROMPT, 1)
    start_transfer(rig)
    run_without_answers(rig)
    assert running.owner.ended and rig.tiers.counts["cancelled"] == 1
    rig.drain()
    assert waiting.initial_hit_tokens == 40 and rig.scheduler.num_preemptions == 0


def test_a_cancelled_request_ends_its_restore():
    rig = rig_with_offloaded_prompt()
    sequence = rig.add(PROMPT, 1)
    start_transfer(rig)
    rig.pipeline.remove(sequence.owner)
    rig.send()
    assert not rig.tiers.calls and rig.tiers.counts["cancelled"] == 1
    rig.check_all_free()


def test_after_a_restore_that_hangs_the_sequence_is_computed_and_the_disk_is_avoided():
    rig = rig_with_offloaded_prompt()
    rig.tiers.faults = 1
    sequences = []
    for _ in range(2):
        sequences.append(rig.add(PROMPT, 1))
        rig.drain()
        rig.add([5] * 95, 1)  # evicts it
        rig.drain()
    assert [sequence.initial_hit_tokens for sequence in sequences] == [0, 0]
    assert rig.tiers.counts["timed_out"] == rig.restorer.totals["failed_restores"] == 1


def test_a_tier_that_is_slower_than_computing_is_only_tried_now_and_then():
    rig = rig_with_offloaded_prompt()
    rig.tiers.rates, hits = {HOST: 1000, DISK: 1000}, []
    for round in range(8):
        rig.add([round] * 95, 1)
        rig.drain()
        sequence = rig.add(PROMPT, 1)
        rig.drain()
        hits.append(sequence.initial_hit_tokens)
    assert hits.count(0) >= 6 and 40 in hits
