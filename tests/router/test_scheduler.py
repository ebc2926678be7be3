"""The scheduler's order, preemption and prefix hits, against a fake shard."""

from shardline_router.kv_cache.block_pool import NULL_BLOCK, BlockPool
from support.rig import LORAS, XLORA, Rig


def test_a_long_request_finishes_under_endless_short_ones():
    rig = Rig(blocks=8)
    rig.add([1] * 3, 6)
    long = rig.add([2] * 20, 12)
    for step in range(60):
        rig.add([step] * 3, 6)
        rig.send()
        rig.receive()
    assert long in rig.finished


def test_an_urgent_request_goes_first_and_preempts_only_less_urgent_ones():
    rig = Rig(blocks=40, slots=2)
    low, usual = rig.add([1] * 4, 20, priority=1), rig.add([2] * 4, 20)
    rig.send()
    later, urgent = rig.add([3] * 4, 20), rig.add([4] * 4, 5, priority=-1)
    rig.receive()
    assert [chunk.sequence for chunk in rig.send().chunks] == [urgent, usual]
    rig.drain()
    assert rig.finished == [urgent, usual, later, low] and rig.scheduler.num_preemptions == 1


def test_an_urgent_request_takes_the_only_slot_at_once():
    rig = Rig(slots=1)
    rig.add([1] * 4, 5)
    rig.send()
    rig.receive()
    urgent = rig.add([2] * 4, 5, priority=-1)
    assert rig.send().new_sequences == [urgent]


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
    assert [s.initial_hit_tokens for s in (first, second, scored)] == [0, 12, 0]


def test_a_sliding_group_gives_its_blocks_back_and_a_hit_needs_only_its_window():
    rig = Rig(blocks=22, budget=4, windows=(0, 6))
    rig.add([7] * 60, 2)  # 32 blocks, if all were kept
    rig.drain()
    second = rig.add([7] * 60 + [8], 1)
    rig.drain()
    assert second.initial_hit_tokens == 60 and rig.scheduler.num_preemptions == 0


def test_a_prefix_is_shared_only_under_the_same_adapters():
    rig, hits = Rig(blocks=40), []
    for adapters in [], LORAS[:1], LORAS[1:2], [XLORA], LORAS[:1], [XLORA], []:
        sequence = rig.add([7] * 9, 1, adapters=adapters)
        rig.drain()
        hits.append(sequence.initial_hit_tokens)
    assert hits == [0, 0, 0, 0, 8, 8, 8]


def test_only_a_sequence_with_an_xlora_has_blocks_in_the_scaling_pass_groups():
    rig = Rig(budget=16)
    rig.add([1] * 8, 2)
    rig.add([2] * 8, 2, adapters=[XLORA])
    updates = rig.send().cache_updates.block_updates
    assert set(zip(updates[::4], updates[1::4], strict=True)) == {(0, 0), (1, 0), (1, 1)}


def test_the_newest_request_is_the_one_preempted():
    rig = Rig(blocks=4)
    old, new = rig.add([1] * 4, 12), rig.add([2] * 4, 12)
    rig.drain()
    assert rig.finished == [old, new] and rig.scheduler.num_preemptions > 0 and old.epoch == 1


def test_the_least_recently_used_tail_is_evicted_first():
    pool = BlockPool(3)
    blocks = [pool.allocate() for _ in range(3)]
    for block, key in zip(blocks, [b"a", b"ab", b"c"], strict=True):
        pool.cache(block, 0, key)
    pool.free(blocks[:2])
    pool.free(blocks[2:])
    assert pool.allocate() == blocks[1]
    assert [pool.find(0, key) for key in (b"a", b"ab", b"c")] == [blocks[0], NULL_BLOCK, blocks[2]]


def test_only_the_request_that_crashes_alone_is_blamed():
    rig = Rig(blocks=30, budget=16)
    sequences = [rig.add([i] * 3, 6) for i in range(4)]
    poison, culprits = sequences[2], []
    while len(rig.scheduler):
        rig.send()
        rig.send()
        if any(c.sequence is poison and c.end == 5 for c in rig.pipeline.in_flight[0].chunks):
            culprits.append(rig.crash())
        else:
            rig.receive()
    assert culprits == [None, None, None, poison]
    assert set(rig.finished) == set(sequences) - {poison}


def test_a_step_scores_only_so_many_logprobs_but_prefills_plain_prompts_whole():
    rig = Rig(blocks=2000, budget=4096)
    scored, plain = rig.add([1] * 2000, 1, True), rig.add([2] * 2000, 1)
    scored.logprobs_per_output = plain.logprobs_per_output = 21
    rig.send()
    assert (scored.num_computed_tokens, plain.num_computed_tokens) == (16384 // 21, 2000)
    rig.drain()
    assert set(rig.finished) == {scored, plain}
