"""Tenants' clients and a scheduler on a made-up clock. Steps cost time, and compute nothing."""

import heapq
import itertools
import random
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from shardline_router.core.tenants import Tenant
from shardline_router.kv_cache.manager import KVCacheManager
from shardline_router.kv_cache.spec import CacheConfig, CacheGroup
from shardline_router.scheduling.prefill_budget import PrefillBudget
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence

CPU, GPU = (0.007, 0.001), (0.006, 0.00002)  # seconds for a step, and for each of its rows
_ROUTER_SECONDS = 0.002  # that the shard waits when no step is queued


def tenant(name, weight=1):
    return Tenant(name, weight, has_neighbours=True)


class Client(NamedTuple):
    """Sends a request, waits for its end and then for a random pause, and so on."""

    name: str  # for the counts
    tenant: Tenant
    prompts: list[int]  # lengths to choose from
    reply: int
    pause: float = 0  # the mean
    priority: int = 0


class Simulation:
    def __init__(
        self, clients, seed=0, slots=128, cache_tokens=1 << 18, step_tokens=512, device=CPU,
        step_seconds=None,
    ):  # fmt: skip
        cache = KVCacheManager(CacheConfig(16, step_tokens, (CacheGroup(),)), cache_tokens // 16)
        self.scheduler = Scheduler(cache, slots, prefill_budget=PrefillBudget(step_seconds))
        self.now, self._device, self._rng = 0.0, device, random.Random(seed)
        self._arrivals, self._in_flight, self._serial = [], deque(), itertools.count()
        self.tokens, self.finished = Counter(), Counter()  # recomputed tokens are not counted
        self.first_token_seconds, self.reply_seconds = defaultdict(list), defaultdict(list)
        self.start(clients)

    def start(self, clients):
        for client in clients:
            self._send_later(client)

    def run(self, seconds):
        end, scheduler, in_flight = self.now + seconds, self.scheduler, self._in_flight
        while self.now < end:
            while self._has_room() and (step := scheduler.schedule()):
                took = self._device[0] + self._device[1] * step.num_tokens
                start = in_flight[-1][0] if in_flight else self.now + _ROUTER_SECONDS
                in_flight.append((start + took, took, step))
            assert in_flight or not len(scheduler), "the scheduler stalled"
            if in_flight and not (self._arrivals and self._arrivals[0][0] < in_flight[0][0]):
                self.now, took, step = in_flight.popleft()
                self._apply(step, took)
            else:
                self.now, serial, client = heapq.heappop(self._arrivals)
                self._add(client, serial)
        return self

    def _has_room(self):
        steps = self._in_flight
        return not steps or (len(steps) == 1 and not self.scheduler.goes_alone(steps[0][2]))

    def _send_later(self, client):
        when = self.now + self._rng.uniform(0, 2 * client.pause)
        heapq.heappush(self._arrivals, (when, next(self._serial), client))

    def _add(self, client, serial):
        prompt = [serial] * self._rng.choice(client.prompts)
        sequence = Sequence(prompt, self._rng.randint(client.reply // 2 + 1, client.reply))
        sequence.owner = client, self.now
        sequence.tenant, sequence.priority = client.tenant, client.priority
        self.scheduler.add(sequence)

    def _apply(self, step, seconds):
        if step.prefill_tokens_left is not None:
            self.scheduler.prefill_budget.observe(step.num_tokens, seconds)
        for chunk in step.chunks:
            if not (chunk.is_valid and chunk.num_outputs):
                continue
            sequence = chunk.sequence
            client, sent = sequence.owner
            self.scheduler.confirm(chunk, [0])
            self.tokens[client.name] += 1
            if chunk.end == sequence.prompt_length:
                self.tokens[client.name] += chunk.end
                self.first_token_seconds[client.name].append(self.now - sent)
            if len(sequence.tokens) == sequence.max_length:
                self.scheduler.remove(sequence)
                self.finished[client.name] += 1
                self.reply_seconds[client.name].append(self.now - sent)
                self._send_later(client)
