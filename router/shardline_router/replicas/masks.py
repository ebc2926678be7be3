"""Grammar masks, computed so that a slow one holds up only its own request.

A quick mask is computed while the shard runs the step's forward pass, and the step waits for it.
A slow one is computed in the background, and its sequence joins no step until it is ready.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from shardline_proto import shard_pb2 as pb
from shardline_router.core.errors import RequestError, internal_error
from shardline_router.generation.generation import Generation
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.step import Chunk, ScheduledStep

# The budget is the CPU time that all of a step's masks should take together. It is half of the last
# step's time, and at least this.
_MIN_BUDGET_SECONDS = 0.02
_BUDGETS_WAITED = 3  # a step samples without the missing masks after this many budgets

# Several, because a mask that a step gave up on keeps its thread until it is done.
_STEP_THREADS = ThreadPoolExecutor(4, "masks")
_BACKGROUND_THREAD = ThreadPoolExecutor(1, "slow-masks")


class Masker:
    """Computes one replica's masks. `wake` tells the step loop that a sequence can run again."""

    def __init__(self, scheduler: Scheduler, vocab_size: int, wake: Callable[[], None]) -> None:
        self._scheduler, self._vocab_size, self._wake = scheduler, vocab_size, wake
        self._last_step_seconds = 0.0
        self._background: dict[Generation, None] = {}  # an ordered set
        self._has_work = asyncio.Event()

    async def for_step(self, step: ScheduledStep) -> pb.Masks:
        """The results of all earlier steps must have been applied."""
        chunks = [chunk for chunk in step.masked_chunks if chunk.is_valid]
        chunks.sort(key=lambda chunk: _mean_seconds(chunk.sequence.owner))
        await _Batch(chunks, self._vocab_size).wait(_BUDGETS_WAITED * self._budget_seconds)

        slots, masks, share = [], [], self._share_seconds()
        for chunk in chunks:
            if mask := chunk.is_valid and self._collect(chunk.sequence.owner, chunk.end, share):
                slots.append(chunk.slot)
                masks.append(mask)
            elif chunk.is_valid:
                # The shard samples without a mask, so that token must be thrown away.
                self._scheduler.requeue(chunk.sequence)
                chunk.sequence.sample_limit = chunk.end - 1
        for chunk in step.masked_chunks:  # also those that were preempted since it was scheduled
            self.queue_if_waiting(chunk.sequence.owner)
        return pb.Masks(slots=slots, bits=b"".join(masks))

    def after_step(self, step: ScheduledStep, seconds: float) -> None:
        """Call it once the step's result has been applied."""
        self._last_step_seconds = seconds
        for chunk in step.masked_chunks:
            if chunk.is_valid:
                self.queue_if_waiting(chunk.sequence.owner)

    def queue_if_waiting(self, generation: Generation) -> None:
        """Queues the next mask for the background, if the sequence cannot run without it."""
        sequence = generation.sequence
        if sequence.awaits_mask and not (sequence.num_output_placeholders or generation.ended):
            self._background[generation] = None
            self._has_work.set()

    async def run_background(self) -> NoReturn:
        """Computes the slow masks, one at a time."""
        loop = asyncio.get_running_loop()
        while True:
            if not self._background:
                self._has_work.clear()
                await self._has_work.wait()
            # The quickest goes first. Ended ones go before it, or their grammars stay in memory.
            generation = min(self._background, key=lambda g: (not g.ended, _mean_seconds(g)))
            del self._background[generation]
            if not generation.ended:
                position = len(generation.tokens)
                await loop.run_in_executor(
                    _BACKGROUND_THREAD, _compute, generation, position, self._vocab_size, True
                )
                self._collect(generation, position, self._share_seconds())
                self.queue_if_waiting(generation)
                self._wake()

    @property
    def _budget_seconds(self) -> float:
        return max(_MIN_BUDGET_SECONDS, self._last_step_seconds / 2)

    def _share_seconds(self) -> float:
        """Each running grammar's share of the budget. A mask that takes longer counts as slow."""
        sharing = sum(sequence.has_grammar for sequence in self._scheduler.running)
        return self._budget_seconds / max(sharing, 1)

    def _collect(self, generation: Generation, position: int, share: float) -> bytes | None:
        """Returns the mask if it is ready, and decides if the next one goes to the background."""
        assert generation.matcher
        grammar, mask = generation.matcher.grammar, generation.matcher.ready(position)
        if uncharged := grammar.bytes_used - grammar.bytes_charged:
            grammar.bytes_charged += uncharged
            generation.job.allowance.charge(uncharged)
        if isinstance(mask, RequestError):
            generation.fail(mask)
            return None
        if mask:
            sequence = generation.sequence
            # A thinking budget needs no masks after the reasoning, so bursts can resume.
            sequence.has_grammar = generation.matcher.is_needed_after(position)
            is_slow = sequence.has_grammar and _mean_seconds(generation) > share
            sequence.sample_limit = position if is_slow else sequence.max_length
        return mask


class _Batch:
    """Computes one step's masks in a thread."""

    def __init__(self, chunks: list[Chunk], vocab_size: int) -> None:
        self._chunks, self._vocab_size = chunks, vocab_size
        self._cpu_clock: tuple[int, float] | None = None  # the thread's, and its time at the start
        self._abandoned = False

    async def wait(self, cpu_seconds: float) -> None:
        """Returns when they are done, or have taken `cpu_seconds`. Wall time would also count
        the delays of a busy host, for which no grammar is to blame."""
        done = asyncio.get_running_loop().run_in_executor(_STEP_THREADS, self._run)
        try:
            await asyncio.wait([done], timeout=cpu_seconds)
            while not done.done() and self._cpu_seconds() < cpu_seconds:
                await asyncio.wait([done], timeout=cpu_seconds / 4)
        finally:
            self._abandoned = True

    def _cpu_seconds(self) -> float:
        if self._cpu_clock is None:
            return math.inf  # every thread is still busy with a slow mask
        clock, start = self._cpu_clock
        return time.clock_gettime(clock) - start

    def _run(self) -> None:
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident()), time.thread_time()
        for chunk in self._chunks:
            if not self._abandoned:
                _compute(chunk.sequence.owner, chunk.end, self._vocab_size, wait_for_lock=False)


def _compute(generation: Generation, position: int, vocab_size: int, wait_for_lock: bool) -> None:
    matcher = generation.matcher
    assert matcher
    if matcher.ready(position) is None and matcher.grammar.lock.acquire(wait_for_lock):
        try:
            matcher.compute(generation.tokens, position, generation.stop_ids, vocab_size)
        except BaseException as error:  # a panic in Rust is not an Exception
            matcher.fail(position, internal_error(error))
        finally:
            matcher.grammar.lock.release()


def _mean_seconds(generation: Generation) -> float:
    return generation.matcher.grammar.mean_mask_seconds if generation.matcher else 0
