"""Decides which tokens of which sequences each step computes."""

from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from shardline_router.core.tiles import span_across, spans_between
from shardline_router.kv_cache.manager import KVCacheManager
from shardline_router.scheduling.prefill_budget import PrefillBudget
from shardline_router.scheduling.residency import AdapterResidency
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.step import Chunk, ScheduledStep
from shardline_router.scheduling.tile_cache import TileCache

_PRIORITY = attrgetter("priority")
# Admitting a sequence takes time in proportion to its length, even if all of it is cached. A step
# stops admitting at this many tokens, so that scheduling does not block the event loop.
_ADMITTED_TOKENS = 1 << 17
# Decoding a step's result takes time too, so a step scores prompts only up to this many logprobs.
_STEP_LOGPROBS = 1 << 14


class Scheduler:
    """Spends each step's token budget on the tokens that sequences have but have not computed.

    There is no prefill or decode phase. Sequences go by priority and then oldest first, and when
    blocks run out, the last in that order is preempted. Every sequence must fit in the KV cache
    alone, so that the first one always advances. Likewise each tile of its images must fit in the
    tile cache and, if it cannot be split, in one step.

    A step may be scheduled before the results of earlier ones are known. The caller sends every
    step to the shards, in order, and passes each valid chunk's outputs to `confirm`, in order.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        num_slots: int,
        residency: AdapterResidency | None = None,
        prefill_budget: PrefillBudget | None = None,
        tile_cache: TileCache | None = None,
    ) -> None:
        self.kv_cache = kv_cache
        self.tile_cache = tile_cache or TileCache()
        self.residency = residency or AdapterResidency()
        self.prefill_budget = prefill_budget or PrefillBudget()
        self.max_step_tokens = kv_cache.config.max_step_tokens
        # Both are ordered by priority, and then oldest first.
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.num_preemptions = 0
        # Asked when it is a waiting sequence's turn. While it says so, later ones may go first.
        self.awaits_restore: Callable[[Sequence], bool] = lambda sequence: False
        self._free_slots = list(reversed(range(num_slots)))

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.running or sequence in self.waiting

    def add(self, sequence: Sequence) -> None:
        insort_right(self.waiting, sequence, key=_PRIORITY)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
        else:
            self._free(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Frees a running sequence's slot and cache, and voids its chunks in flight."""
        self._free(sequence)
        insort_left(self.waiting, sequence, key=_PRIORITY)

    def remove_all(self) -> list[Sequence]:
        """Returns the sequences in order, ready to be added to another scheduler."""
        sequences = [*self.running, *self.waiting]
        while self.running:
            self._free(self.running[-1])
        self.waiting.clear()
        return sequences

    def num_hit_tokens(self, sequence: Sequence) -> int:
        """The prefix hit that the sequence would get here."""
        return self.kv_cache.num_hit_tokens(sequence.cache, sequence.first_logits_position)

    def schedule(self) -> ScheduledStep | None:
        step = ScheduledStep(self.kv_cache.begin_step())
        self._isolate_suspect()
        num_preemptions = self.num_preemptions
        for sequence in list(self.running):
            if self.waiting and self.waiting[0].priority < sequence.priority:
                self._admit_before(sequence, step)
            if sequence.slot is not None:
                self._schedule_chunk(sequence, step)
        # After a preemption the cache is full, and a new sequence would only be the next victim.
        if self.num_preemptions == num_preemptions or not self.running:
            while (first := self._next_to_admit(step)) and self._admit(first, step):
                self._schedule_chunk(first, step)
        return step if step.chunks else None

    def confirm(self, chunk: Chunk, token_ids: list[int]) -> None:
        """Records a valid chunk's outputs. Past the prompt, the last one is a new token."""
        sequence = chunk.sequence
        if chunk.end >= sequence.crash_position:
            sequence.num_crashes = 0
        if token_ids:
            sequence.next_output_position = chunk.end + 1
            if chunk.end >= sequence.prompt_length:
                sequence.tokens.append(token_ids[-1])
                sequence.num_output_placeholders -= 1

    def add_draft(self, step: ScheduledStep, chunk: Chunk, draft: list[int]) -> None:
        """Appends as much of a draft as the token budget and the free blocks allow.

        The chunk must end with its sequence's last confirmed token. No other step may be scheduled
        until the chunk has been passed to `accept_draft` or `undo_chunk`, or is void.
        """
        count = min(len(draft), self.max_step_tokens - step.num_tokens)
        count = self.kv_cache.allocate_draft(chunk.sequence.cache, chunk.start, chunk.end, count)
        chunk.draft = draft[:count]
        chunk.end += count
        chunk.num_outputs += count
        step.num_tokens += count
        step.num_draft_tokens += count

    def accept_draft(self, chunk: Chunk, num_accepted: int) -> None:
        """Cuts a valid chunk after its accepted draft tokens, which only now count as computed."""
        sequence = chunk.sequence
        sequence.tokens += chunk.draft[:num_accepted]
        sequence.num_computed_tokens = chunk.end = len(sequence.tokens)
        self.kv_cache.accept_draft(sequence.cache, chunk.end)

    def undo_chunk(self, chunk: Chunk) -> None:
        """Replaces `accept_draft` and `confirm`, so that a later step computes the chunk again."""
        sequence = chunk.sequence
        sequence.num_computed_tokens, sequence.num_output_placeholders = chunk.start, 0
        self.kv_cache.undo_chunk(sequence.cache, chunk.start)

    def _schedule_chunk(self, sequence: Sequence, step: ScheduledStep) -> None:
        """Gives a running sequence its share of the step, preempting others for the blocks."""
        start, num_tokens = sequence.num_computed_tokens, sequence.num_tokens
        if num_tokens > sequence.sample_limit:
            return
        end = self._chunk_end(sequence, start, num_tokens, step)
        if num_tokens - start > 1:
            step.prefill_tokens_left = max(0, self._prefill_tokens_left(step) - (end - start))
        # The last token of a reply is sampled, but never computed.
        if end == start or num_tokens == sequence.max_length:
            return
        while not self.kv_cache.allocate(sequence.cache, start, end):
            if self._preempt_last() is sequence:
                return

        assert sequence.slot is not None
        if start < sequence.prompt_length and (spans := sequence.cache.tiles):
            self.tile_cache.use((span.tile for span in spans_between(spans, start, end)), step)
        num_outputs = max(0, end - max(start, sequence.first_logits_position))
        chunk = Chunk(sequence, sequence.epoch, sequence.slot, start, end, num_outputs)
        step.chunks.append(chunk)
        if sequence.has_grammar and num_outputs and end >= sequence.prompt_length:
            step.masked_chunks.append(chunk)
        step.num_tokens += end - start
        step.num_logprobs += num_outputs * sequence.logprobs_per_output
        sequence.num_computed_tokens = end
        sequence.num_output_placeholders += end == num_tokens

    def _chunk_end(
        self, sequence: Sequence, start: int, num_tokens: int, step: ScheduledStep
    ) -> int:
        """How far the step's budgets let a chunk from `start` go. It spends none of them."""
        end = min(num_tokens, start + self.max_step_tokens - step.num_tokens)
        if num_tokens - start > 1:
            first_output = max(start, sequence.first_logits_position)
            max_outputs = (_STEP_LOGPROBS - step.num_logprobs) // sequence.logprobs_per_output
            end = min(
                end, first_output + max(1, max_outputs), start + self._prefill_tokens_left(step)
            )
        if start < sequence.prompt_length and (spans := sequence.cache.tiles) and start < end:
            if sequence.cache.tiles_see_ahead and (span := span_across(spans, end)):
                # The budget for prefill may never reach a tile's size, so a step's first tile
                # may exceed it.
                fits = step.num_tokens + span.end - start <= self.max_step_tokens
                is_first = span.start == start and not step.tile_sizes
                end = span.end if is_first and fits else span.start
            affordable = self.prefill_budget.tile_tokens(self._num_decoding())
            if span := self.tile_cache.first_misfit(
                spans_between(spans, start, end), step, affordable
            ):
                end = max(start, span.start)
        return end

    def _prefill_tokens_left(self, step: ScheduledStep) -> int:
        if step.prefill_tokens_left is None:
            decoding = self._num_decoding()
            step.prefill_tokens_left = self.prefill_budget.tokens(decoding, self.max_step_tokens)
        return step.prefill_tokens_left

    def _num_decoding(self) -> int:
        return sum(sequence.is_decoding for sequence in self.running)

    def _next_to_admit(self, step: ScheduledStep) -> Sequence | None:
        """The first waiting sequence that could run, unless the step takes no more."""
        if (
            not (self.waiting and step.admits)
            or step.num_tokens >= self.max_step_tokens
            or step.prefill_tokens_left == 0
            or step.num_admitted_tokens >= _ADMITTED_TOKENS
        ):
            return None
        able = (s for s in self.waiting if not (s.awaits_mask or self.awaits_restore(s)))
        return next(able, None)

    def _admit_before(self, running: Sequence, step: ScheduledStep) -> None:
        """Admits the waiting sequences that are more urgent than `running`. It may preempt that
        one and those after it, since none of them has a chunk in this step yet."""
        while (
            running.slot is not None
            and not running.is_suspect
            and (first := self._next_to_admit(step))
            and first.priority < running.priority
        ):
            if self._admit(first, step):
                self._schedule_chunk(first, step)
            elif step.admits:
                self._preempt_last()

    def _admit(self, sequence: Sequence, step: ScheduledStep) -> bool:
        """Gives a waiting sequence a slot, its prefix hit and its adapters, or none of them."""
        if not self._free_slots:
            return False
        if self.running and (sequence.is_suspect or self.running[0].is_suspect):
            return False
        hit = self.kv_cache.find_prefix(sequence.cache, sequence.first_logits_position)
        # A sequence must get a chunk in the step that admits it, and a tile may prevent that.
        if hit is None or (
            sequence.cache.tiles
            and self._chunk_end(sequence, hit.num_tokens, sequence.num_tokens, step)
            == hit.num_tokens
        ):
            step.admits = False
            return False
        if not self.kv_cache.can_admit(sequence.cache, hit, sequence.num_tokens):
            return False
        if (placed := self.residency.acquire(sequence.adapters)) is None:
            return False

        self.waiting.remove(sequence)
        insort_right(self.running, sequence, key=_PRIORITY)
        sequence.slot = self._free_slots.pop()
        self.kv_cache.admit(sequence.cache, sequence.slot, hit)
        sequence.num_computed_tokens = hit.num_tokens
        if sequence.initial_hit_tokens is None:
            sequence.initial_hit_tokens = hit.num_tokens
        step.placed_adapters += placed
        step.new_sequences.append(sequence)
        step.num_admitted_tokens += sequence.num_tokens
        return True

    def _isolate_suspect(self) -> None:
        """Preempts all running sequences if it is the turn of one that must run alone."""
        if (
            self.waiting
            and self.waiting[0].is_suspect
            and not self.waiting[0].awaits_mask
            and self.running
            and not self.running[0].is_suspect
            and self.waiting[0].priority <= self.running[0].priority
        ):
            suspect = self.waiting.popleft()
            while self.running:
                self._preempt_last()
            self.waiting.appendleft(suspect)

    def _preempt_last(self) -> Sequence:
        victim = self.running[-1]
        self.requeue(victim)
        self.num_preemptions += 1
        return victim

    def _free(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.kv_cache.free(sequence.cache, sequence.num_computed_tokens)
        self.residency.release(sequence.adapters)
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None
        sequence.num_computed_tokens = sequence.num_output_placeholders = 0
        sequence.epoch += 1
