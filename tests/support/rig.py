"""A scheduler with a fake shard, which checks every KV cache_index that a step reads."""

from collections import Counter, deque

from shardline_router.kv_cache.tables import GONE, Tables
from shardline_router.replicas.blame import blame
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence

BLOCK = 4


def next_token(context):
    return hash(tuple(context)) % 3


class Rig:
    def __init__(self, blocks=12, slots=4, budget=8, windows=(0,)):
        self.windows, self.budget = windows, budget
        self.sizes = blocks, slots, Tables(BLOCK, budget, windows)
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

    def _schedule(self):
        return self.scheduler.schedule()

    def send(self):
        if len(self.in_flight) == 2 or not (plan := self._schedule()):
            return None
        assert sum(chunk.end - chunk.start for chunk in plan.chunks) <= self.budget
        self.in_flight.append((plan, self._compute(plan)))
        return plan

    def _compute(self, plan):
        for sequence in plan.admitted:
            self.tokens[sequence.slot] = list(sequence.tokens)
        for slot, index, block in zip(*[iter(plan.blocks)] * 3, strict=True):
            self.tables[slot, index] = block

        self._draft(plan)

        def cache_index(slot, group, position):
            return self.tables[
                slot * len(self.windows) + group, position // BLOCK
            ], position % BLOCK

        # Groups take turns, as their layers do.
        for group, window in enumerate(self.windows):
            for c in plan.chunks:
                for p in range(c.start, c.end):
                    self.kv[cache_index(c.slot, group, p)] = group, self.tokens[c.slot][: p + 1]
            for c in plan.chunks:
                for p in range(max(0, c.start + 1 - window) if window else 0, c.end):
                    assert self.kv[cache_index(c.slot, group, p)] == (
                        group,
                        self.tokens[c.slot][: p + 1],
                    )
        return [self._sample(chunk, self.tokens[chunk.slot]) for chunk in plan.chunks]

    def _draft(self, plan):
        pass

    def _sample(self, chunk, own):
        if chunk.outputs and chunk.end == len(own):
            own.append(next_token(own))
        return own[chunk.end + 1 - chunk.outputs : chunk.end + 1]

    def _verify(self, plan, chunk, tokens):
        return tokens

    def receive(self):
        if not self.in_flight:
            return
        plan, results = self.in_flight.popleft()
        for chunk, tokens in zip(plan.chunks, results, strict=True):
            if chunk.current:
                if (tokens := self._verify(plan, chunk, tokens)) is None:
                    continue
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
