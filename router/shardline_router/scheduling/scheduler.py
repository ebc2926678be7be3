"""Decides which tokens of which sequences each step computes."""

from bisect import insort_left, insort_right
from collections import abc, deque
from operator import attrgetter

from shardline_router.core.tiles import span_across, spans_between
from shardline_router.kv_cache.manager import KVCacheManager
from shardline_router.scheduling.lanes import PROMOTED, Lane, LaneOrder
from shardline_router.scheduling.preemption import Holdings, promised_tokens
from shardline_router.scheduling.prefill_budget import PrefillBudget
from shardline_router.scheduling.residency import AdapterResidency
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.shared_step import SharedStep, StepSizer, running_order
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

    There is no prefill or decode phase. A *lane* is one tenant's sequences of one priority. Lanes
    take their turns in the order of `LaneOrder`, each oldest first, and when blocks run out,
    `Holdings` names a victim. Every sequence must fit in the KV cache alone, so that the first one
    always advances. Likewise each tile of its images must fit in the tile cache and, if it cannot
    be split, in one step.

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
        self.max_step_tokens, self.num_slots = kv_cache.config.max_step_tokens, num_slots
        # Both are ordered by priority, and then oldest first.
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.num_preemptions = 0
        # Asked when it is a waiting sequence's turn. While it says so, later ones may go first.
        self.awaits_restore: abc.Callable[[Sequence], bool] = lambda sequence: False
        self._free_slots = list(reversed(range(num_slots)))
        self._order, self._holdings = LaneOrder(), Holdings(kv_cache, num_slots)
        self._sizer = StepSizer()
        self._next_victim: Sequence | None = None  # spared only because it was in the last step
        # Of the latest step.
        self._num_steps = 0
        self._lanes: list[Lane] = []
        self._is_shared = False  # whether other tenants' requests may come at any time
        self._shared_size = 0.0  # the tokens that it may have if so, perhaps infinitely many
        self._step_limit = self.max_step_tokens  # its size at the end of the current turn, at most

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.running or sequence in self.waiting

    def add(self, sequence: Sequence) -> None:
        self._order.note(sequence)
        insort_right(self.waiting, sequence, key=_PRIORITY)

    def remove(self, sequence: Sequence) -> None:
        if sequence is self._order.promoted:
            self._end_promotion()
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
        self._end_promotion()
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
        self._begin_step(step)
        lanes = self._lanes = self._order.lanes(self.running, self.waiting)
        self._is_shared = any(lane.tenant.has_neighbours for lane in lanes)
        self._step_limit = self.max_step_tokens
        if self._is_shared:
            self._share(step, lanes)
        else:
            for lane in lanes:
                self._take_turn(step, lane, lane.running[:])
        if (len(lanes) > 1 or self._is_shared) and (starved := self._order.end_step(lanes)):
            self._set_priority(starved, PROMOTED)
        return step if step.chunks else None

    def goes_alone(self, step: ScheduledStep) -> bool:
        """Whether no step should queue behind this one, as a tenant's new request would have to
        wait for both."""
        return self._is_shared and 2 * step.num_tokens > self._shared_size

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
        count = min(len(draft), max(0, self._step_limit - step.num_tokens))
        count = self.kv_cache.allocate_draft(chunk.sequence.cache, chunk.start, chunk.end, count)
        chunk.draft = draft[:count]
        chunk.end += count
        chunk.num_outputs += count
        step.num_tokens += count
        step.num_draft_tokens += count
        self._order.charge(chunk.sequence.priority, chunk.sequence.tenant, count)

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

    def _begin_step(self, step: ScheduledStep) -> None:
        """Makes the changes that could not be made while the last step was being scheduled."""
        self._num_steps += 1
        promoted = self._order.promoted
        if promoted and len(promoted.tokens) >= self._order.promoted_length:
            self._end_promotion()
        if self._next_victim and len(self.running) > 1:
            self._preempt(self._next_victim)
            step.admits = False
        self._next_victim = None
        self._isolate_suspect()

    def _share(self, step: ScheduledStep, lanes: list[Lane]) -> None:
        self._shared_size = self._sizer.size(lanes, self.prefill_budget.short_step_tokens())
        size = int(min(self._shared_size, self.max_step_tokens))
        shared = SharedStep(lanes, size)
        for lane in lanes:
            self._step_limit = shared.begin_turn(lane)
            self._take_turn(step, lane, *running_order(lane, self._step_limit - step.num_tokens))
            shared.end_turn(lane, step.num_tokens)
        if step.num_tokens >= size:
            step.prefill_tokens_left = 0  # so that its time corrects the size of the next

    def _take_turn(
        self,
        step: ScheduledStep,
        lane: Lane,
        first: list[Sequence],
        last: abc.Sequence[Sequence] = (),
    ) -> None:
        """Schedules the `first` of a lane's running sequences, its waiting ones, and the `last`."""
        num_chunks = len(step.chunks)
        for sequence in first:
            if sequence.slot is not None:
                self._schedule_chunk(sequence, step)
        has_waiting = self._admit_from(lane, step)
        for sequence in last:
            if sequence.slot is not None and step.num_tokens < self._step_limit:
                self._schedule_chunk(sequence, step)
        if self._is_shared or len(self._lanes) > 1:
            lane.record_turn(step.chunks[num_chunks:], has_waiting)

    def _schedule_chunk(self, sequence: Sequence, step: ScheduledStep) -> None:
        """Gives a running sequence its share of the step, preempting others for the blocks."""
        start, num_tokens = sequence.num_computed_tokens, sequence.num_tokens
        if num_tokens > sequence.sample_limit:
            return
        end = self._chunk_end(sequence, start, num_tokens, step)
        if num_tokens - start > 1 and end >= start:
            step.prefill_tokens_left = max(0, self._prefill_tokens_left(step) - (end - start))
        # The last token of a reply is sampled, but never computed.
        if end <= start or num_tokens == sequence.max_length:
            return
        while not self.kv_cache.allocate(sequence.cache, start, end):
            if not self._free_blocks(sequence, step):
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
        sequence.num_computed_tokens, sequence.last_step = end, self._num_steps
        sequence.num_output_placeholders += end == num_tokens

    def _chunk_end(
        self, sequence: Sequence, start: int, num_tokens: int, step: ScheduledStep
    ) -> int:
        """How far the step's budgets let a chunk from `start` go. It spends none of them."""
        end = min(num_tokens, start + self._step_limit - step.num_tokens)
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
            # A shared step is short as a whole, so its prefill needs no budget of its own.
            decoding = 0 if self._is_shared else self._num_decoding()
            step.prefill_tokens_left = self.prefill_budget.tokens(decoding, self.max_step_tokens)
        return step.prefill_tokens_left

    def _num_decoding(self) -> int:
        return sum(sequence.is_decoding for sequence in self.running)

    def _admit_from(self, lane: Lane, step: ScheduledStep) -> bool:
        """Admits the lane's waiting sequences in order. Returns whether some could not come."""
        while lane.waiting:
            if (
                not (step.admits and lane.may_admit)
                or step.num_tokens >= self._step_limit
                or step.prefill_tokens_left == 0
                or step.num_admitted_tokens >= _ADMITTED_TOKENS
            ):
                return any(sequence.slot is None for sequence in lane.waiting)
            able = (
                s
                for s in lane.waiting
                if s.slot is None and not (s.awaits_mask or self.awaits_restore(s))
            )
            if not (first := next(able, None)):
                break
            if not self._make_room(first, lane, step):
                lane.is_blocked = True
                return True
            self._schedule_chunk(first, step)
        return False

    def _make_room(self, sequence: Sequence, lane: Lane, step: ScheduledStep) -> bool:
        """Admits a sequence if it can, preempting those that must give way to it."""
        holdings, at = self._holdings, self._lanes.index(lane)
        blocked = (earlier for earlier in self._lanes[:at] if earlier.is_blocked)
        if not all(holdings.may_pass(sequence, lane, earlier) for earlier in blocked):
            return False
        while not self._admit(sequence, lane, step):
            if not (step.admits and self.running) or self.running[0].is_suspect:
                return False
            if not (victim := holdings.victim_for_admission(sequence, lane, self._lanes[at + 1 :])):
                return False
            self._preempt_from(victim)
            if self.awaits_restore(sequence):  # which could not start while there was no room
                return False
        return True

    def _admit(self, sequence: Sequence, lane: Lane, step: ScheduledStep) -> bool:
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
        promised = promised_tokens(lane, self._lanes)
        if not self.kv_cache.can_admit(sequence.cache, hit, sequence.num_tokens + promised):
            return False
        if (placed := self.residency.acquire(sequence.adapters)) is None:
            return False

        self.waiting.remove(sequence)
        insort_right(self.running, sequence, key=_PRIORITY)
        lane.running.append(sequence)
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
                self._preempt(self.running[-1])
            self.waiting.appendleft(suspect)

    def _free_blocks(self, sequence: Sequence, step: ScheduledStep) -> bool:
        """Preempts a victim for the sequence's next chunk. Returns whether to try that again."""
        lane = self._holdings.victim_for_growth(self._lanes, self.running[0])
        if (victim := lane.running[-1]).last_step == self._num_steps:
            self._next_victim = victim
        else:
            self._preempt_from(lane)
        # The cache is full, and a new sequence would only be the next victim.
        step.admits = lane.may_admit = not self.running
        return victim.slot is None and victim is not sequence

    def _preempt_from(self, lane: Lane) -> None:
        self._preempt(lane.running.pop())
        lane.may_admit = False

    def _preempt(self, victim: Sequence) -> None:
        self.requeue(victim)
        self.num_preemptions += 1

    def _set_priority(self, sequence: Sequence, priority: int) -> None:
        """Makes it the oldest of that priority."""
        queue = self.waiting if sequence.slot is None else self.running
        queue.remove(sequence)
        sequence.priority = priority
        insort_left(queue, sequence, key=_PRIORITY)

    def _end_promotion(self) -> None:
        if promoted := self._order.promoted:
            self._order.promoted = None
            self._set_priority(promoted, self._order.usual_priority)

    def _free(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.kv_cache.free(sequence.cache, sequence.num_computed_tokens)
        self.residency.release(sequence.adapters)
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        if sequence is self._next_victim:
            self._next_victim = None
        sequence.slot, sequence.last_step = None, 0
        sequence.num_computed_tokens = sequence.num_output_placeholders = 0
        sequence.epoch += 1
