"""Runs workloads through the scheduler and one shard's runner, and times every operation."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardline._bench.workloads import Prompts, Workload
from shardline._errors import CommandError
from shardline_proto import shard_pb2 as pb
from shardline_router.adapters.adapter_set import AdapterSet
from shardline_router.core.errors import RequestError, StartupError
from shardline_router.core.reply import Token
from shardline_router.core.request import Request
from shardline_router.kv_cache.capacity import num_state_blocks
from shardline_router.kv_cache.manager import KVCacheManager
from shardline_router.kv_cache.spec import CacheConfig
from shardline_router.replicas.pipeline import StepPipeline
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
            _summary(workload, list(_steps(model, ops, workload, prompts.of(workload))), limits)
            for workload in workloads
        ],
    }


class _Stream:
    """Owns one sequence of a workload, and ends it at its length."""

    stop_ids, traced = (), False

    def __init__(self, prompt: list[int], workload: Workload) -> None:
        self.sequence = Sequence(prompt, workload.output_tokens, owner=self)
        self.request = Request(prompt, temperature=workload.temperature, top_p=workload.top_p)
        self.seed, self.adapter_set, self.ended = 0, AdapterSet(), False

    def receive(self, position: int, token: Token) -> None:
        self.ended = position + 1 == self.sequence.max_length

    def fail(self, error: RequestError) -> None:
        raise CommandError(str(error))


def _steps(
    model: Model, ops: CpuOps, workload: Workload, prompts: list[list[int]]
) -> Iterator[tuple[bool, dict[str, Cost]]]:
    """For each step, whether it had a prefill, and what each operation cost."""
    info = pb.ShardInfo(
        block_size=BLOCK_SIZE, cache_groups=model.layout.groups(), cache_bytes=sys.maxsize
    )
    config = CacheConfig.of(info, STEP_TOKENS["cpu"])
    sizes = pb.Allocate(
        blocks=workload.streams * config.max_blocks(workload.length),
        state_blocks=num_state_blocks([info], 0, workload.streams),
        slots=workload.streams,
        max_sequence_tokens=workload.length,
        max_step_tokens=config.max_step_tokens,
        vocab_size=model.decoder.spec.vocab_size,
    )
    runner = HostRunner(model, sizes, TensorParallelGroup())
    scheduler = Scheduler(KVCacheManager(config, sizes.blocks, sizes.state_blocks), sizes.slots)
    pipeline = StepPipeline(scheduler, sizes.vocab_size)
    for prompt in prompts:
        pipeline.add(_Stream(prompt, workload))

    while step := pipeline.schedule():
        command = pipeline.encode(step)
        with ops.profile() as costs:
            start = time.perf_counter()
            result = runner.step(command.step)
            end = time.perf_counter()
        in_kernels = sum(cost.seconds for cost in costs.values())
        in_python = end - start - in_kernels
        costs[_PYTHON] = Cost(in_python, serial_seconds=in_python)
        yield any(chunk.start < chunk.sequence.prompt_length for chunk in step.chunks), costs
        pipeline.apply(result, end)


def _summary(
    workload: Workload, steps: list[tuple[bool, dict[str, Cost]]], limits: Limits
) -> dict[str, Any]:
    costs = [cost for _, step in steps for cost in step.values()]
    kinds = {
        name: [step for has_prefill, step in steps if has_prefill == wanted]
        for name, wanted in (("prompt", True), ("decode", False))
    }
    return {
        "workload": workload.name,
        "tokens_per_second": workload.counted_tokens / sum(cost.seconds for cost in costs),
        "limit_tokens_per_second": workload.counted_tokens / sum(map(limits.seconds, costs)),
        "steps": [
            {"kind": kind, "count": len(of_kind), "operations": _means(of_kind, limits)}
            for kind, of_kind in kinds.items()
            if of_kind
        ],
    }


def _means(steps: list[dict[str, Cost]], limits: Limits) -> dict[str, dict[str, float]]:
    """Each operation's mean cost in a step, the slowest first."""
    means = defaultdict[str, dict[str, float]](lambda: defaultdict(float))
    for step in steps:
        for name, cost in step.items():
            for key, value in (cost._asdict() | {"limit_seconds": limits.seconds(cost)}).items():
                means[name][key] += value / len(steps)
    return dict(sorted(means.items(), key=lambda item: -item[1]["seconds"]))
