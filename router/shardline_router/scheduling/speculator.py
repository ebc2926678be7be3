"""Speculative decoding: adds draft tokens to a step where they should raise its token rate."""

from collections import abc
from math import inf
from operator import itemgetter
from typing import NamedTuple

from shardline_router.scheduling.draft_slots import DraftSlots
from shardline_router.scheduling.estimates import StepCost
from shardline_router.scheduling.ngrams import NgramProposer
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.step import Chunk, ScheduledStep

_INDEXED_PER_STEP = 2048  # tokens added to the n-gram indexes, over all sequences
_MIN_SPEEDUP = 1.02  # a smaller gain is within the error of the estimates
_MAX_THRESHOLD = 0.9  # if a draft token would need a higher probability to pay, none is sought
_PAYBACK_TOKENS = 256  # within which the draft model must earn back its prefill of a sequence
# The draft model's acceptance rate is known only from its drafts. So while it is unused, it gets
# short trials, which take this share of the time.
_TRIAL_SHARE, _TRIAL_STEPS, _TRIAL_DRAFT_TOKENS = 0.01, 6, 2


class _Proposal(NamedTuple):
    """How to draft in one step. An index is a position in the list of candidate sequences."""

    tokens_per_second: float
    draft_lengths: dict[int, int]  # by index
    from_draft_model: abc.Container[int] = ()  # indices; the other drafts are n-grams


class Speculator:
    """Wraps a scheduler. Call `schedule` here instead, `verify` before confirming a chunk with a
    draft, and `observe` after every step.

    A draft continues its sequence's last token, which must be known. So a step with drafts is
    alone in flight. To overlap steps by leaving out the drafting sequences would cost far more.
    """

    def __init__(
        self, scheduler: Scheduler, max_draft_tokens: int, draft_slots: DraftSlots | None = None
    ) -> None:
        self.draft_slots = draft_slots  # None without a draft model
        self._scheduler, self._max_draft_tokens = scheduler, max_draft_tokens
        self._cost = StepCost()
        self._idle_seconds = 0.0  # that the shards wait after a step that was alone in flight
        self._trial_seconds = inf  # saved up for the next trial
        self._trial_steps_left = 0
        self._trial_sequence: Sequence | None = None

    def schedule(self, in_flight: abc.Sequence[ScheduledStep]) -> ScheduledStep | None:
        """Also returns None while it is better to wait for a result, and then draft."""
        scheduler = self._scheduler
        if in_flight:
            if in_flight[-1].num_draft_tokens:
                return None
            num_tokens = sum([s.num_tokens - s.num_computed_tokens for s in scheduler.running])
            _, proposal = self._propose(scheduler.running, num_tokens)
            return None if proposal.draft_lengths else scheduler.schedule()
        if step := scheduler.schedule():
            chunks = {c.sequence: c for c in step.chunks if c.end == len(c.sequence.tokens)}
            candidates, proposal = self._propose(chunks, step.num_tokens)
            self._add_drafts(step, [chunks[sequence] for sequence in candidates], proposal)
        return step

    def verify(self, step: ScheduledStep, chunk: Chunk, sampled: list[int]) -> int:
        """Accepts the draft tokens that equal the sampled ones, up to the first that does not.
        Returns how many of the valid chunk's outputs stand."""
        if sampled[0] < 0:
            # A draft token may be the cause: attention weighs later rows by 0, and 0 * NaN is NaN.
            chunk.sequence.may_draft = False
            self._scheduler.undo_chunk(chunk)
            return 0
        draft, num_accepted = chunk.draft, 0
        while num_accepted < len(draft) and draft[num_accepted] == sampled[num_accepted]:
            # An output that failed is left to a later step, as the reply may end before it.
            if sampled[num_accepted + 1] < 0:
                break
            num_accepted += 1
        if self.draft_slots and any(fed.chunk is chunk for fed in step.draft_inputs):
            self.draft_slots.observe(chunk.sequence, len(draft), num_accepted)
        self._scheduler.accept_draft(chunk, num_accepted)
        return num_accepted + 1

    def observe(
        self, step: ScheduledStep, seconds: float, draft_seconds: float, interval: float
    ) -> None:
        """`seconds` includes `draft_seconds`. `interval` is the time since the last result."""
        if step.draft_inputs and self.draft_slots:
            passes = [max(1, len(fed.chunk.draft)) for fed in step.draft_inputs]
            num_tokens = sum(fed.end - fed.start - 1 for fed in step.draft_inputs) + sum(passes)
            self.draft_slots.cost.observe(num_tokens / max(passes), draft_seconds / max(passes))
        else:
            self._trial_seconds += _TRIAL_SHARE * seconds
        # Prefill tokens skip the LM head, so their cost says little about a draft token's.
        if step.num_tokens - step.num_draft_tokens == len(step.chunks):
            self._cost.observe(step.num_tokens, seconds - draft_seconds)
        if step.num_draft_tokens:
            idle = min(max(interval - seconds, 0), seconds)
            self._idle_seconds += (idle - self._idle_seconds) / 8
        else:
            self._idle_seconds *= 0.99  # or one slow period would end drafting for good

    def _propose(
        self, sequences: abc.Iterable[Sequence], num_tokens: int
    ) -> tuple[list[Sequence], _Proposal]:
        """The sequences that may draft, and the best drafts for a step of `num_tokens` so far."""
        seconds = self._cost(num_tokens)
        # A less probable draft token yields fewer tokens for its time than the step already does.
        threshold = self._cost.per_token * num_tokens / seconds if seconds else 1
        if threshold > _MAX_THRESHOLD or not 0 < num_tokens < self._scheduler.max_step_tokens:
            return [], _Proposal(0, {})
        candidates = [
            sequence
            for sequence in sequences
            if sequence.may_draft
            and not sequence.num_crashes
            and sequence.prompt_length < len(sequence.tokens) < sequence.max_length - 1
        ]
        probabilities = []
        for sequence in candidates:
            ngrams = sequence.ngrams = sequence.ngrams or NgramProposer(sequence.max_length)
            max_indexed = _INDEXED_PER_STEP // len(candidates) + self._max_draft_tokens
            ngrams.update(sequence.tokens, max_indexed)
            probabilities.append(ngrams.probabilities(self._max_draft_length(sequence), threshold))
        best = self._select_tokens(probabilities, num_tokens, 0)
        if best.tokens_per_second < (to_beat := _MIN_SPEEDUP * num_tokens / seconds):
            best = _Proposal(to_beat, {})
        if slots := self.draft_slots:
            fitting = [
                (index, sequence)
                for index, sequence in enumerate(candidates)
                if len(sequence.tokens) + self._max_draft_tokens <= slots.length
            ][: slots.count]
            trial = self._trial(slots, fitting, best)
            best = trial or self._with_draft_model(slots, fitting, probabilities, num_tokens, best)
        return candidates, best

    def _max_draft_length(self, sequence: Sequence) -> int:
        return min(self._max_draft_tokens, sequence.max_length - len(sequence.tokens) - 1)

    def _select_tokens(
        self, probabilities: list[list[float]], num_tokens: int, extra_seconds: float
    ) -> _Proposal:
        """Takes the most probable draft tokens, for as long as each raises the token rate."""
        offers = [(p, index) for index, draft in enumerate(probabilities) for p in draft]
        offers.sort(key=itemgetter(0), reverse=True)
        expected_tokens, per_token = float(num_tokens), self._cost.per_token
        seconds = self._cost(num_tokens) + self._idle_seconds + extra_seconds
        lengths: dict[int, int] = {}
        for probability, index in offers[: self._scheduler.max_step_tokens - num_tokens]:
            if probability * seconds <= per_token * expected_tokens:
                break
            expected_tokens, seconds = expected_tokens + probability, seconds + per_token
            lengths[index] = lengths.get(index, 0) + 1
        return _Proposal(expected_tokens / seconds, lengths)

    def _trial(
        self, slots: DraftSlots, fitting: list[tuple[int, Sequence]], best: _Proposal
    ) -> _Proposal | None:
        """Adds a short draft by the draft model to `best`, if a trial is running or is due."""
        if not any(sequence is self._trial_sequence for _, sequence in fitting):
            self._trial_steps_left, self._trial_sequence = 0, None
        for index, sequence in fitting:
            if index in best.draft_lengths:
                continue
            if self._trial_steps_left and sequence is not self._trial_sequence:
                continue
            drafting = _TRIAL_STEPS * _TRIAL_DRAFT_TOKENS * (slots.cost(1) + self._cost.per_token)
            if self._trial_seconds >= slots.cost.per_token * slots.backlog(sequence) + drafting:
                self._trial_seconds, self._trial_steps_left = 0, _TRIAL_STEPS
                self._trial_sequence = sequence
            if not self._trial_steps_left:
                break
            length = min(_TRIAL_DRAFT_TOKENS, self._max_draft_length(sequence))
            return _Proposal(inf, best.draft_lengths | {index: length}, {index})
        return None

    def _with_draft_model(
        self,
        slots: DraftSlots,
        fitting: list[tuple[int, Sequence]],
        probabilities: list[list[float]],
        num_tokens: int,
        best: _Proposal,
    ) -> _Proposal:
        """Tries the draft model, at each draft length, for the sequences where its acceptance rate
        is above the n-grams'. Returns `best` if that is still the fastest."""
        users = {
            index: sequence
            for index, sequence in fitting
            if slots.acceptance_rate(sequence) > max(probabilities[index], default=0)
        }
        if not (users and slots.cost(1)):
            return best
        # The draft model's prefill, spread over the tokens that are still to come.
        catch_up_seconds = slots.cost.per_token * sum(
            slots.backlog(user) / min(user.max_length - len(user.tokens), _PAYBACK_TOKENS)
            for user in users.values()
        )
        probabilities = list(probabilities)
        for depth in range(1, self._max_draft_tokens + 1):
            for index, user in users.items():
                rate, length = slots.acceptance_rate(user), min(depth, self._max_draft_length(user))
                probabilities[index] = [rate ** (n + 1) for n in range(length)]
            extra_seconds = depth * slots.cost(len(users)) + (depth + 1) * catch_up_seconds
            proposal = self._select_tokens(probabilities, num_tokens, extra_seconds)
            if proposal.tokens_per_second > best.tokens_per_second:
                best = proposal._replace(from_draft_model=users)
        return best

    def _add_drafts(self, step: ScheduledStep, chunks: list[Chunk], proposal: _Proposal) -> None:
        scheduler, slots = self._scheduler, self.draft_slots
        _, lengths, from_draft_model = proposal
        users = [chunks[index].sequence for index in lengths if index in from_draft_model]
        feed_budget = scheduler.max_step_tokens
        for index, length in lengths.items():
            chunk = chunks[index]
            sequence = chunk.sequence
            if not (slots and index in from_draft_model):
                assert sequence.ngrams
                scheduler.add_draft(step, chunk, sequence.ngrams.propose(sequence.tokens, length))
            elif feed_budget:
                feed_budget -= slots.feed(step, chunk, feed_budget, users)
                if not slots.backlog(sequence):
                    scheduler.add_draft(step, chunk, [0] * length)  # the shard fills them in
                    self._trial_steps_left = max(0, self._trial_steps_left - 1)
