"""The format of --quantize int4: its quantizer, and its matmul on the CPU."""

from dataclasses import replace

import pytest
import torch

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.quantize import quantize_rotated
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.weights.rotated import RotatedWeight, rotate

REFERENCE = ReferenceOps()


def matmul(ops, weight, x, bias=None):
    matrix = ops.rotated_matrix(weight, bias)
    return ops.record(lambda x: ops.linear(x, matrix), x)(len(x)).clone()


def random_weight(outputs, inputs):
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs)
    return quantize_rotated(REFERENCE, [weight], torch.rand(inputs) + 0.1)


def test_quantizing_matches_the_reference_and_is_close(cpu):
    torch.manual_seed(0)
    weight = torch.randn(67, 192)
    weight[0], weight[1], weight[2] = 0, 0.5, weight[2].abs()
    ours, theirs = (
        quantize_rotated(ops, weight.split(50), torch.ones(192)) for ops in (cpu, REFERENCE)
    )
    assert (ours.codes == theirs.codes).float().mean() > 0.97
    assert (ours.dequantize() - weight).norm() < 0.072 * weight.norm()
    assert not ours.dequantize()[0].any()


def test_statistics_protect_the_weights_of_large_inputs(cpu):
    torch.manual_seed(0)
    weight, sizes = torch.randn(64, 256), torch.ones(256)
    sizes[::50] = 100
    x = torch.randn(20, 256) * sizes
    informed, blind = (
        (matmul(cpu, quantize_rotated(cpu, [weight], rms), x) - x @ weight.T).norm()
        for rms in (sizes, torch.ones(256))
    )
    assert informed < 0.35 * blind


@pytest.mark.parametrize("rms", [0, torch.nan, torch.inf])
def test_useless_statistics_and_empty_columns_do_no_harm(cpu, rms):
    torch.manual_seed(0)
    weight = torch.randn(16, 128) * (torch.arange(128) % 4 == 0)
    rounded = quantize_rotated(cpu, [weight], torch.full((128,), rms)).dequantize()
    assert (rounded - weight)[:, ::4].norm() < 0.1 * weight.norm()


@pytest.mark.parametrize("rows", [1, 3, 8, 11, 150])
@pytest.mark.parametrize("shape", [(70, 45), (33, 2600)])
def test_it_is_the_exact_product_with_the_rounded_inputs(cpu, rows, shape):
    weight, bias = random_weight(*shape), torch.randn(shape[0])
    x = torch.randn(rows, shape[1])
    rotated = rotate(x.double() * weight.gain)
    step = rotated.abs().amax(1, keepdim=True) / 127
    expected = (rotated / step).round() * step @ weight.after_rotation().dequantize().double().T
    error = (matmul(cpu, weight, x, bias) - bias - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.median() < 1e-6 and error.max() < 3e-3  # a near tie may round the other way
    plain = x @ weight.dequantize().T
    assert (plain - expected).norm() < 0.012 * plain.norm()
    torch.testing.assert_close(matmul(REFERENCE, weight, x), plain, atol=1e-3, rtol=1e-4)


def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(cpu):
    weight, x = random_weight(70, 1500), torch.randn(140, 1500)
    together, single = matmul(cpu, weight, x), CpuOps(1, cpu.name.removeprefix("cpu/"))
    for rows in (1, 2, 3, 4, 5, 8, 9, 16):
        assert torch.equal(matmul(single, weight, x[-rows:].clone()), together[-rows:])


@pytest.mark.parametrize("inputs", [64, 53248])
def test_the_largest_dot_products_do_not_overflow(cpu, inputs):
    # The first input of each rotation spreads evenly over all 64.
    spikes = (torch.arange(inputs) % 64 == 0).float()
    x = torch.stack([spikes, -spikes])
    codes, sub_scales, scales = cpu.quantize_rows(x, torch.ones(inputs))
    weight = RotatedWeight(codes, sub_scales, scales, torch.ones(inputs))
    for code in 0, 255:
        extreme = replace(weight, codes=torch.full_like(codes, code))
        expected = x.double() @ extreme.dequantize().double().T
        torch.testing.assert_close(matmul(cpu, extreme, x).double(), expected, rtol=1e-5, atol=0)


def test_a_broken_input_spoils_only_its_row(cpu):
    x = torch.randn(4, 100)
    x[1, 70], x[3, 0] = torch.nan, torch.inf
    out = matmul(cpu, random_weight(5, 100), x)
    assert out.isfinite().sum(1).tolist() == [5, 0, 5, 0]


def test_its_size(cpu):
    (packed,) = cpu.rotated_matrix(random_weight(64, 960), None)
    assert packed.memory[0].nbytes * 8 == 4.5 * 64 * 960
