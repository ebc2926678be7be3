"""What can be shown of the GPU path without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from random_model import LFM2, LLAMA_8B, MINIMAX, random_model
from shardline_shard.ops.cuda.kernels.launch import traced
from shardline_shard.runner import warm_up
from shardline_shard.runner.base import Pass
from shardline_shard.runner.cuda import CudaRunner
from shardline_shard.runner.cuda_inputs import Shape
from support import old_triton

ROOT = Path(__file__).parents[2]
# By compute capability, the most KiB of shared memory that one block may have.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
MAX_SPILLED_BYTES = 512  # of a thread


def decode_eagerly(runner, size, kind):
    """Runs what a bucket's two graphs capture."""
    runner._run_eagerly(kind, Shape(size))
    return runner._run_eagerly(kind, size)


@pytest.mark.parametrize(
    ("config", "bits", "kv"),
    [(LLAMA_8B, None, None), (LLAMA_8B, 4, "int4"), (MINIMAX, 4, None), (LFM2, None, None)],
)
def test_what_a_graph_captures_reads_nothing_back(config, bits, kv):
    config = config | {"num_hidden_layers": 2}
    model = random_model(config, torch.device("meta"), torch.bfloat16, bits, kv=kv)
    allocate = warm_up.config(model, 256, 4096)
    allocate.adapter_values = allocate.max_adapters = 16
    runner = CudaRunner(model, allocate, warm_up.DryRunGroup(model), {})
    for size in runner.buckets:
        traced.clear()
        assert decode_eagerly(runner, size, Pass.WITH_ADAPTERS if size % 16 else Pass.PLAIN).is_meta
        assert all(x.is_meta for call in traced for x in call.args if isinstance(x, torch.Tensor))
        assert [call.kernel.__name__ for call in traced[-2:]] == ["_sample", "_commit"]
    # The check can fail: the reference attention does read back.
    model.decoder.ops.fallbacks.add("attention")
    with pytest.raises((NotImplementedError, RuntimeError)):
        decode_eagerly(runner, 1, Pass.PLAIN)


def compile_ahead_of_time(amount, cards, *packages):
    paths = [*map(str, packages), str(ROOT / "benchmarks"), str(ROOT / "tests")]
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    script = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), amount]
    return json.loads(subprocess.check_output([*script, *map(str, cards)], env=env))


def faults(binary):
    if "error" in binary:
        yield binary["error"]
        return
    if binary["traps"]:
        yield "it has a trap"
    if binary["has_dot"] and not binary["tensor_cores"]:
        yield "its dot is not on the tensor cores"
    if binary["optional"]:
        return  # the tuner drops a candidate that does not fit, or is slow
    if binary["shared_bytes"] > SHARED_MEMORY[binary["card"]] << 10:
        yield f"it needs {binary['shared_bytes']} bytes of shared memory"
    if binary["spilled_bytes"] > MAX_SPILLED_BYTES:
        yield f"it spills {binary['spilled_bytes']} bytes"


def assert_sound(report):
    binaries = report["compiled"]
    assert report["late"] == [], "a request would compile these"
    assert {binary["kernel"] for binary in binaries} == set(report["kernels"])
    found = [f"sm_{b['card']}, {b['variant']}: {fault}" for b in binaries for fault in faults(b)]
    assert not found, "\n".join(found)


def test_every_kernel_compiles_for_some_card_and_none_after_the_warm_up():
    assert_sound(compile_ahead_of_time("few", SHARED_MEMORY))


@pytest.fixture(scope="module", params=["pinned", pytest.param("oldest", marks=pytest.mark.full)])
def compile_with_each_triton(request, tmp_path_factory):
    oldest = request.param == "oldest"
    packages = [old_triton.install(tmp_path_factory.mktemp("triton"))] if oldest else []

    def run(amount, cards):
        report = compile_ahead_of_time(amount, cards, *packages)
        assert report["triton"] == old_triton.VERSION or not oldest
        return report

    return run


@pytest.mark.full
@pytest.mark.timeout(7200)
def test_every_variant_compiles_for_every_card(compile_with_each_triton):
    assert_sound(compile_with_each_triton("all", SHARED_MEMORY))


def test_the_4_bit_loop_is_short_enough_to_keep_up_with_the_memory(
    compile_with_each_triton, request
):
    """In instructions for 128 weights of a thread. The first tiling is the one used untimed."""
    cards = SHARED_MEMORY if request.config.getoption("--full") else [90]
    lengths = {card: [] for card in cards}
    for binary in compile_with_each_triton("loops", cards)["compiled"]:
        assert not list(faults(binary | {"optional": False})), binary
        lengths[binary["card"]].append(binary["instructions_per_128_weights"])
    assert max(map(max, lengths.values())) < 500, lengths
    assert all(found[0] < 400 for found in lengths.values()), lengths
