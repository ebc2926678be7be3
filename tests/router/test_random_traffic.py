"""Seeded random traffic through the step pipeline. The fake shard checks all that it reads."""

import random
from collections import Counter

import pytest

from shardline_router.core.tenants import DEFAULT_TENANT, Tenant
from shardline_router.kv_cache.spec import CacheConfig
from support.rig import GPU, LORAS, XLORA, Rig, shard_info, tile_at

ACTIONS = {"add": 8, "send": 60, "receive": 50, "cancel": 2, "requeue": 1, "crash": 1}
OFFLOAD_ACTIONS = {"answer": 40, "save_cached": 5}
NEIGHBOURS = [Tenant("a", has_neighbours=True), Tenant("b", 3, has_neighbours=True)]
MAX_PROMPT = MAX_REPLY = 30


def noisy_loop(error_rate):
    """A model that repeats its last three tokens, but for that share of positions."""

    def model(context):
        noise = hash(tuple(context)) // 7
        return context[-3:][0] if noise % 100 >= 100 * error_rate else noise % 5

    return model


def random_rig(rng, model, with_xlora, bursts, images, offload):
    budget, windows = rng.randint(1, 24), rng.choice([(0,), (0,), (5,), (0, 1), (0, 6, 6)])
    config = CacheConfig.of(shard_info(windows), budget)
    blocks = config.max_blocks(MAX_PROMPT + MAX_REPLY, with_xlora) + rng.choice([0, 3, 12, 60])
    slots = min(rng.randint(1, 6), budget)
    vision = {}
    if images:
        vision["image_cache_tokens"] = rng.choice([3, 9, 20, 200])
        vision["tiles_see_ahead"] = rng.random() < 0.5
        vision["step_seconds"] = rng.choice([0, None, 0.004])
    tiers = None
    if offload:
        tiers = {"rng": rng, "size": rng.choice([10, 60, 1000]), "faults": rng.choice([0, 0, 0.1])}
    return Rig(
        blocks, slots, budget, windows, model=model, device=GPU, bursts=bursts, tiers=tiers,
        state_blocks=rng.choice([0, 0, 2, 8, 14, 40, 200]),
        max_draft_tokens=rng.choice([0, rng.randint(1, 9), rng.randint(1, 9)]),
        agreement=rng.choice([None, 0.8]), draft_slots=rng.randint(1, 2), **vision,
    )  # fmt: skip


def random_tiles(rng, rig, prompt):
    """There are few layouts and few colours, so prompts often differ in one tile's pixels only."""
    scheduler, layout = rig.scheduler, random.Random(rng.randrange(2))
    longest = min(9, scheduler.tile_cache.capacity, scheduler.max_step_tokens)
    tiles, end = [], 0
    while longest:
        span = tile_at(end + layout.randrange(6), layout.randint(1, longest), rng.random() < 0.2)
        if (end := span.end) > len(prompt):
            break
        tiles.append(span)
    return tiles


def add_request(rng, rig, adapter_sets, tenants):
    # Prompts come from all that the shard holds, so that a cached rejected draft would be hit.
    prompt = rng.choice([[1, 2, 3] * 6, *rig.shard.tokens.values()])[: rng.randint(1, MAX_PROMPT)]
    if rng.random() < 0.3:
        prompt[rng.randrange(len(prompt))] = 7
    adapters, max_tokens = rng.choice(adapter_sets), rng.randint(1, MAX_REPLY)
    tiles = random_tiles(rng, rig, prompt)
    return [
        rig.add(
            prompt,
            max_tokens,
            score=rng.random() < 0.15,
            adapters=adapters,
            tiles=tiles,
            tenant=rng.choice(tenants),
            stops_after=rng.choice([None, rng.randint(1, max_tokens)]),
            priority=rng.choice([-1, 0, 0, 1]),
            freeze_scalings_after=rng.choice([None, 0, 3]) if XLORA in adapters else None,
        )
        for _ in range(rng.choice([1, 1, 1, 3]))
    ]


def run(seed, bursts=False, images=False, offload=False):
    rng = random.Random(seed)
    model, failing_drafts = noisy_loop(rng.choice([0, 0.1, 0.3])), rng.choice([0, 0, 0.2])
    blends = [[lora] for lora in LORAS] + [LORAS[:2], LORAS[1:]]
    adapter_sets = rng.choice(
        [[[]], [[]], [[], *blends], [[], [XLORA], [XLORA, LORAS[0]], *blends]]
    )
    rig = random_rig(rng, model, [XLORA] in adapter_sets, bursts, images, offload)
    wanted, tenants = [], rng.choice([[DEFAULT_TENANT], NEIGHBOURS])
    actions = ACTIONS | OFFLOAD_ACTIONS if offload else ACTIONS
    for action in rng.choices(list(actions), list(actions.values()), k=400 if offload else 200):
        rig.shard.failing_drafts = failing_drafts
        if action == "add":
            wanted += add_request(rng, rig, adapter_sets, tenants)
        elif action == "cancel":
            if unfinished := [sequence for sequence in wanted if sequence in rig.scheduler]:
                rig.pipeline.remove((victim := rng.choice(unfinished)).owner)
                wanted.remove(victim)
        elif action == "requeue":  # as when a grammar's mask comes too late
            if rig.scheduler.running:
                rig.scheduler.requeue(rng.choice(rig.scheduler.running))
        elif action == "crash":
            if culprit := rig.crash():
                wanted.remove(culprit)
        else:
            getattr(rig.tiers if action in OFFLOAD_ACTIONS else rig, action)()
        rig.check_blocks()
    rig.drain()
    rig.check_all_free()

    for sequence in wanted:
        owner, expected = sequence.owner, sequence.tokens[: sequence.prompt_length]
        while len(expected) < owner.length:
            expected.append(model(expected))
        first_output = 1 if owner.request.prompt_logprobs else sequence.prompt_length
        assert owner.outputs == expected[first_output:]
    return (
        rig.counts
        + (rig.tiers.counts if offload else Counter())
        + Counter(
            rejected=rig.counts["drafted"] - rig.counts["accepted"],
            hits=sum(sequence.initial_hit_tokens for sequence in wanted),
            xlora_hits=sum(s.initial_hit_tokens for s in wanted if s.cache.scaling_pass),
            state_hits=sum(s.initial_hit_tokens for s in wanted if rig.scheduler.kv_cache.states),
            preemptions=rig.scheduler.num_preemptions,
            swaps=rig.scheduler.residency.num_swaps,
        )
    )


@pytest.mark.parametrize("seeds", [200, pytest.param(5000, marks=pytest.mark.full)])
def test_no_token_changes_no_block_is_lost_and_no_request_starves(seeds):
    counts = Counter()
    for seed in range(seeds):
        try:
            counts += run(seed)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    exercised = ["accepted", "rejected", "fed", "overlapped", "preemptions", "swaps"]
    exercised += ["hits", "xlora_hits", "state_hits"]
    assert [name for name in exercised if counts[name] < seeds] == []


@pytest.mark.parametrize("seeds", [100, pytest.param(3000, marks=pytest.mark.full)])
def test_the_same_holds_with_bursts(seeds, monkeypatch):
    monkeypatch.setitem(ACTIONS, "add", 2)  # so that there are calm stretches to disturb
    counts = sum((run(seed, bursts=True) for seed in range(seeds)), Counter())
    assert counts["following"] > 5 * seeds


@pytest.mark.parametrize("seeds", [80, pytest.param(4000, marks=pytest.mark.full)])
def test_the_same_holds_with_images(seeds):
    counts = sum((run(seed, bursts=seed % 4 == 0, images=True) for seed in range(seeds)), Counter())
    exercised = ["encoded", "dropped", "hits", "state_hits", "preemptions", "accepted"]
    assert [name for name in exercised if counts[name] < seeds] == []


@pytest.mark.parametrize("seeds", [60, pytest.param(3000, marks=pytest.mark.full)])
def test_the_same_holds_with_tiers_that_drop_and_damage_blocks(seeds):
    counts = Counter()
    for seed in range(seeds):
        try:
            counts += run(seed, bursts=seed % 4 == 0, images=seed % 3 == 0, offload=True)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    exercised = ["restored_blocks", "restored_states", "damaged", "cancelled", "timed_out"]
    assert [name for name in exercised if counts[name] < seeds / 30] == []
