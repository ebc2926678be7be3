"""Runs workloads through the scheduler and one shard's runner, and times every operation."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardline._bench.workloads import Prompts, Workload
from shardline._errors import CommandError
from shardline_proto import shard_pb2 as pb
from shardline_router.core.errors import StartupError
from shardline_router.kv_cache.tables import Tables
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.text.tokenizer import Tokenizer
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.models.loader import load
from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.cpu.limits import Cost, Limits
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.runner.host import HostRunner
from shardline_shard.serving.server import STEP_TOKENS

_PYTHON = "Python between calls"


def run(
    path: Path, quantize: str | None, kv_cache_dtype: str, threads: int, workloads: list[Workload]
) -> dict[str, Any]:
    try:
        prompts = Prompts(Tokenizer(path), seed=0)
        model = load(path, "auto", quantize, "cpu", threads, kv_cache_dtype=kv_cache_dtype)
    except (LoadError, StartupError) as error:
        raise CommandError(str(error)) from None
    for workload in workloads:
        if workload.length > (context := model.decoder.spec.context_length):
            raise CommandError(
                f"{workload.name} needs {workload.length} tokens and the model's context is "
                f"{context}; leave it out of --workloads"
            )
    ops = model.decoder.ops
    assert isinstance(ops, CpuOps)
    limits = ops.limits()
    return {
        "kernels": ops.name,
        "threads": threads,
        "limits_per_second": asdict(limits),
        "workloads": [
            _summary(own, list(_steps(model, ops, own, prompts.of(own))), limits)
            for own in workloads
        ],
    }


def _steps(
    model: Model, ops: CpuOps, workload: Workload, prompts: list[list[int]]
) -> Iterator[tuple[bool, dict[str, Cost]]]:
    """Whether each step read a prompt, and what it cost."""
    tables = Tables(BLOCK_SIZE, STEP_TOKENS["cpu"], model.layout.windows)
    sizes = pb.Allocate(
        blocks=workload.streams * tables.most_blocks(workload.length),
        slots=workload.streams,
        max_sequence_tokens=workload.length,
        max_step_tokens=tables.step_tokens,
        vocab_size=model.decoder.spec.vocab_size,
    )
    runner = HostRunner(model, sizes, TensorParallelGroup())
    scheduler = Scheduler[Sequence](sizes.blocks, sizes.slots, tables)
    for prompt in prompts:
        scheduler.add(Sequence(prompt, workload.output_tokens))
    sampling = pb.Sampling(temperature=workload.temperature)
    sampling.MergeFrom(GREEDY)
    sampling.top_p = workload.top_p

    while plan := scheduler.schedule():
        step = pb.Step(
            new_sequences=[
                pb.NewSequence(
                    slot=s.slot or 0,
                    tokens=s.tokens,
                    prompt_length=s.prompt_length,
                    sampling=sampling,
                )
                for s in plan.admitted
            ],
            blocks=plan.blocks,
            chunks=[n for c in plan.chunks for n in (c.slot, c.start, c.end - c.start, c.outputs)],
        )
        with ops.profile() as costs:
            start = time.perf_counter()
            tokens = iter(runner.step(step).tokens)
            seconds = time.perf_counter() - start
        costs[_PYTHON] = Cost(seconds - sum(cost.seconds for cost in costs.values()), 0, 0, 0, 0)
        yield any(c.start < c.sequence.prompt_length for c in plan.chunks), costs
        for chunk in plan.chunks:
            scheduler.confirm(chunk, [next(tokens) for _ in range(chunk.outputs)])
            if len(chunk.sequence.tokens) == chunk.sequence.max_length:
                scheduler.remove(chunk.sequence)


def _summary(
    workload: Workload, steps: list[tuple[bool, dict[str, Cost]]], limits: Limits
) -> dict[str, Any]:
    costs = [cost for _, step in steps for cost in step.values()]
    kinds = {
        name: [step for reads, step in steps if reads == wanted]
        for name, wanted in (("prompt", True), ("decode", False))
    }
    return {
        "workload": workload.name,
        "tokens_per_second": workload.counted_tokens / sum(cost.seconds for cost in costs),
        "limit_tokens_per_second": workload.counted_tokens / sum(map(limits.seconds, costs)),
        "steps": [
            {"kind": kind, "count": len(own), "operations": _means(own, limits)}
            for kind, own in kinds.items()
            if own
        ],
    }


def _means(steps: list[dict[str, Cost]], limits: Limits) -> dict[str, dict[str, float]]:
    """Of one step, by operation, the slowest first."""
    means = defaultdict[str, dict[str, float]](lambda: defaultdict(float))
    for step in steps:
        for name, cost in step.items():
            for key, value in (cost._asdict() | {"limit_seconds": limits.seconds(cost)}).items():
                means[name][key] += value / len(steps)
    return dict(sorted(means.items(), key=lambda item: -item[1]["seconds"]))
