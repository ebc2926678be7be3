"""The CPU's norms, activations and RoPE, against the reference back end."""

import pytest
import torch

from shardline_shard.layers.rope import Rope
from shardline_shard.ops.interface import Heads, Norm, QkNorm
from shardline_shard.ops.reference import ReferenceOps


def assert_agrees(cpu, forward, *inputs):
    """Compares with the reference: the result, and the inputs that are changed in place."""
    results = []
    for ops in (cpu, ReferenceOps()):
        copies = [x.clone() for x in inputs]
        results.append(
            [ops.record(lambda *a, ops=ops: forward(ops, *a), *copies)(len(copies[0])), *copies]
        )
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("width", [3, 64, 1001])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_norm(cpu, width, layer_norm):
    torch.manual_seed(0)
    norm = Norm(torch.randn(width), torch.randn(width) if layer_norm else None, 1e-5, layer_norm)
    x, delta = torch.randn(2, 20, width) + 1
    assert_agrees(cpu, lambda ops, x, delta: ops.add_norm(x, delta, norm), x, delta)
    assert_agrees(cpu, lambda ops, x: ops.add_norm(x, None, norm), x)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu", "clamped_silu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(cpu, kind, gated):
    torch.manual_seed(0)
    x = torch.randn(30, 2 * 301) * 3
    x[0, :4] = torch.tensor([1e4, -1e4, 95, -95])
    gain = None if gated else torch.rand(2 * 301)
    assert_agrees(cpu, lambda ops, x: ops.activate(x, kind, gated, gain), x)


@pytest.mark.parametrize(("size", "rotated"), [(64, 64), (20, 20), (80, 32)])
def test_rope(cpu, size, rotated):
    torch.manual_seed(0)
    table = Rope(torch.rand(rotated // 2)).table(500)

    def forward(ops, x, positions):
        ops.rope(x, Heads(4, 2, size, 2), positions, table)
        return x

    assert_agrees(
        cpu, forward, torch.randn(50, 8 * size), torch.randint(500, (50,), dtype=torch.int32)
    )


@pytest.mark.parametrize("widths", [None, (200, 70)])
def test_qk_norm_soft_cap_and_add(cpu, widths):
    torch.manual_seed(0)
    heads, norm = Heads(4, 3, 20, 2, skipped=1), QkNorm(torch.randn(140), 1e-5, widths)

    def forward(ops, x, y):
        ops.qk_norm(x, heads, norm, widths and ops.mean_squares(x, heads, widths))
        return ops.soft_cap(ops.add(y, x), 2.5)

    assert_agrees(cpu, forward, *torch.randn(2, 30, 200) * 3)


@pytest.mark.parametrize("add", [False, True])
def test_put_rows(cpu, add):
    x, source = torch.randn(4, 21), torch.randn(9, 50)[:, 8:29]
    index, expected = torch.tensor([8, -1, 0, 8], dtype=torch.int32), x.clone()
    expected[[0, 2, 3]] = source[[8, 0, 8]] + add * x[[0, 2, 3]]
    for ops in cpu, ReferenceOps():
        replay = ops.record(lambda x, i, ops=ops: ops.put_rows(x, source, i, add), x.clone(), index)
        assert torch.equal(replay(4), expected)


def test_clamp(cpu):
    low, high = -torch.rand(21), torch.rand(21)
    low[3], high[20] = -torch.inf, torch.inf
    assert_agrees(cpu, lambda ops, x: ops.clamp(x, low, high), torch.randn(30, 21))
