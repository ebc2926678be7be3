"""One token budget per step, spent on what sequences know but have not computed: by priority,
then oldest first.

Shards run steps in order, and within a step store all keys before reading any. So a block can be
shared as soon as the step that fills it is planned, and taken back while steps that use it are
still in flight.
"""

from bisect import insort_left, insort_right
from collections import abc, deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from shardline_router.kv_cache.block_pool import BlockPool, extend_keys
from shardline_router.kv_cache.tables import GONE, Tables
from shardline_router.scheduling.prefill_budget import PrefillBudget
from shardline_router.scheduling.residency import Residency
from shardline_router.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)
_PRIORITY = attrgetter("priority")
# Admitting a sequence takes time in step with its length, even if all of it is cached. A step
# admits no more once it has this many tokens' worth, so that planning it stays quick.
_ADMITTED_TOKENS = 1 << 17
# Reading a step's result takes time too, so it scores prompts only up to this many logprobs.
_STEP_LOGPROBS = 1 << 14


@dataclass(slots=True)
class Chunk(Generic[S]):
    sequence: S
    epoch: int
    slot: int
    start: int
    end: int
    outputs: int  # for the positions just after its last `outputs` tokens
    draft: abc.Sequence[int] = ()  # guesses, which are its last tokens until some are accepted

    @property
    def current(self) -> bool:
        return self.epoch == self.sequence.epoch


@dataclass(slots=True)
class DraftInput(Generic[S]):
    """Tokens for the draft model, which then guesses the chunk's draft, if that has one."""

    chunk: Chunk[S]
    draft_slot: int
    start: int
    end: int


@dataclass(slots=True)
class ScheduledStep(Generic[S]):
    placed: list[str] = field(default_factory=list)  # ids of adapters
    admitted: list[S] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)  # triples of table, index, block
    chunks: list[Chunk[S]] = field(default_factory=list)
    draft_inputs: list[DraftInput[S]] = field(default_factory=list)
    tokens: int = 0
    drafted: int = 0  # of those
    logprobs: int = 0  # in the chunks' outputs
    admitted_tokens: int = 0  # the lengths of `admitted`, added up
    prompt_room: int | None = None  # tokens left for chunks longer than one, once there is any


class Scheduler(Generic[S]):
    """Every sequence must fit the pool alone; then the first always advances."""

    def __init__(
        self,
        blocks: int,
        slots: int,
        tables: Tables,
        residency: Residency | None = None,
        pace: PrefillBudget | None = None,
    ) -> None:
        self.pool = BlockPool(blocks)
        self.running: list[S] = []  # both by priority, then oldest first
        self.waiting: deque[S] = deque()
        self.preemptions = 0
        self.residency = residency or Residency()
        self.pace = pace or PrefillBudget()
        self._tables = {passes: tables.for_passes(passes) for passes in (1, 2)}
        self._slot_count, self._groups = slots, len(tables.windows)
        self._block_size, self.step_tokens = tables.block_size, tables.step_tokens
        self._slides = any(tables.windows)
        self._slots = list(reversed(range(slots)))

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def __contains__(self, sequence: S) -> bool:
        return sequence in self.running or sequence in self.waiting

    def add(self, sequence: S) -> None:
        insort_right(self.waiting, sequence, key=_PRIORITY)

    def remove(self, sequence: S) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
        else:
            self._free(sequence)

    def requeue(self, sequence: S) -> None:
        """Frees a running sequence's blocks, and voids its steps in flight."""
        self._free(sequence)
        insort_left(self.waiting, sequence, key=_PRIORITY)

    def evacuate(self) -> list[S]:
        """Gives up every sequence, oldest first, ready for another scheduler."""
        sequences = [*self.running, *self.waiting]
        while self.running:
            self._free(self.running[-1])
        self.waiting.clear()
        return sequences

    def cached_tokens(self, sequence: S) -> int:
        return len(self._hits(sequence)[0]) * self._block_size

    def schedule(self) -> ScheduledStep[S] | None:
        plan: ScheduledStep[S] = ScheduledStep()
        self._isolate_suspect()
        preemptions = self.preemptions
        for sequence in list(self.running):
            if self.waiting and self.waiting[0].priority < sequence.priority:
                self._overtake(sequence, plan)
            if sequence.slot is not None:
                self._advance(sequence, plan)
        if self.preemptions == preemptions or not self.running:
            while self._has_room(plan) and (first := self._next()) and self._admit(first, plan):
                self._advance(first, plan)
        return plan if plan.chunks else None

    def _next(self) -> S | None:
        """The first waiting sequence that could run."""
        return next((sequence for sequence in self.waiting if not sequence.awaits_mask), None)

    def _has_room(self, plan: ScheduledStep[S]) -> bool:
        return (
            plan.tokens < self.step_tokens
            and plan.prompt_room != 0
            and plan.admitted_tokens < _ADMITTED_TOKENS
        )

    def _overtake(self, rival: S, plan: ScheduledStep[S]) -> None:
        """Starts the more urgent sequences, in the room of those that are not yet in the plan."""
        while (
            rival.slot is not None
            and not rival.suspect
            and self._has_room(plan)
            and (first := self._next())
            and first.priority < rival.priority
        ):
            if self._admit(first, plan):
                self._advance(first, plan)
            else:
                self._preempt_last()

    def confirm(self, chunk: Chunk[S], tokens: list[int]) -> None:
        """Takes a current chunk's outputs."""
        sequence = chunk.sequence
        if chunk.end >= sequence.struck_at:
            sequence.strikes = 0
        if tokens:
            sequence.next_output = chunk.end + 1
            if chunk.end >= sequence.prompt_length:
                sequence.tokens.append(tokens[-1])
                sequence.num_output_placeholders -= 1

    def extend(self, plan: ScheduledStep[S], chunk: Chunk[S], draft: list[int]) -> None:
        """Adds as much of a draft as the step and the free blocks have room for. The chunk must
        end with its sequence's last confirmed token, and get no successor until `accept`."""
        sequence = chunk.sequence
        held = len(sequence.tables[0])
        room = (held + self.pool.free // len(sequence.tables)) * self._block_size - chunk.end
        chunk.draft = draft[: min(room, self.step_tokens - plan.tokens)]
        count = len(chunk.draft)
        chunk.end += count
        chunk.outputs += count
        plan.tokens += count
        plan.drafted += count
        self._grow(sequence, self._tables[1].blocks_for(chunk.end) - held, plan)

    def accept(self, chunk: Chunk[S], count: int) -> None:
        """Keeps that much of a current chunk's draft. Only now does it count as computed, so a
        block with a wrong guess in it is never published."""
        sequence = chunk.sequence
        sequence.tokens += chunk.draft[:count]
        sequence.num_computed_tokens = chunk.end = len(sequence.tokens)
        self._trim(sequence)

    def undo(self, chunk: Chunk[S]) -> None:
        """In place of `accept` and `confirm`: a later step computes it again, without its draft."""
        sequence = chunk.sequence
        sequence.num_computed_tokens, sequence.num_output_placeholders = chunk.start, 0
        sequence.num_cached_blocks = min(
            sequence.num_cached_blocks, chunk.start // self._block_size
        )
        for table in sequence.tables:
            self.pool.withdraw(table[sequence.num_cached_blocks :])
        self._trim(sequence)

    def _trim(self, sequence: S) -> None:
        kept = self._tables[1].blocks_for(sequence.num_computed_tokens)
        for table in sequence.tables:
            self.pool.release(table[kept:])
            del table[kept:]

    def _advance(self, sequence: S, plan: ScheduledStep[S]) -> None:
        start, known = sequence.num_computed_tokens, sequence.num_tokens
        if known > sequence.sample_limit:
            return
        end = min(known, start + self.step_tokens - plan.tokens)
        first_output = max(start, sequence.next_output - 1)
        if known - start > 1:
            max_outputs = max(1, (_STEP_LOGPROBS - plan.logprobs) // sequence.output_size)
            end = min(end, first_output + max_outputs)
            if plan.prompt_room is None:
                streams = sum(own.streaming for own in self.running)
                plan.prompt_room = self.pace.prompt_tokens(streams, self.step_tokens)
            end = min(end, start + plan.prompt_room)
            plan.prompt_room -= end - start
        if end == start or known == sequence.max_length:
            return
        if self._slides:
            self._slide(sequence)
        needed = self._tables[1].blocks_for(end) - len(sequence.tables[0])
        while needed * len(sequence.tables) > self.pool.free:
            if self._preempt_last() is sequence:
                return
        assert sequence.slot is not None
        if needed:
            self._grow(sequence, needed, plan)

        outputs = max(0, end - first_output)
        plan.logprobs += outputs * sequence.output_size
        plan.chunks.append(Chunk(sequence, sequence.epoch, sequence.slot, start, end, outputs))
        plan.tokens += end - start
        sequence.num_computed_tokens = end
        sequence.num_output_placeholders += end == known
        self._publish(sequence)

    def _grow(self, sequence: S, blocks: int, plan: ScheduledStep[S]) -> None:
        assert sequence.slot is not None
        for _ in range(blocks):
            for group, table in enumerate(sequence.tables):
                table.append(self.pool.take())
                plan.blocks += self._table_number(sequence.slot, group), len(table) - 1, table[-1]

    def _slide(self, sequence: S) -> None:
        """Gives back the blocks that have left their window."""
        for group, table in enumerate(sequence.tables):
            index = self._tables[sequence.passes].first_read(group, sequence.num_computed_tokens)
            while (index := index - 1) >= 0 and table[index] != GONE:
                self.pool.release([table[index]])
                table[index] = GONE

    def _admit(self, sequence: S, plan: ScheduledStep[S]) -> bool:
        if not self._slots or (self.running and (sequence.suspect or self.running[0].suspect)):
            return False
        tables = self._hits(sequence)
        hits = [block for table in tables for block in table if block != GONE]
        # Blocks are taken as chunks need them, but a start that cannot finish would be wasted.
        needed = self._tables[sequence.passes].most_blocks(sequence.num_tokens) - len(hits)
        if needed > self.pool.free - self.pool.count_idle(hits):
            return False
        if (placed := self.residency.acquire(sequence.adapters)) is None:
            return False
        plan.placed += placed
        self.pool.share(hits)
        self.waiting.remove(sequence)
        insort_right(self.running, sequence, key=_PRIORITY)
        sequence.slot, sequence.tables, sequence.num_cached_blocks = (
            self._slots.pop(),
            tables,
            len(tables[0]),
        )
        sequence.num_computed_tokens = len(tables[0]) * self._block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.num_computed_tokens
        plan.admitted.append(sequence)
        plan.admitted_tokens += sequence.num_tokens
        for group, table in enumerate(tables):
            number = self._table_number(sequence.slot, group)
            plan.blocks += [n for i, b in enumerate(table) if b != GONE for n in (number, i, b)]
        return True

    def _hits(self, sequence: S) -> list[list[int]]:
        """Cached blocks, up to the first token whose logits are needed."""
        extend_keys(sequence.keys, sequence.tokens, self._block_size, sequence.salt)
        usable = min(sequence.next_output - 1, sequence.private_from) // self._block_size
        return self._tables[sequence.passes].cached(self.pool, sequence.keys[:usable])

    def _publish(self, sequence: S) -> None:
        full = (
            min(sequence.num_computed_tokens, len(sequence.tokens), sequence.private_from)
            // self._block_size
        )
        if full > sequence.num_cached_blocks:
            extend_keys(sequence.keys, sequence.tokens, self._block_size, sequence.salt)
            for index in range(sequence.num_cached_blocks, full):
                for group, table in enumerate(sequence.tables):
                    if table[index] != GONE:
                        self.pool.publish(table[index], group, sequence.keys[index])
            sequence.num_cached_blocks = full

    def _isolate_suspect(self) -> None:
        if (
            self.waiting
            and self.waiting[0].suspect
            and not self.waiting[0].awaits_mask
            and self.running
            and not self.running[0].suspect
            and self.waiting[0].priority <= self.running[0].priority
        ):
            suspect = self.waiting.popleft()
            while self.running:
                self._preempt_last()
            self.waiting.appendleft(suspect)

    def _preempt_last(self) -> S:
        victim = self.running[-1]
        self.requeue(victim)
        self.preemptions += 1
        return victim

    def _free(self, sequence: S) -> None:
        assert sequence.slot is not None
        self._publish(sequence)
        self.pool.release(
            [b for row in zip(*sequence.tables, strict=True) for b in row if b != GONE]
        )
        self.residency.release(sequence.adapters)
        self.running.remove(sequence)
        self._slots.append(sequence.slot)
        sequence.slot, sequence.tables = None, []
        sequence.num_computed_tokens = sequence.num_output_placeholders = (
            sequence.num_cached_blocks
        ) = 0
        sequence.epoch += 1

    def _table_number(self, slot: int, group: int) -> int:
        which, own = divmod(group, self._groups)
        return (which * self._slot_count + slot) * self._groups + own
