"""Assigns the slots of the draft model's KV cache."""

from dataclasses import dataclass

from shardline_router.scheduling.estimates import AcceptanceRate, StepCost
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.step import Chunk, DraftInput, ScheduledStep


@dataclass(slots=True)
class _DraftSlot:
    number: int
    acceptance_rate: AcceptanceRate
    num_computed_tokens: int = 0  # confirmed tokens whose keys and values it holds


class DraftSlots:
    """The draft model caches `count` sequences of up to `length` tokens each. A sequence that
    loses its draft slot loses only time, as the draft model can compute its tokens again."""

    def __init__(self, count: int, length: int) -> None:
        self.count, self.length = count, length
        self.cost = StepCost()  # of one forward pass of the draft model
        self._overall_rate = AcceptanceRate(0.5, 2)  # the first estimate for a new sequence
        self._slots: dict[Sequence, _DraftSlot] = {}

    def acceptance_rate(self, sequence: Sequence) -> float:
        slot = self._slots.get(sequence)
        return (slot.acceptance_rate if slot else self._overall_rate).value

    def backlog(self, sequence: Sequence) -> int:
        """How many tokens the draft model must compute before it can draft for the sequence."""
        slot = self._slots.get(sequence)
        return len(sequence.tokens) - (slot.num_computed_tokens if slot else 0)

    def feed(self, step: ScheduledStep, chunk: Chunk, max_tokens: int, keep: list[Sequence]) -> int:
        """Adds up to `max_tokens` of the backlog to the step, and returns how many. The sequences
        in `keep` do not lose their draft slots to this one."""
        sequence = chunk.sequence
        slot = self._slots.get(sequence) or self._assign(sequence, keep)
        # After a preemption there may be no backlog, but a draft needs the last token's logits.
        start = min(slot.num_computed_tokens, len(sequence.tokens) - 1)
        end = slot.num_computed_tokens = min(len(sequence.tokens), start + max_tokens)
        step.draft_inputs.append(DraftInput(chunk, slot.number, start, end))
        return end - start

    def observe(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        slot = self._slots[sequence]
        # The draft model sampled its last draft token, but did not compute it.
        slot.num_computed_tokens += min(num_accepted, num_drafted - 1)
        for index in range(min(num_accepted + 1, num_drafted)):
            slot.acceptance_rate.observe(index < num_accepted)
            self._overall_rate.observe(index < num_accepted)

    def _assign(self, sequence: Sequence, keep: list[Sequence]) -> _DraftSlot:
        """Takes an unused draft slot, or else prefers that of a sequence which no longer runs."""
        number = len(self._slots)
        if number == self.count:
            others = (other for other in self._slots if other not in keep)
            number = self._slots.pop(min(others, key=lambda other: other.slot is not None)).number
        self._slots[sequence] = _DraftSlot(number, AcceptanceRate(self._overall_rate.value, 8))
        return self._slots[sequence]
