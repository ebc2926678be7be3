"""The router's step pipeline, joined to a fake shard through the real messages."""

import hashlib
from collections import Counter, deque
from typing import NamedTuple

from shardline_proto import shard_pb2 as pb
from shardline_router.adapters.adapter_set import AdapterSet, AdapterWeight
from shardline_router.core.request import Request
from shardline_router.core.tenants import DEFAULT_TENANT
from shardline_router.core.tiles import Tile, TileSpan
from shardline_router.generation.generation import new_sequence
from shardline_router.kv_cache.block_pool import NULL_BLOCK
from shardline_router.kv_cache.manager import KVCacheManager
from shardline_router.kv_cache.offload import OffloadingCacheManager
from shardline_router.kv_cache.spec import CacheConfig
from shardline_router.replicas.blame import blame
from shardline_router.replicas.pipeline import StepPipeline
from shardline_router.scheduling.bursts import Bursts
from shardline_router.scheduling.draft_slots import DraftSlots
from shardline_router.scheduling.prefill_budget import PrefillBudget
from shardline_router.scheduling.residency import AdapterResidency
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.speculator import Speculator
from shardline_router.scheduling.tile_cache import TileCache
from support.fake_shard import BLOCK, FakeShard, next_token
from support.fake_tiers import FakeTiers

CPU, GPU = (0.020, 0.005), (0.006, 0.00002)  # seconds for a step, and for each of its tokens
_ROUTER_SECONDS = 0.001  # that the shard waits when no step is queued


class FakeAdapter(NamedTuple):
    id: str
    num_values: int
    info: pb.AdapterInfo = pb.AdapterInfo()

    @property
    def digest(self):
        return self.id.encode()

    def __hash__(self):
        return int(self.id)


LORAS = [FakeAdapter("1", 2), FakeAdapter("2", 3), FakeAdapter("3", 4)]
XLORA = FakeAdapter("4", 3, pb.AdapterInfo(experts=["a", "b"]))
_ADAPTER_VALUES, _MAX_ADAPTERS = 7, 3  # any two adapters fit, but not all


def tile_at(start, num_tokens, colour):
    """A span for `Rig.add`. Tiles are equal if their lengths and colours are."""
    rgb = bytes([colour, 1, 1]) * num_tokens
    tile = Tile(hashlib.sha256(rgb).digest(), num_tokens, 1, 1, num_tokens, rgb)
    return TileSpan(start, start + num_tokens, tile)


def shard_info(windows=(0,), recurrent=False):
    """Of a model with an attention group for each window; 0 is full attention."""
    kinds = [(pb.CacheGroup.SLIDING if w else pb.CacheGroup.FULL, w) for w in windows]
    kinds[:0] = [(pb.CacheGroup.RECURRENT, 0)] * recurrent
    groups = [
        pb.CacheGroup(kind=kind, window=window, scaling_pass=scaling_pass)
        for scaling_pass in (False, True)
        for kind, window in kinds
    ]
    return pb.ShardInfo(block_size=BLOCK, cache_groups=groups)


class Owner:
    """Collects a sequence's outputs, in place of a Generation."""

    seed, stop_ids, traced = 0, (), False

    def __init__(self, request, adapters, length):
        self.request, self.length, self.outputs, self.ended = request, length, [], False
        weights = tuple(AdapterWeight(adapter, 1.0, 0, 0) for adapter in adapters)
        self.adapter_set = AdapterSet(weights, XLORA if XLORA in adapters else None)
        self.sequence = new_sequence(
            self, request, request.input, request.max_tokens, self.adapter_set
        )
        self.sequence.cache.salt = self.adapter_set.salt
        self.sequence.may_draft = XLORA not in adapters

    def receive(self, position, token):
        first = 1 if self.request.prompt_logprobs else self.sequence.prompt_length
        assert position == first + len(self.outputs) and not self.ended
        self.outputs.append(token.id)
        self.ended = position + 1 == self.length

    def fail(self, error):
        raise error


class Rig:
    """The shard runs a step as soon as it is sent, and its result waits for `receive`. Steps take
    made-up times. `agreement` is how often the draft model is right, if there is one. With
    `tiers`, the settings of a `FakeTiers`, the shard offloads."""

    def __init__(
        self, blocks=12, slots=4, budget=8, windows=(0,), *, state_blocks=0, model=next_token,
        device=CPU, max_draft_tokens=0, agreement=None, draft_slots=2, step_seconds=0,
        bursts=False, image_cache_tokens=0, tiles_see_ahead=False, tiers=None,
    ):  # fmt: skip
        self._info = shard_info(windows, recurrent=bool(state_blocks))
        self._sizes = pb.Allocate(
            blocks=blocks,
            state_blocks=state_blocks,
            slots=slots,
            max_step_tokens=budget,
            adapter_values=_ADAPTER_VALUES,
            image_cache_tokens=image_cache_tokens,
        )
        self._tiles_see_ahead = tiles_see_ahead
        self._model, self._device, self._step_seconds = model, device, step_seconds
        self._speculation = max_draft_tokens, agreement, draft_slots
        self._has_bursts, self.finished = bursts, []
        self.seconds = 0
        self.counts = Counter()
        self.tiers = None if tiers is None else FakeTiers(self._info.cache_groups, **tiers)
        self._start_replica()

    def _start_replica(self):
        sizes, (max_draft_tokens, agreement, num_draft_slots) = self._sizes, self._speculation
        config = CacheConfig.of(self._info, sizes.max_step_tokens)
        manager = OffloadingCacheManager if self.tiers else KVCacheManager
        self.scheduler = Scheduler(
            manager(config, sizes.blocks, sizes.state_blocks),
            sizes.slots,
            AdapterResidency(_ADAPTER_VALUES, _MAX_ADAPTERS),
            PrefillBudget(self._step_seconds),
            TileCache(sizes.image_cache_tokens),
        )
        draft_slots = None if agreement is None else DraftSlots(num_draft_slots, 4096)
        speculator = Speculator(self.scheduler, max_draft_tokens, draft_slots)
        adapters = {adapter.id: adapter for adapter in (*LORAS, XLORA)}
        self.shard = FakeShard(
            self._info.cache_groups, sizes, self._model, agreement, adapters, self._tiles_see_ahead
        )
        self.restorer = self.tiers and self.tiers.open_session(self.shard, self.scheduler)
        self.pipeline = StepPipeline(
            self.scheduler,
            10**4,
            speculator if max_draft_tokens else None,
            Bursts(self.scheduler) if self._has_bursts else None,
            self.restorer,
        )
        self._results = deque()

    def add(
        self, prompt, max_tokens, score=False, adapters=(), stops_after=None, tiles=(),
        tenant=DEFAULT_TENANT, **settings,
    ):  # fmt: skip
        """The reply ends after `stops_after` tokens, as by an EOS, which no step can foresee."""
        request = Request(prompt, max_tokens=max_tokens, prompt_logprobs=score, **settings)
        owner = Owner(request, adapters, len(prompt) + (stops_after or max_tokens))
        cache = owner.sequence.cache
        cache.tiles, cache.tiles_see_ahead = tiles, self._tiles_see_ahead
        owner.sequence.tenant = tenant
        self.pipeline.add(owner)
        return owner.sequence

    def send(self):
        if self.pipeline.is_full or not (step := self.pipeline.schedule()):
            if self.tiers:
                self.tiers.between_steps()
            return None
        self._run(step)
        while following := self.pipeline.extend_burst():
            self._run(following)
            self.counts["following"] += 1
        return step

    def _run(self, step):
        message = self.pipeline.encode(step).step
        if self.tiers:
            self.tiers.transfer(message.transfers)
        self._results.append(self.shard.step(message))
        is_overlapped = len(self._results) > 1
        self.seconds += 0 if is_overlapped else _ROUTER_SECONDS
        self.counts.update(
            steps=1,
            overlapped=is_overlapped,
            computed=step.num_tokens,
            encoded=len(step.new_tiles),
            dropped=len(step.dropped_tiles),
            drafted=step.num_draft_tokens,
            fed=sum(fed.end - fed.start for fed in step.draft_inputs),
        )

    def receive(self, seconds=None):
        if not self._results:
            return
        step, result = self.pipeline.in_flight[0], self._results.popleft()
        fixed, per_token = self._device
        passes = [max(1, len(fed.chunk.draft)) for fed in step.draft_inputs]
        draft_tokens = sum(fed.end - fed.start - 1 for fed in step.draft_inputs) + sum(passes)
        # The draft model is an eighth of the size.
        result.draft_seconds = (fixed * max(passes, default=0) + per_token * draft_tokens) / 8
        result.seconds = seconds or fixed + per_token * step.num_tokens + result.draft_seconds
        self.seconds += result.seconds
        running = [chunk.sequence for chunk in step.chunks if chunk.is_valid]
        self.counts["accepted"] += self.pipeline.apply(result, self.seconds).num_accepted_tokens
        self.finished += [sequence for sequence in running if sequence.owner.ended]

    def crash(self):
        """Moves the sequences to a new replica, but for the one that is blamed, if any."""
        culprit = blame(self.pipeline.in_flight)
        sequences = self.scheduler.remove_all()
        for sequence in sequences if self.restorer else ():
            self.restorer.forget(sequence)
        self.check_all_free()
        self._start_replica()
        for sequence in sequences:
            if sequence is not culprit:
                self.scheduler.add(sequence)
        return culprit

    def drain(self):
        for _ in range(5000):
            self.send()
            self.send()
            self.receive()
            if self.tiers:
                self.tiers.answer()
            self.check_blocks()
            if not (len(self.scheduler) or self._results):
                return
        raise AssertionError("a request starved")

    def check_blocks(self):
        tables = [table for sequence in self.scheduler.running for table in sequence.cache.tables]
        lent_blocks, lent_states = self.tiers.held() if self.tiers else ([], [])
        blocks = [block for table in tables for block in table]
        _check_pool(self.scheduler.kv_cache.pool, blocks + lent_blocks)
        if states := self.scheduler.kv_cache.states:
            held = [
                lent_states,
                states._hit_blocks,
                *(snapshot.blocks for snapshot in states._pending),
            ]
            for sequence in self.scheduler.running:
                running = states._running[sequence.cache]
                held += [running.blocks, *running.draft_states]
            _check_pool(states.pool, [block for blocks in held for block in blocks])

    def check_all_free(self):
        assert self.scheduler.schedule() is None
        assert self.scheduler.kv_cache.pool.in_use == 0
        if states := self.scheduler.kv_cache.states:
            assert states.pool.in_use == 0 and not states._rolling_hashes


def _check_pool(pool, references):
    """The pool counts exactly these references, and has every other block once among its free."""
    counts = Counter(block for block in references if block != NULL_BLOCK)
    assert counts == pool._ref_counts
    free = [*pool._evictable, *pool._uncached, *range(pool._first_unused, pool.size)]
    assert sorted([*counts, *free]) == list(range(pool.size))
