"""These run on a GPU under `make gpu-check`, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_grad_enabled(False)
pytest.importorskip("triton")


# The interpreter computes bfloat16 wrongly.
@pytest.fixture(params=["float16", "bfloat16"] if GPU else ["float16"], scope="module")
def dtype(request):
    return request.param


@pytest.fixture
def ops(dtype):
    from shardline_shard.ops.cuda import CudaOps

    torch.manual_seed(0)
    return CudaOps(torch.device("cuda:0" if GPU else "cpu"), getattr(torch, dtype))


@pytest.fixture(autouse=True)
def self_check_only_where_it_is_tested(request, monkeypatch):
    """In the interpreter it takes longer than most tests."""
    from shardline_shard.runner import self_check

    if not (GPU or "self_check" in request.node.name or request.config.getoption("--full", False)):
        monkeypatch.setattr(self_check, "self_check", lambda *_, **__: None)
