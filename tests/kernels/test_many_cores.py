"""How the CPU kernels divide their work among many threads and NUMA nodes."""

import os
from pathlib import Path

import pytest
import torch

from shardline_shard.ops.cpu import CpuOps, memory
from shardline_shard.ops.interface import AttentionParams, Batch, Heads, KvFormat, Norm
from shardline_shard.weights.rotated import RotatedWeight
from support.cases import WEIGHTS, quantized

HIDDEN, INTERMEDIATE, HEADS = 4096, 14336, Heads(32, 8, 128, 4)  # Llama 3.1 8B


def random_int4(ops, outputs, inputs):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (64, inputs // 2), dtype=torch.uint8, generator=generator)
    sub_scales = torch.full((outputs, inputs // 16), 50, dtype=torch.int8)
    scales, gain = torch.linspace(1e-5, 1e-4, outputs), torch.ones(inputs)
    return ops.rotated_matrix(
        RotatedWeight(codes.repeat(outputs // 64, 1), sub_scales, scales, gain), None
    )


@pytest.fixture(scope="module")
def block():
    """Runs an 8B model's decoder block for so many sequences, and gives its output and costs."""
    packer, context = CpuOps(1), 2048
    shapes = (6144, HIDDEN), (HIDDEN, HIDDEN), (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    qkv, out, up, down = (random_int4(packer, *shape) for shape in shapes)
    norm, params = Norm(torch.ones(HIDDEN), None, 1e-5, False), AttentionParams(HEADS, 0.1)

    def run(threads, rows):
        ops, blocks = CpuOps(threads), context // 16
        cache = ops.allocate_kv_cache(rows * blocks, HEADS, KvFormat(ops.compact_kv_type))
        tables = torch.arange(rows * blocks).view(rows, -1).int()
        batch = Batch(torch.full((rows,), context - 2).int(), torch.arange(rows).int(), tables)

        def forward(x):
            y = ops.store_kv(ops.linear(ops.add_norm(x, None, norm), qkv), params, cache, batch)
            y = ops.linear(ops.attend(y, params, cache, batch), out)
            y = ops.linear(ops.add_norm(x, y, norm), up)
            return ops.linear(ops.activate(y, "silu", True), down)

        x = torch.randn(rows, HIDDEN, generator=torch.Generator().manual_seed(0))
        replay = ops.record(forward, x)
        with ops.profile() as costs:
            result = replay(rows).clone()
        return result, costs

    return run


@pytest.mark.parametrize(("rows", "barriers"), [(1, 6), (16, 9)])
def test_an_8b_block_has_tasks_for_64_threads_and_few_barriers(block, rows, barriers):
    result, costs = block(64, rows)
    assert len(costs) == 5 and sum(cost.barriers for cost in costs.values()) <= barriers
    for name, cost in costs.items():
        preparing = 0 if name == "attention" else 16  # at most so many tasks prepare the input
        assert cost.tasks - preparing >= 64, name
        assert 0 <= cost.serial_seconds < cost.seconds
    assert result.isfinite().all() and torch.equal(result, block(1, rows)[0])


@pytest.fixture
def nodes():
    """Two made-up NUMA nodes, of one CPU each."""
    if len(cpus := sorted(getattr(os, "sched_getaffinity", lambda _: ())(0))) < 2:
        pytest.skip("needs Linux and two CPUs")
    return [{cpus[0]}, {cpus[1]}]


def test_workers_stay_on_their_nodes(nodes):
    def threads():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}

    before, _ops = threads(), CpuOps(4, nodes=nodes)
    assert [os.sched_getaffinity(id) for id in sorted(threads() - before)] == [
        nodes[0],
        nodes[1],
        nodes[1],
    ]


def test_each_node_is_the_first_to_write_its_half_of_a_weight(nodes, monkeypatch):
    area, seen, allowed = torch.ones(32 << 20, dtype=torch.uint8), [], os.sched_getaffinity(0)
    monkeypatch.setattr(memory, "mapped", lambda *_: area)
    monkeypatch.setattr(
        os, "sched_setaffinity", lambda _, cpus: seen.append((cpus, area[:: 16 << 20].tolist()))
    )
    memory.Arena(nodes).take(area.shape, torch.uint8)
    assert seen == [(nodes[0], [1, 1]), (nodes[1], [0, 1]), (allowed, [0, 0])]


@pytest.mark.parametrize("rows", [1, 20, 150])
def test_numa_nodes_change_no_bit(nodes, rows):
    torch.manual_seed(0)
    weights = [quantized(1050, 96, 4, 32), WEIGHTS["float16"](), quantized(3, 96, 8, 32)]
    x = torch.randn(rows, 96)

    def matmul(ops):
        matrix = ops.matrix(weights)
        return ops.record(lambda x: ops.linear(x, matrix), x)(rows).clone()

    assert torch.equal(matmul(CpuOps(4, nodes=nodes)), matmul(CpuOps(1)))
