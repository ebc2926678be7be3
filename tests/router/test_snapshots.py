"""Where a model with recurrent layers gets prefix hits. A block has 4 tokens here."""

import pytest

from support.rig import GPU, XLORA, Rig

PROMPT = list(range(100, 122))  # its last block edges are at 16 and 20


def recurrent_rig(state_blocks=64, slots=8, budget=64, **options):
    return Rig(400, slots, budget, state_blocks=state_blocks, **options)


def hit_of(rig, prompt, **options):
    sequence = rig.add(prompt, 1, **options)
    rig.drain()
    return sequence.initial_hit_tokens


def snapshots_of(rig, tokens):
    """The prefixes of `tokens` that a request could start from, found without running one."""
    assert rig.scheduler.schedule() is None
    probe = rig.add([*tokens, 9], 1)
    rig.scheduler.remove(probe)
    hits = {rig.scheduler.kv_cache.num_hit_tokens(probe.cache, n) for n in range(len(tokens) + 1)}
    return sorted(hits - {0})


def run_until(rig, condition):
    while not condition():
        rig.receive()
        rig.send()


@pytest.mark.parametrize("budget", [64, 7, 1])
def test_a_prompt_leaves_its_last_two_edges_however_it_is_chunked(budget):
    rig = recurrent_rig(slots=1, budget=budget)
    hit_of(rig, PROMPT)
    assert snapshots_of(rig, PROMPT) == [16, 20]
    assert [hit_of(rig, prompt) for prompt in (PROMPT, [*PROMPT[:18], 7, 7, 7])] == [20, 16]


def test_snapshots_do_not_cut_a_chunk():
    rig = recurrent_rig()
    rig.add(PROMPT, 1)
    assert rig.send().cache_updates.state_writes[2::4] == [22, 16, 20]


@pytest.mark.parametrize("max_draft_tokens", [0, 8])
def test_a_reply_leaves_only_its_latest_edge_for_the_next_turn(max_draft_tokens):
    rig = recurrent_rig(max_draft_tokens=max_draft_tokens, device=GPU, model=lambda c: c[-2])
    sequence = rig.add(PROMPT, 41)
    rig.drain()
    assert bool(rig.counts["accepted"]) == bool(max_draft_tokens)
    edges = snapshots_of(rig, sequence.tokens)
    # A last draft can pass several edges at once, and nothing comes later to roll them away.
    assert edges[:2] == [16, 20] and edges[-1] == 60 and len(edges) <= 3 + max_draft_tokens // 4
    assert hit_of(rig, [*sequence.tokens, 7, 7]) == 60


def test_equal_replies_do_not_keep_each_others_snapshots_from_rolling():
    rig = recurrent_rig()
    choices = [rig.add(PROMPT, 41) for _ in range(3)]
    rig.drain()
    assert snapshots_of(rig, choices[0].tokens) == [16, 20, 60]


def test_a_snapshot_of_a_token_that_was_never_confirmed_is_dropped():
    rig = recurrent_rig()
    sequence = rig.add([*PROMPT, 7], 10)
    rig.send()
    assert rig.send().cache_updates.state_writes[2::4] == [24, 24]
    rig.scheduler.remove(sequence)
    assert snapshots_of(rig, rig.shard.tokens[0]) == [16, 20]


@pytest.mark.parametrize("length", range(32, 37))
def test_a_preempted_sequence_resumes_from_its_latest_edge(length):
    rig = recurrent_rig()
    sequence = rig.add(PROMPT, 40)
    run_until(rig, lambda: len(sequence.tokens) == length)
    rig.send()
    rig.scheduler.requeue(sequence)
    rig.receive()
    assert rig.send().chunks[0].start == (length - 1) // 4 * 4


def test_the_second_request_with_a_prefix_leaves_a_snapshot_where_they_part():
    rig = recurrent_rig()
    assert [hit_of(rig, PROMPT[:9] + [n] * 20) for n in range(4)] == [0, 0, 8, 8]


def test_choices_of_one_prompt_compute_it_once():
    rig = recurrent_rig()
    choices = [rig.add(PROMPT, 1) for _ in range(5)]
    rig.drain()
    assert [choice.initial_hit_tokens for choice in choices] == [0, 20, 20, 20, 20]
    assert rig.counts["steps"] == 2


def test_a_burst_computes_its_common_prefix_once():
    rig = recurrent_rig(budget=128)
    burst = [rig.add(PROMPT[:9] + [n] * 20, 1) for n in range(5)]
    rig.drain()
    assert [sequence.initial_hit_tokens for sequence in burst] == [0, 8, 8, 8, 8]
    assert rig.counts["steps"] == 2


def test_a_burst_whose_first_prompt_has_passed_the_fork_computes_the_prefix_twice():
    rig = recurrent_rig(budget=16)
    burst = [rig.add(PROMPT[:9] + [n] * 20, 1) for n in range(5)]
    rig.drain()
    assert [sequence.initial_hit_tokens for sequence in burst] == [0, 0, 8, 8, 8]


def test_a_rolling_snapshot_stays_once_it_has_been_hit():
    rig = recurrent_rig()
    sequence = rig.add(PROMPT, 40)
    run_until(rig, lambda: len(sequence.tokens) == 30)
    assert hit_of(rig, [*sequence.tokens[:29], 7]) == 28
    assert snapshots_of(rig, sequence.tokens) == [16, 20, 28, 60]


def test_an_urgent_request_that_waits_for_a_snapshot_preempts_nobody():
    rig = recurrent_rig()
    rig.add([1, 2], 30)
    rig.send()
    urgent = [rig.add(PROMPT, 1, priority=-1) for _ in range(2)]
    rig.drain()
    assert urgent[1].initial_hit_tokens == 20 and rig.scheduler.num_preemptions == 0


def test_the_least_recently_used_snapshots_are_evicted():
    rig, prompts = recurrent_rig(state_blocks=8), [[n] * 5 for n in range(10)]
    for prompt in prompts:
        hit_of(rig, prompt)
        assert hit_of(rig, prompts[0]) == 4
    kept = [bool(snapshots_of(rig, prompt)) for prompt in prompts]
    assert kept == [True] + [False] * 3 + [True] * 6


def test_without_spare_blocks_there_are_no_snapshots_and_no_preemptions():
    rig = recurrent_rig(state_blocks=4, slots=4, budget=128)
    sequences = [rig.add(PROMPT, 20) for _ in range(4)]
    assert len(rig.send().chunks) == 4
    rig.drain()
    assert rig.finished == sequences and rig.scheduler.num_preemptions == 0
    assert snapshots_of(rig, PROMPT) == []


@pytest.mark.parametrize(("state_blocks", "longest_draft"), [(6, 0), (9, 3), (64, 8)])
def test_a_draft_is_cut_to_the_spare_state_blocks(state_blocks, longest_draft):
    rig = recurrent_rig(state_blocks, max_draft_tokens=8, device=GPU, model=lambda c: c[-2])
    sequence, drafts = rig.add(PROMPT, 100), []
    while not sequence.owner.ended:
        drafts.append(rig.send().num_draft_tokens)
        rig.receive()
    assert max(drafts) == longest_draft


def test_an_xlora_has_a_state_and_snapshots_in_both_passes():
    rig = recurrent_rig()
    assert [hit_of(rig, PROMPT, adapters=a) for a in ([], [XLORA], [XLORA])] == [0, 0, 20]


def test_no_snapshot_is_taken_past_the_position_where_scalings_are_frozen():
    rig = recurrent_rig()
    frozen = rig.add(PROMPT, 20, adapters=[XLORA], freeze_scalings_after=3)
    run_until(rig, lambda: len(frozen.tokens) == 26)
    writes = []
    while step := rig.receive() or rig.send():
        writes.append(len(step.cache_updates.state_writes) // 4)
    assert frozen.owner.ended and set(writes) == {2}  # its own state, in each pass


def test_a_request_does_not_wait_for_a_chunk_with_other_tokens():
    rig = recurrent_rig()
    hit_of(rig, PROMPT)
    both = [rig.add([5] * 20, 1), rig.add(PROMPT[:9] + [7] * 9, 1)]
    assert rig.send().new_sequences == both


def test_a_hit_waits_a_step_while_other_hits_hold_the_blocks():
    rig, prompts = recurrent_rig(state_blocks=7), [[n] * 5 for n in range(4)]
    for prompt in prompts:
        hit_of(rig, prompt)
    sequences = [rig.add(prompt, 2) for prompt in prompts]
    assert [rig.send().new_sequences for _ in range(2)] == [sequences[:3], sequences[3:]]
    assert [sequence.initial_hit_tokens for sequence in sequences] == [4] * 4


def drafting_rig(length):
    """An idle rig, and its sequence of `length` tokens, whose next draft will give NaNs."""
    rig = recurrent_rig(max_draft_tokens=8, device=GPU, model=lambda c: c[-2])
    sequence = rig.add([1, 2] * 8, 40)
    sequence.may_draft = False
    while len(sequence.tokens) < length:
        rig.send()
        rig.receive()
    sequence.may_draft, rig.shard.failing_drafts = True, 1
    return rig, sequence


def test_a_chunk_that_starts_from_a_snapshot_has_no_draft():
    rig, sequence = drafting_rig(22)
    rig.scheduler.requeue(sequence)
    assert [(chunk.start, chunk.end) for chunk in rig.send().chunks] == [(20, 22)]
    rig.receive()
    assert rig.send().num_draft_tokens


def test_a_cancel_drops_the_snapshots_of_a_chunk_with_an_unverified_draft():
    rig, sequence = drafting_rig(24)
    assert rig.send().num_draft_tokens
    rig.scheduler.remove(sequence)
    assert snapshots_of(rig, sequence.tokens) == [12, 16, 20]
