"""The scheduler against a fake shard, whose tokens depend on every KV slot that it reads."""

from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_router.kv_cache.block_pool import BlockPool
from shardline_router.kv_cache.tables import Tables
from support.rig import BLOCK, Rig, next_token

prompts = st.builds(
    lambda shared, own: [0] * shared + own,
    st.integers(0, 12),
    st.lists(st.integers(0, 1), min_size=1, max_size=8),
)
arrivals = st.tuples(st.just("add"), prompts, st.integers(1, 12), st.booleans(), st.integers(-1, 1))
others = st.tuples(
    st.sampled_from(["send"] * 6 + ["receive"] * 4 + ["cancel", "crash"]), st.integers(0, 9)
)


@settings(max_examples=300)
@given(
    st.lists(st.one_of(arrivals, others, others), min_size=20, max_size=120),
    st.integers(0, 12),
    st.integers(1, 6),
    st.integers(1, 24),
    st.sampled_from([(0,), (0,), (5,), (0, 1), (0, 6, 6)]),
)
def test_no_block_is_lost_no_request_starves_and_no_token_changes(
    actions, spare, slots, budget, windows
):
    blocks = Tables(BLOCK, budget, windows).most_blocks(32) + spare
    rig, wanted = Rig(blocks, min(slots, budget), budget, windows), {}
    for action, *arguments in actions:
        if action == "add":
            wanted[rig.add(*arguments)] = arguments
        elif action == "cancel":
            if live := [s for s in wanted if s in rig.scheduler]:
                rig.scheduler.remove(victim := live[arguments[0] % len(live)])
                del wanted[victim]
        elif action == "crash":
            wanted.pop(rig.crash(), None)
        else:
            getattr(rig, action)()
        rig.check_blocks()
    rig.drain()
    assert rig.scheduler.pool.in_use == 0
    for sequence, (prompt, new_tokens, score, _) in wanted.items():
        truth = list(prompt)
        for _ in range(new_tokens):
            truth.append(next_token(truth))
        assert rig.outputs[sequence] == truth[1 if score else len(prompt) :]


def test_a_long_request_finishes_under_endless_short_ones():
    rig = Rig(blocks=8)
    rig.add([1] * 3, 6)
    long = rig.add([2] * 20, 12)
    for step in range(60):
        rig.add([step] * 3, 6)
        rig.send()
        rig.receive()
    assert long in rig.finished


def test_an_urgent_request_goes_first_and_pauses_only_less_urgent_ones():
    rig = Rig(blocks=40, slots=2)
    low, usual = rig.add([1] * 4, 20, priority=1), rig.add([2] * 4, 20)
    rig.send()
    later, urgent = rig.add([3] * 4, 20), rig.add([4] * 4, 5, priority=-1)
    rig.receive()
    assert [chunk.sequence for chunk in rig.send().chunks] == [urgent, usual]
    rig.drain()
    assert rig.finished == [urgent, usual, later, low] and rig.scheduler.preemptions == 1


def test_an_urgent_request_takes_the_only_slot_at_once():
    rig = Rig(slots=1)
    rig.add([1] * 4, 5)
    rig.send()
    rig.receive()
    urgent = rig.add([2] * 4, 5, priority=-1)
    assert rig.send().admitted == [urgent]


def test_two_steps_are_in_flight_and_decoding_goes_before_prefill():
    rig = Rig(budget=8)
    short, long = rig.add([1, 2], 5), rig.add([3] * 20, 1)
    steps = [[(c.sequence, c.start, c.end) for c in rig.send().chunks] for _ in range(2)]
    assert steps == [[(short, 0, 2), (long, 0, 6)], [(short, 2, 3), (long, 6, 13)]]


def test_a_prefix_that_is_still_being_computed_is_shared():
    rig = Rig(budget=8)
    first, second, scored = (
        rig.add([7] * 13, 1),
        rig.add([7] * 12 + [8], 1),
        rig.add([7] * 13, 1, True),
    )
    rig.drain()
    assert [s.cached_tokens for s in (first, second, scored)] == [0, 12, 0]


def test_a_sliding_group_gives_its_blocks_back_and_a_hit_needs_only_its_window():
    rig = Rig(blocks=22, budget=4, windows=(0, 6))
    rig.add([7] * 60, 2)  # 32 blocks, if all were kept
    rig.drain()
    second = rig.add([7] * 60 + [8], 1)
    rig.drain()
    assert second.cached_tokens == 60 and rig.scheduler.preemptions == 0


def test_the_newest_request_is_the_one_preempted():
    rig = Rig(blocks=4)
    old, new = rig.add([1] * 4, 12), rig.add([2] * 4, 12)
    rig.drain()
    assert rig.finished == [old, new] and rig.scheduler.preemptions > 0 and old.epoch == 1


def test_the_least_recently_used_tail_is_evicted_first():
    pool = BlockPool(3)
    blocks = [pool.take() for _ in range(3)]
    for block, key in zip(blocks, [b"a", b"ab", b"c"], strict=True):
        pool.publish(block, 0, key)
    pool.release(blocks[:2])
    pool.release(blocks[2:])
    assert pool.take() == blocks[1]
    assert [pool.find(0, key, None) for key in (b"a", b"ab", b"c")] == [blocks[0], None, blocks[2]]


def test_only_the_request_that_crashes_alone_is_blamed():
    rig = Rig(blocks=30, budget=16)
    sequences = [rig.add([i] * 3, 6) for i in range(4)]
    poison, culprits = sequences[2], []
    while len(rig.scheduler):
        rig.send()
        rig.send()
        if any(c.sequence is poison and c.end == 5 for c in rig.in_flight[0][0].chunks):
            culprits.append(rig.crash())
        else:
            rig.receive()
    assert culprits == [None, None, None, poison]
    assert set(rig.finished) == set(sequences) - {poison}


def test_a_step_scores_only_so_many_logprobs_but_reads_plain_prompts_whole():
    rig = Rig(blocks=2000, budget=4096)
    scored, plain = rig.add([1] * 2000, 1, True), rig.add([2] * 2000, 1)
    scored.output_size = plain.output_size = 21
    rig.send()
    assert (scored.num_computed_tokens, plain.num_computed_tokens) == (16384 // 21, 2000)
    rig.drain()
    assert set(rig.finished) == {scored, plain}
