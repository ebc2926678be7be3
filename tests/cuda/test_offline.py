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

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = {"sm_80": 163 << 10, "sm_90": 227 << 10}  # the most for one block
KERNELS = {
    "_add_norm", "_activate", "_store", "_attend", "_merge",
    "_matmul", "_sum_partials", "_dequantize", "_sample", "_commit",
    "_route", "_grouped_matmul", "_qk_norm", "_store_codes", "_shrink", "_expand",
    "_short_conv", "_store_states",
}  # fmt: skip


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
        assert runner.decode_eagerly(size, Pass.WITH_ADAPTERS if size % 16 else Pass.PLAIN).is_meta
        assert all(x.is_meta for call in traced for x in call.args if isinstance(x, torch.Tensor))
        assert [call.kernel.__name__ for call in traced[-2:]] == ["_sample", "_commit"]
    # The check can fail: the reference attention does read back.
    model.decoder.ops.fallbacks.add("attention")
    with pytest.raises((NotImplementedError, RuntimeError)):
        runner.decode_eagerly(1)


@pytest.mark.parametrize("variants", ["few", pytest.param("all", marks=pytest.mark.full)])
def test_kernels_compile_for_both_cards_and_none_after_the_warm_up(variants):
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT / "benchmarks")}
    script = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), variants]
    runs = {
        card: subprocess.Popen(
            [*script, f"{card}:float16", f"{card}:bfloat16"], env=env, stdout=subprocess.PIPE
        )
        for card in SHARED_MEMORY
    }
    for card, run in runs.items():
        report = json.loads(run.communicate()[0])
        assert report["late"] == []
        for dtype in ("float16", "bfloat16"):
            assert {
                k["name"] for k in report["kernels"] if k["target"] == f"{card}:{dtype}"
            } == KERNELS
        print(
            card,
            len(report["kernels"]),
            "variants; shared memory up to",
            max(k["shared"] for k in report["kernels"]),
        )
        for kernel in report["kernels"]:
            assert kernel["shared"] <= SHARED_MEMORY[card], kernel
            assert kernel["tensor_cores"] == kernel["multiplies"], kernel


@pytest.mark.full
def test_the_benchmark_runs_without_the_routers_packages():
    code = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['grpc', 'grpc_tools', "
        "'opentelemetry', 'shardline'])); "
        "sys.path.insert(0, 'benchmarks'); runpy.run_path('benchmarks/gpu.py', run_name='__main__')"
    )
    env = os.environ | {"TRITON_INTERPRET": "1"}
    out = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
    assert "of the memory limit" in out and out.splitlines()[-1].split()[0] == "transformers,"
