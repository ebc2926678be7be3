"""What a forward pass may do while the CPU back end records it."""

import subprocess
import sys

import pytest
import torch

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.cpu.torch_guard import UnrecordedCallError

TORCH_CALLS = {
    "arithmetic": lambda x: x * 2,
    "in place": lambda x: x.add_(1),
    "concatenation": lambda x: torch.cat([x, x]),
    "indexing that copies": lambda x: x[:, [1, 0]],
    "conversion": lambda x: x.to(torch.float16),
    "reshape that copies": lambda x: x.T.reshape(-1),
    "reading a value": lambda x: x[0, 0].item(),
    "a new tensor": lambda x: torch.zeros(x.shape),
}


@pytest.fixture(scope="module")
def ops():
    return CpuOps(threads=1)


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize("name", TORCH_CALLS)
def test_a_torch_call_in_a_recorded_forward_is_an_error(ops, name, inference_mode):
    with torch.inference_mode(inference_mode):
        x = torch.ones(3, 4)
        with pytest.raises(UnrecordedCallError, match=r"aten\..* would run once and never"):
            ops.record(TORCH_CALLS[name], x)
    assert x.sum() == 12  # Nothing was changed, and torch works again.


@pytest.mark.parametrize("inference_mode", [False, True])
def test_views_and_metadata_are_allowed_and_replays_see_new_inputs(ops, inference_mode):
    def forward(x):
        same = x.to("cpu").float().contiguous().reshape(len(x), 2, -1).flatten(1)[:, :]
        return ops.activate(same, "relu", gated=False).split(x.shape[1] // 2, dim=1)[1]

    with torch.inference_mode(inference_mode):
        x = torch.zeros(3, 4)
        replay = ops.record(forward, x)
        assert torch.equal(replay(2), x[:2, 2:])
        x.normal_()
        assert torch.equal(replay(3), x[:, 2:].relu())


def test_a_buffer_is_reused_once_the_forward_pass_drops_it(ops):
    addresses = set()

    def forward(x):
        for _ in range(10):
            x = ops.activate(x, "relu", gated=False)
            addresses.add(x.data_ptr())
        return x

    ops.record(forward, torch.zeros(3, 4))
    assert len(addresses) == 2


def test_recording_does_not_import_torchs_compiler():
    script = """
import sys, torch
from shardline_shard.ops.cpu import CpuOps
ops = CpuOps(threads=1)
ops.record(lambda x: ops.activate(x[:2], "relu", gated=False), torch.zeros(2, 4))(2)
print([name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
