"""Adds drafts to a step, where they are expected to give more tokens a second.

A draft starts from its sequence's last token, so a step with drafts is alone in flight. Leaving
only the drafting sequences out of every other step would cost far more than that wait.
"""

from collections import abc
from math import inf
from operator import itemgetter
from typing import Generic, NamedTuple

from shardline_router.scheduling.draft_slots import DraftSlots
from shardline_router.scheduling.estimates import Cost
from shardline_router.scheduling.ngrams import Ngrams
from shardline_router.scheduling.scheduler import Chunk, S, ScheduledStep, Scheduler

_INDEXED_PER_STEP = 2048  # tokens, over all sequences
_MARGIN = 1.02  # a smaller gain is within the error of the estimates
_HOPELESS = 0.9  # where a guess must be likelier than this, none is looked for
_HORIZON = 256  # tokens within which the draft model must earn back its reading of a prompt
# Only drafting shows what the draft model is worth, so it gets short trials out of this share.
_TRIAL_SHARE, _TRIAL_STEPS, _TRIAL_DRAFT = 0.01, 6, 2


class _Choice(NamedTuple):
    speed: float  # expected tokens a second
    counts: dict[int, int]  # by index among the candidates
    by_model: abc.Container[int] = ()


class Speculator(Generic[S]):
    def __init__(
        self, scheduler: Scheduler[S], most: int, draft_slots: DraftSlots[S] | None = None
    ) -> None:
        self._scheduler, self._most, self.draft_slots = scheduler, most, draft_slots
        self._cost = Cost()
        self._wait = 0.0  # seconds that the shards idle after a step that was alone in flight
        self._allowance = inf  # seconds saved up for a trial
        self._trial = 0  # steps left of it
        self._tried: S | None = None  # whose reading it has paid for

    def schedule(self, in_flight: abc.Sequence[ScheduledStep[S]]) -> ScheduledStep[S] | None:
        """In the scheduler's place. Gives nothing while it is better to wait for a result."""
        scheduler = self._scheduler
        if in_flight:
            if in_flight[-1].drafted:
                return None
            rows = sum([own.num_tokens - own.num_computed_tokens for own in scheduler.running])
            return None if self._choose(scheduler.running, rows)[1].counts else scheduler.schedule()
        if plan := scheduler.schedule():
            ready = {c.sequence: c for c in plan.chunks if c.end == len(c.sequence.tokens)}
            candidates, choice = self._choose(ready, plan.tokens)
            self._draft(plan, [ready[own] for own in candidates], choice)
        return plan

    def verify(self, plan: ScheduledStep[S], chunk: Chunk[S], sampled: list[int]) -> int:
        """Cuts a current chunk after its last right guess; gives how many of its outputs hold."""
        if sampled[0] < 0:
            # Perhaps only through a guess: attention weighs a later row by 0, and 0 * NaN is NaN.
            chunk.sequence.may_draft = False
            self._scheduler.undo(chunk)
            return 0
        draft, accepted = chunk.draft, 0
        # A row that failed is left to a later step, as the reply may end before it.
        while accepted < len(draft) and draft[accepted] == sampled[accepted]:
            if sampled[accepted + 1] < 0:
                break
            accepted += 1
        if self.draft_slots and any(reading.chunk is chunk for reading in plan.draft_inputs):
            self.draft_slots.learn(chunk.sequence, len(draft), accepted)
        self._scheduler.accept(chunk, accepted)
        return accepted + 1

    def learn(
        self, plan: ScheduledStep[S], seconds: float, draft_seconds: float, interval: float
    ) -> None:
        """`seconds` includes `draft_seconds`; `interval` is the time since the last result."""
        if plan.draft_inputs and self.draft_slots:
            counts = [max(1, len(own.chunk.draft)) for own in plan.draft_inputs]
            rows = sum(own.end - own.start - 1 for own in plan.draft_inputs) + sum(counts)
            self.draft_slots.cost.learn(rows / max(counts), draft_seconds / max(counts))
        else:
            self._allowance += _TRIAL_SHARE * seconds
        # Rows of a prompt skip the head, and so say little about a draft's.
        if plan.tokens - plan.drafted == len(plan.chunks):
            self._cost.learn(plan.tokens, seconds - draft_seconds)
        if plan.drafted:
            self._wait += (min(max(interval - seconds, 0), seconds) - self._wait) / 8
        else:
            self._wait *= 0.99  # or one bad spell would end drafting for good

    def _choose(self, sequences: abc.Iterable[S], rows: int) -> tuple[list[S], _Choice]:
        """For a step that has `rows` without drafts."""
        seconds = self._cost(rows)
        # A less likely row gives fewer tokens for its time than the step does already.
        least = self._cost.row * rows / seconds if seconds else 1
        if least > _HOPELESS or not 0 < rows < self._scheduler.step_tokens:
            return [], _Choice(0, {})
        candidates = [
            own
            for own in sequences
            if own.may_draft
            and not own.strikes
            and own.prompt_length < len(own.tokens) < own.max_length - 1
        ]
        chances = []
        for own in candidates:
            own.ngrams = own.ngrams or Ngrams(own.max_length)
            own.ngrams.follow(own.tokens, _INDEXED_PER_STEP // len(candidates) + self._most)
            chances.append(own.ngrams.chances(self._room(own), least))
        best = self._fill(chances, rows, 0)
        if best.speed < _MARGIN * rows / seconds:
            best = _Choice(_MARGIN * rows / seconds, {})
        if self.draft_slots:
            best = self._with_model(self.draft_slots, candidates, chances, rows, best)
        return candidates, best

    def _room(self, sequence: S) -> int:
        return min(self._most, sequence.max_length - len(sequence.tokens) - 1)

    def _fill(self, chances: list[list[float]], rows: int, overhead: float) -> _Choice:
        """Takes the likeliest rows, for as long as each speeds the step up."""
        offers = [(chance, index) for index, own in enumerate(chances) for chance in own]
        offers.sort(key=itemgetter(0), reverse=True)
        tokens, seconds = float(rows), self._cost(rows) + self._wait + overhead
        counts: dict[int, int] = {}
        for chance, index in offers[: self._scheduler.step_tokens - rows]:
            if chance * seconds <= self._cost.row * tokens:
                break
            tokens, seconds = tokens + chance, seconds + self._cost.row
            counts[index] = counts.get(index, 0) + 1
        return _Choice(tokens / seconds, counts)

    def _with_model(
        self,
        draft_slots: DraftSlots[S],
        candidates: list[S],
        chances: list[list[float]],
        rows: int,
        best: _Choice,
    ) -> _Choice:
        """The best choice if the draft model may guess wherever it is likelier to be right."""
        fitting = [
            (index, own)
            for index, own in enumerate(candidates)
            if len(own.tokens) + self._most <= draft_slots.length
        ][: draft_slots.count]
        if not any(own is self._tried for _, own in fitting):
            self._trial, self._tried = 0, None
        for index, own in fitting:
            if index not in best.counts and (not self._trial or own is self._tried):
                guessing = _TRIAL_STEPS * _TRIAL_DRAFT * (draft_slots.cost(1) + self._cost.row)
                if self._allowance >= draft_slots.cost.row * draft_slots.unread(own) + guessing:
                    self._allowance, self._trial, self._tried = 0, _TRIAL_STEPS, own
                if self._trial:
                    counts = best.counts | {index: min(_TRIAL_DRAFT, self._room(own))}
                    return _Choice(inf, counts, {index})
                break
        users = {
            i: own for i, own in fitting if draft_slots.chance(own) > max(chances[i], default=0)
        }
        if not (users and draft_slots.cost(1)):
            return best
        # The unread tokens for each token still to come.
        backlog = sum(
            draft_slots.unread(own) / min(own.max_length - len(own.tokens), _HORIZON)
            for own in users.values()
        )
        chances = list(chances)
        for depth in range(1, self._most + 1):
            for index, own in users.items():
                chance = draft_slots.chance(own)
                chances[index] = [chance ** (n + 1) for n in range(min(depth, self._room(own)))]
            overhead = (
                depth * draft_slots.cost(len(users)) + (depth + 1) * backlog * draft_slots.cost.row
            )
            if (choice := self._fill(chances, rows, overhead)).speed > best.speed:
                best = choice._replace(by_model=users)
        return best

    def _draft(self, plan: ScheduledStep[S], chunks: list[Chunk[S]], choice: _Choice) -> None:
        draft_slots, budget = self.draft_slots, self._scheduler.step_tokens
        users = [chunks[index].sequence for index in choice.counts if index in choice.by_model]
        for index, count in choice.counts.items():
            chunk = chunks[index]
            sequence = chunk.sequence
            if not (draft_slots and index in choice.by_model):
                assert sequence.ngrams
                self._scheduler.extend(plan, chunk, sequence.ngrams.guess(sequence.tokens, count))
            elif budget:
                budget -= draft_slots.read(plan, chunk, budget, users)
                if not draft_slots.unread(sequence):
                    self._scheduler.extend(plan, chunk, [0] * count)  # the shard fills them in
                    self._trial = max(0, self._trial - 1)
