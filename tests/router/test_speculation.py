"""Speculation against a fake shard, whose steps take made-up times."""

import random

import pytest

from shardline_proto import shard_pb2 as pb
from shardline_router.kv_cache.updates import CacheUpdates
from shardline_router.scheduling.draft_slots import DraftSlots
from shardline_router.scheduling.estimates import StepCost
from shardline_router.scheduling.ngrams import NgramProposer
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.step import Chunk, ScheduledStep
from support.fake_shard import BLOCK
from support.rig import GPU, Rig


def echo(period, errors):
    """A model that repeats itself, but for that share of its tokens."""

    def model(context):
        noise = hash(tuple(context)) // 7
        return context[-period:][0] if noise % 100 >= 100 * errors else noise % 997

    return model


def looping_rig(blocks, slots):
    """Every n-gram draft is right."""
    return Rig(blocks, slots, 32, model=echo(2, 0), device=GPU, max_draft_tokens=8)


def race(model, streams=1, requests=2, prompt=40, tokens=100, **options):
    """The speed-up from speculation, and the counts of the run that had it."""
    rigs = [Rig(4000, 64, 256, model=model, max_draft_tokens=n, **options) for n in (0, 8)]
    for rig in rigs:
        rng = random.Random(0)
        for _ in range(requests):
            for _ in range(streams):
                rig.add(rng.sample(range(1000, 9000), prompt), tokens)
            rig.drain()
    return rigs[0].seconds / rigs[1].seconds, rigs[1].counts


def test_it_pays_where_text_repeats():
    assert race(echo(40, 0))[0] > 2.2


def test_where_nothing_repeats_nothing_is_drafted_and_steps_still_overlap():
    gain, counts = race(echo(40, 1))
    assert gain == pytest.approx(1) and counts["overlapped"] >= 198


def test_unlikely_tokens_are_drafted_only_where_tokens_are_cheap():
    noisy = {"model": echo(8, 0.25), "requests": 1, "streams": 8, "tokens": 200, "prompt": 8}
    (slow, on_cpu), (fast, on_gpu) = race(**noisy), race(**noisy, device=GPU)
    assert slow > 0.97 and fast > 1.1 and on_cpu["drafted"] < on_gpu["drafted"] / 5


def test_a_large_batch_ends_drafting():
    assert race(echo(8, 0.03), streams=64, requests=1, prompt=8, tokens=24)[1]["drafted"] == 0


def test_a_good_draft_model_pays_and_a_bad_one_is_only_tried_now_and_then():
    assert race(echo(40, 1), agreement=0.9)[0] > 1.4
    gain, counts = race(echo(40, 1), requests=12, agreement=0.1)
    assert gain > 0.98 and 12 < counts["drafted"] < 100


def test_a_trial_ends_with_a_reply_that_is_too_short_for_it():
    _, counts = race(echo(40, 1), requests=5, prompt=1000, tokens=4, agreement=0.9)
    assert 0 < counts["fed"] <= 1000


def test_a_running_sequence_keeps_its_draft_slot_before_one_that_ended():
    draft_slots, step = DraftSlots(2, 100), ScheduledStep(CacheUpdates())
    old, ended, new = sequences = [Sequence([1, 2, 3], 5) for _ in range(3)]
    old.slot = new.slot = 0
    for sequence in sequences:
        draft_slots.feed(step, Chunk(sequence, 0, 0, 0, 3, 1), 10, [sequence])
    assert [draft_slots.backlog(sequence) for sequence in (old, ended, new)] == [0, 3, 0]


def test_a_draft_takes_only_free_blocks_and_gives_them_back():
    rig = looping_rig(blocks=8, slots=2)
    sequences = [rig.add([seed, 2] * 4, 8) for seed in (0, 1)]  # 4 blocks each in the end
    rig.drain()
    assert (
        rig.counts["accepted"]
        and rig.scheduler.num_preemptions == 0
        and set(rig.finished) == set(sequences)
    )


def test_an_output_that_failed_after_the_first_is_left_to_a_later_step():
    rig = looping_rig(blocks=30, slots=1)
    sequence = rig.add([1, 2] * 8, 30)
    while not (step := rig.send()).num_draft_tokens:
        rig.receive()
    draft, length = step.chunks[0].draft, len(sequence.tokens)
    tokens = [*draft[:2], *[-1] * (len(draft) - 1)]
    rig.pipeline.apply(pb.StepResult(tokens=tokens, logprobs=[0] * len(tokens)), rig.seconds)
    assert sequence.tokens[length:] == draft[:2] and sequence.num_computed_tokens == length + 1


@pytest.mark.parametrize("prompt", range(12, 12 + BLOCK))
def test_a_draft_that_fills_its_chunk_with_nans_fails_nothing_and_is_not_cached(prompt):
    rig = looping_rig(blocks=30, slots=2)
    rig.shard.failing_drafts, text = 1, [1, 2] * 20
    sequence = rig.add(text[:prompt], 12)
    while not rig.counts["drafted"]:
        rig.receive()
        rig.send()
    rig.receive()
    urgent = rig.add(text[:30], 1, priority=-1)  # reads the cache before the other runs again
    rig.scheduler.remove(sequence)
    rig.drain()
    rig.scheduler.add(sequence)
    rig.drain()
    assert urgent.initial_hit_tokens and sequence.owner.outputs == text[prompt : prompt + 12]


def about_to_draft_at_a_block_edge(text):
    """The sequence's next chunk fills a block, and any draft on it gives NaNs."""
    rig = looping_rig(blocks=30, slots=2)
    sequence = rig.add(text[: 4 * BLOCK - 4], 20)
    sequence.may_draft = False
    for _ in range(4):
        rig.send()
        rig.receive()
    sequence.may_draft, rig.shard.failing_drafts = True, 1
    return rig, sequence


def test_a_draft_cannot_spoil_a_block_for_a_request_that_is_admitted_in_the_same_step():
    rig, sequence = about_to_draft_at_a_block_edge(text := [1, 2] * 20)
    sharer = rig.add(text[: 4 * BLOCK + 1], 4)
    rig.drain()
    assert sharer.initial_hit_tokens == 4 * BLOCK and sharer.tokens == text[: 4 * BLOCK + 5]
    assert sequence.tokens == text[: sequence.max_length] and rig.counts["drafted"]


@pytest.mark.parametrize("leave", ["remove", "requeue"])
def test_a_block_with_an_unverified_draft_is_not_cached_when_its_sequence_leaves(leave):
    rig, sequence = about_to_draft_at_a_block_edge(text := [1, 2] * 20)
    assert rig.send().num_draft_tokens
    getattr(rig.scheduler, leave)(sequence)
    later = rig.add(text[:30], 4, priority=-1)
    rig.drain()
    assert later.initial_hit_tokens == 3 * BLOCK and later.tokens == text[:34]


def test_a_block_is_a_prefix_hit_once_its_draft_is_verified():
    rig, _ = about_to_draft_at_a_block_edge(text := [1, 2] * 20)
    rig.shard.failing_drafts = 0
    assert rig.send().num_draft_tokens
    rig.receive()
    assert rig.scheduler.num_hit_tokens(rig.add(text[: 4 * BLOCK + 1], 1)) == 4 * BLOCK


def test_ngrams_follow_the_longest_match_and_index_a_long_prompt_over_several_calls():
    tokens = [*range(100, 3000), 1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 1, 2, 3]
    ngrams = NgramProposer(4000)
    ngrams.update(tokens, 2000)
    assert ngrams.probabilities(4, 0) == []
    ngrams.update(tokens := [*tokens, 4], 2000)
    assert len(ngrams.probabilities(4, 0)) == 4 and ngrams.propose(tokens, 3) == [5, 6, 9]


def test_the_cost_of_a_token_is_found_through_noise_and_stalls():
    cost, rng = StepCost(), random.Random(0)
    for step in range(300):
        num_tokens = rng.choice([1, 1, 4, 9])
        cost.observe(
            num_tokens,
            (0.02 + 0.008 * num_tokens) * (50 if step % 40 == 0 else rng.uniform(0.9, 1.1)),
        )
    assert (cost.fixed, cost.per_token) == pytest.approx((0.02, 0.008), rel=0.1)
