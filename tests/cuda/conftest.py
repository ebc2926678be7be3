"""These run on a GPU under `make gpu-check`, and otherwise in Triton's interpreter."""

import os
from functools import cache, partial

import pytest
import torch

from support import models

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_grad_enabled(False)
pytest.importorskip("triton")


# The interpreter computes bfloat16 wrongly, except on a simulated GPU.
@pytest.fixture(params=["float16", "bfloat16"] if GPU else ["float16"], scope="module")
def dtype(request):
    return request.param


@pytest.fixture
def ops(dtype):
    from shardline_shard.ops.cuda import CudaOps

    torch.manual_seed(0)
    return CudaOps(torch.device("cuda:0" if GPU else "cpu"), getattr(torch, dtype))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


@pytest.fixture
def simulated(monkeypatch):
    """Two simulated GPUs for this test. It gives their support.simulated_cuda.runtime.Machine."""
    from shardline_shard import ops
    from shardline_shard.runner import cuda_graphs
    from support.simulated_cuda import api

    if GPU:
        pytest.skip("torch has a GPU already")
    patch = partial(monkeypatch.setattr, raising=False)
    patch(cuda_graphs, "broken_devices", set())
    patch(cuda_graphs, "_capture_stream", cache(cuda_graphs._capture_stream.__wrapped__))
    api.choose_the_gpu(patch, ops)
    return api.install(patch, num_gpus=2)


@pytest.fixture(autouse=True)
def self_check_only_where_it_is_tested(request, monkeypatch):
    """In the interpreter it takes longer than most tests."""
    from shardline_shard.runner import self_check

    always = request.config.getoption("--full", False) and "simulated" not in request.fixturenames
    wanted = always or "self_check" in request.node.name
    if os.environ.get("TRITON_INTERPRET") == "1" and not wanted:
        monkeypatch.setattr(self_check, "self_check", lambda *_, **__: None)
