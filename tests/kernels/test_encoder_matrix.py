"""The CPU's int16 and int8 matmuls for encoders and vision towers."""

import pytest
import torch

from shardline_shard.ops.cpu import CpuOps

in_int16_and_int8 = pytest.mark.parametrize("int8", [False, True])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def matmul(ops, weight, bias, x, int8):
    matrix = ops.encoder_matrix(weight, bias, int8)
    return ops.record(lambda x: ops.linear(x, matrix), x)(len(x)).clone()


def error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


@in_int16_and_int8
@pytest.mark.parametrize(("outputs", "inputs"), [(20, 3), (64, 384), (70, 588), (33, 1100)])
def test_agrees_with_floats_and_the_batch_changes_no_bit(cpu, outputs, inputs, int8):
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(17, inputs)
    together = matmul(cpu, weight, bias, x, int8)
    assert error(together, x @ weight.T + bias) < (0.02 if int8 else 3e-4)
    one_thread = CpuOps(1, cpu.name.removeprefix("cpu/"))
    for rows in slice(1), slice(3, 5), slice(6, 15), slice(13, 17):
        assert torch.equal(matmul(one_thread, weight, bias, x[rows], int8), together[rows])


@in_int16_and_int8
def test_many_rows_and_a_weight_that_is_packed_in_parts(int8):
    weight, x = torch.randn(700, 2000).bfloat16(), torch.randn(300, 2000)
    ours = matmul(CpuOps(3), weight, None, x, int8)
    assert error(ours, x @ weight.float().T) < (0.02 if int8 else 3e-4)


def test_an_outlier_costs_int8_little(cpu):
    """Without the rotation, the other inputs would round by a tenth of their size."""
    weight, x = torch.randn(64, 384), torch.randn(5, 384)
    weight[:, 3], x[:, 3] = 0, 50
    assert error(matmul(cpu, weight, None, x, True), x @ weight.T) < 0.04


@in_int16_and_int8
@pytest.mark.parametrize("size", [-1e15, 1e-15, 0])
def test_equal_values_of_any_size_do_not_overflow(cpu, size, int8):
    weight, x = torch.ones(8, 768), torch.full((2, 768), float(size))
    torch.testing.assert_close(
        matmul(cpu, weight, None, x, int8), x @ weight.T, atol=1e-25, rtol=1e-3
    )


@in_int16_and_int8
def test_a_nan_spoils_only_its_row(cpu, int8):
    x = torch.randn(3, 500)
    x[1, 400] = torch.nan
    out = matmul(cpu, torch.randn(8, 500), None, x, int8)
    assert out[1].isnan().all() and out[::2].isfinite().all()
