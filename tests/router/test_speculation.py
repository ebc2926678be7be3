"""Speculation against a fake shard, whose steps take made-up times."""

import random

import pytest

from shardline_router.kv_cache.tables import Tables
from shardline_router.scheduling.draft_slots import DraftSlots
from shardline_router.scheduling.estimates import Cost
from shardline_router.scheduling.ngrams import Ngrams
from shardline_router.scheduling.scheduler import Chunk, ScheduledStep
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.speculator import Speculator
from support.rig import BLOCK, Rig

CPU, GPU = (0.020, 0.005), (0.006, 0.00002)  # seconds for a step, and for each row
WAIT = 0.001


def echo(period, errors):
    """A model that repeats itself, but for that share of its tokens."""

    def model(context):
        noise = hash(tuple(context)) // 7
        return context[-period:][0] if noise % 100 >= 100 * errors else noise % 997

    return model


class Speculating(Rig):
    """`agreement` is how often the draft model is right, if there is one."""

    failures = 0  # the share of drafts that spoil their whole chunk

    def __init__(self, model, *sizes, most=8, device=CPU, agreement=None, draft_slots=2):
        self.model, self.most, self.device = model, most, device
        self.agreement, self.lane_count = agreement, draft_slots
        self.seconds = self.drafted = self.accepted = self.overlapped = self.read = 0
        super().__init__(*sizes)

    def _boot(self):
        super()._boot()
        draft_slots = None if self.agreement is None else DraftSlots(self.lane_count, 4096)
        self.speculator, self.draft_slots = Speculator(self.scheduler, self.most, draft_slots), {}

    def _schedule(self):
        in_flight = [plan for plan, _ in self.in_flight]
        plan = self.speculator.schedule(in_flight) if self.most else self.scheduler.schedule()
        if plan:
            self.overlapped += bool(in_flight)
            self.seconds += 0 if in_flight else WAIT
            self.drafted += plan.drafted
        return plan

    def _draft(self, plan):
        for own in plan.draft_inputs:
            tokens = own.chunk.sequence.tokens
            draft_slot = (
                self.draft_slots.get(own.draft_slot, [])[: own.start] + tokens[own.start : own.end]
            )
            assert own.start < own.end and draft_slot == tokens[: own.end]
            self.read += own.end - own.start
            for _ in own.chunk.draft:
                wrong = hash((*draft_slot, -5)) // 7 % 100 >= 100 * self.agreement
                draft_slot.append(self.model(draft_slot) + wrong)
            own.chunk.draft = draft_slot[own.end :]
            self.draft_slots[own.draft_slot] = draft_slot[:-1] if own.chunk.draft else draft_slot
        for chunk in plan.chunks:
            if chunk.draft:
                self.tokens[chunk.slot][chunk.end - len(chunk.draft) :] = chunk.draft

    def _compute(self, plan):
        self.spoiled = []
        results = super()._compute(plan)
        self.kv |= dict.fromkeys(self.spoiled)
        return results

    def _sample(self, chunk, own):
        first, prompt = chunk.end + 1 - chunk.outputs, chunk.sequence.prompt_length
        out = [own[p] if p < prompt else self.model(own[:p]) for p in range(first, chunk.end + 1)]
        if chunk.draft and hash(tuple(own)) // 7 % 100 < 100 * self.failures:
            out = [-1] * len(out)
            for group in range(len(self.windows)):
                for p in range(chunk.start, chunk.end):
                    block = self.tables[chunk.slot * len(self.windows) + group, p // BLOCK]
                    self.spoiled.append((block, p % BLOCK))
        own[first : chunk.end + 1] = out
        return out

    def _verify(self, plan, chunk, tokens):
        if chunk.draft:
            tokens = tokens[: self.speculator.verify(plan, chunk, tokens)]
            if not tokens:
                return None
            self.accepted += len(tokens) - 1
        return tokens

    def receive(self):
        if self.in_flight:
            plan, (step, row) = self.in_flight[0][0], self.device
            passes = [max(1, len(own.chunk.draft)) for own in plan.draft_inputs]
            rows = sum(own.end - own.start - 1 for own in plan.draft_inputs) + sum(passes)
            draft = (step * max(passes, default=0) + row * rows) / 8
            seconds = step + row * plan.tokens + draft
            self.seconds += seconds
            super().receive()
            self.speculator.learn(plan, seconds, draft, seconds + WAIT)


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(5000), marks=pytest.mark.full)])
def test_no_token_changes_no_block_is_lost_and_no_wrong_guess_is_cached(seeds):
    accepted = rejected = read = 0
    for rng in map(random.Random, seeds):
        model, budget = echo(3, rng.choice([0, 0.1, 0.3])), rng.randint(2, 24)
        windows = rng.choice([(0,), (0,), (5,), (0, 1), (0, 6, 6)])
        blocks = Tables(BLOCK, budget, windows).most_blocks(60) + rng.randint(0, 12)
        rig = Speculating(
            model, blocks, min(rng.randint(1, 5), budget), budget, windows, device=GPU,
            most=rng.randint(1, 9), agreement=rng.choice([None, 0.8]),
            draft_slots=rng.randint(1, 2),
        )  # fmt: skip
        wanted, contexts = {}, [[1, 2, 3] * 4]
        for _ in range(200):
            action = rng.choices(["add", "send", "receive", "cancel", "crash"], [6, 60, 50, 2, 1])
            live = [own for own in wanted if own in rig.scheduler]
            if action == ["add"]:
                # What a shard holds, wrong guesses too, so that prefix hits would find them.
                prompt = rng.choice([*contexts, *rig.tokens.values()])[: rng.randint(1, 30)]
                score = rng.random() < 0.2
                wanted[rig.add(prompt, rng.randint(1, 30), score, rng.randint(-1, 1))] = score
            elif action == ["cancel"] and live:
                rig.scheduler.remove(victim := rng.choice(live))
                del wanted[victim]
            elif action == ["crash"]:
                wanted.pop(rig.crash(), None)
            elif action != ["cancel"]:
                getattr(rig, action[0])()
            rig.check_blocks()
        rig.drain()
        assert rig.scheduler.pool.in_use == 0
        for sequence, score in wanted.items():
            truth = sequence.tokens[: sequence.prompt_length]
            while len(truth) < sequence.max_length:
                truth.append(model(truth))
            assert rig.outputs[sequence] == truth[1 if score else sequence.prompt_length :]
        accepted, read = accepted + rig.accepted, read + rig.read
        rejected += rig.drafted - rig.accepted
    assert min(accepted, rejected, read) > 10 * len(seeds)


def race(model, streams=1, requests=2, prompt=40, tokens=100, **options):
    """The speed-up, and the rig that had it."""
    rigs = [Speculating(model, 4000, 64, 256, most=most, **options) for most in (0, 8)]
    for rig in rigs:
        rng = random.Random(0)
        for _ in range(requests):
            for _ in range(streams):
                rig.add(rng.sample(range(1000, 9000), prompt), tokens)
            rig.drain()
    return rigs[0].seconds / rigs[1].seconds, rigs[1]


def test_it_pays_where_text_repeats():
    assert race(echo(40, 0))[0] > 2.2


def test_where_nothing_repeats_nothing_is_drafted_and_steps_still_overlap():
    gain, rig = race(echo(40, 1))
    assert gain == pytest.approx(1) and rig.overlapped >= 198


def test_doubtful_guesses_are_drafted_only_where_rows_are_cheap():
    doubtful = {"model": echo(8, 0.25), "requests": 1, "streams": 8, "tokens": 200, "prompt": 8}
    (slow, on_cpu), (fast, on_gpu) = race(**doubtful), race(**doubtful, device=GPU)
    assert slow > 0.97 and fast > 1.1 and on_cpu.drafted < on_gpu.drafted / 5


def test_a_large_batch_ends_drafting():
    assert race(echo(8, 0.03), streams=64, requests=1, prompt=8, tokens=24)[1].drafted == 0


def test_a_good_draft_model_pays_and_a_bad_one_is_only_tried_now_and_then():
    assert race(echo(40, 1), agreement=0.9)[0] > 1.4
    gain, rig = race(echo(40, 1), requests=12, agreement=0.1)
    assert gain > 0.98 and 12 < rig.drafted < 100


def test_a_trial_ends_with_a_reply_that_is_too_short_for_it():
    _, rig = race(echo(40, 1), requests=5, prompt=1000, tokens=4, agreement=0.9)
    assert 0 < rig.read <= 1000


def test_a_running_sequence_keeps_its_lane_before_one_that_ended():
    draft_slots, plan = DraftSlots(2, 100), ScheduledStep()
    old, ended, new = sequences = [Sequence([1, 2, 3], 5) for _ in range(3)]
    old.slot = new.slot = 0
    for own in sequences:
        draft_slots.read(plan, Chunk(own, 0, 0, 0, 3, 1), 10, [own])
    assert [draft_slots.unread(own) for own in (old, ended, new)] == [0, 3, 0]


def test_a_draft_takes_only_free_blocks_and_gives_them_back():
    rig = Speculating(echo(2, 0), 8, 2, 32, device=GPU)
    sequences = [rig.add([seed, 2] * 4, 8) for seed in (0, 1)]  # 4 blocks each in the end
    rig.drain()
    assert rig.accepted and rig.scheduler.preemptions == 0 and set(rig.finished) == set(sequences)


def test_a_row_that_failed_after_the_first_is_left_to_a_later_step():
    rig = Speculating(echo(2, 0), 30, 1, 32, device=GPU)
    sequence = rig.add([1, 2] * 8, 30)
    while not (plan := rig.send()).drafted:
        rig.receive()
    chunk, length = plan.chunks[0], len(sequence.tokens)
    assert rig.speculator.verify(plan, chunk, [*chunk.draft[:2], -1, -1]) == 2
    assert sequence.num_computed_tokens == length + 1


@pytest.mark.parametrize("prompt", range(12, 12 + BLOCK))
def test_a_draft_that_spoils_its_chunk_fails_nothing_and_is_not_cached(prompt):
    rig = Speculating(echo(2, 0), 30, 2, 32, device=GPU)
    rig.failures, text = 1, [1, 2] * 20
    sequence = rig.add(text[:prompt], 12)
    while not rig.drafted:
        rig.receive()
        rig.send()
    rig.receive()
    urgent = rig.add(text[:30], 1, priority=-1)  # reads the cache before the other runs again
    rig.scheduler.remove(sequence)
    rig.drain()
    rig.scheduler.add(sequence)
    rig.drain()
    assert urgent.cached_tokens and rig.outputs[sequence] == text[prompt : prompt + 12]


def test_ngrams_follow_the_longest_match_and_index_a_long_prompt_in_pieces():
    tokens = [*range(100, 3000), 1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 1, 2, 3]
    ngrams = Ngrams(4000)
    ngrams.follow(tokens, 2000)
    assert ngrams.chances(4, 0) == []
    ngrams.follow(tokens := [*tokens, 4], 2000)
    assert len(ngrams.chances(4, 0)) == 4 and ngrams.guess(tokens, 3) == [5, 6, 9]


def test_the_cost_of_a_row_is_found_through_noise_and_stalls():
    cost, rng = Cost(), random.Random(0)
    for step in range(300):
        rows = rng.choice([1, 1, 4, 9])
        cost.learn(rows, (0.02 + 0.008 * rows) * (50 if step % 40 == 0 else rng.uniform(0.9, 1.1)))
    assert (cost.base, cost.row) == pytest.approx((0.02, 0.008), rel=0.1)
