"""The scheduler against a fake shard, whose tokens depend on every KV slot that it reads."""

from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_router.replicas.blame import blame
from shardline_router.scheduling.block_pool import BlockPool
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.tables import GONE, Tables

BLOCK = 4


def next_token(context):
    return hash(tuple(context)) % 3


class Rig:
    def __init__(self, blocks=12, seats=4, budget=8, windows=(0,)):
        self.windows, self.budget = windows, budget
        self.sizes = blocks, seats, Tables(BLOCK, budget, windows)
        self.outputs, self.finished = {}, []
        self._boot()

    def _boot(self):
        self.scheduler = Scheduler(*self.sizes)
        self.in_flight, self.kv, self.tokens, self.tables = deque(), {}, {}, {}

    def add(self, prompt, new_tokens, score=False, priority=0):
        sequence = Sequence(prompt, new_tokens, score)
        sequence.priority = priority
        self.scheduler.add(sequence)
        self.outputs[sequence] = []
        return sequence

    def send(self):
        if len(self.in_flight) == 2 or not (plan := self.scheduler.schedule()):
            return None
        assert sum(chunk.end - chunk.start for chunk in plan.chunks) <= self.budget
        self.in_flight.append((plan, self._compute(plan)))
        return plan

    def _compute(self, plan):
        for sequence in plan.admitted:
            self.tokens[sequence.seat] = list(sequence.tokens)
        for seat, index, block in zip(*[iter(plan.blocks)] * 3, strict=True):
            self.tables[seat, index] = block

        def slot(seat, group, position):
            return self.tables[
                seat * len(self.windows) + group, position // BLOCK
            ], position % BLOCK

        # Groups take turns, as their layers do.
        for group, window in enumerate(self.windows):
            for c in plan.chunks:
                for p in range(c.start, c.end):
                    self.kv[slot(c.seat, group, p)] = group, self.tokens[c.seat][: p + 1]
            for c in plan.chunks:
                for p in range(max(0, c.start + 1 - window) if window else 0, c.end):
                    assert self.kv[slot(c.seat, group, p)] == (group, self.tokens[c.seat][: p + 1])
        results = []
        for c in plan.chunks:
            own = self.tokens[c.seat]
            if c.outputs and c.end == len(own):
                own.append(next_token(own))
            results.append(own[c.end + 1 - c.outputs : c.end + 1])
        return results

    def receive(self):
        if not self.in_flight:
            return
        plan, results = self.in_flight.popleft()
        for chunk, tokens in zip(plan.chunks, results, strict=True):
            if chunk.current:
                self.scheduler.confirm(chunk, tokens)
                self.outputs[chunk.sequence] += tokens
                if len(chunk.sequence.tokens) == chunk.sequence.max_length:
                    self.scheduler.remove(chunk.sequence)
                    self.finished.append(chunk.sequence)

    def crash(self):
        culprit = blame(plan for plan, _ in self.in_flight)
        sequences = self.scheduler.evacuate()
        assert self.scheduler.pool.in_use == 0
        self._boot()
        for sequence in sequences:
            if sequence is not culprit:
                self.scheduler.add(sequence)
        return culprit

    def check_blocks(self):
        pool = self.scheduler.pool
        held = Counter(
            block
            for s in self.scheduler.running
            for table in s.tables
            for block in table
            if block != GONE
        )
        assert held == pool._users
        everywhere = [*held, *pool._idle, *pool._blank, *range(pool._untouched, pool.size)]
        assert sorted(everywhere) == list(range(pool.size))

    def drain(self):
        for _ in range(5000):
            self.send()
            self.send()
            self.receive()
            self.check_blocks()
            if not len(self.scheduler):
                return
        raise AssertionError("a request starved")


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
    actions, spare, seats, budget, windows
):
    blocks = Tables(BLOCK, budget, windows).most_blocks(32) + spare
    rig, wanted = Rig(blocks, min(seats, budget), budget, windows), {}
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
    rig = Rig(blocks=40, seats=2)
    low, usual = rig.add([1] * 4, 20, priority=1), rig.add([2] * 4, 20)
    rig.send()
    later, urgent = rig.add([3] * 4, 20), rig.add([4] * 4, 5, priority=-1)
    rig.receive()
    assert [chunk.sequence for chunk in rig.send().chunks] == [urgent, usual]
    rig.drain()
    assert rig.finished == [urgent, usual, later, low] and rig.scheduler.preemptions == 1


def test_an_urgent_request_takes_the_only_seat_at_once():
    rig = Rig(seats=1)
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
