"""The CPU's matmuls, embedding lookup and weight quantizer, in every weight format."""

from dataclasses import replace

import gguf
import pytest
import torch

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.interface import Norm
from shardline_shard.ops.quantize import quantize_groups, quantize_q6_k
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.weights.gguf.blocks import BLOCK_TYPES
from support.cases import WEIGHTS, gguf_blocks, iq4, minifloats, nvfp4, quantized
from support.shards import INSTRUCTION_SETS

REFERENCE = ReferenceOps()


def matmul(ops, weights, bias, x):
    matrix = ops.matrix(weights, bias)
    return ops.record(lambda x: ops.linear(x, matrix), x)(len(x)).clone()


@pytest.fixture(params=WEIGHTS)
def weight(request):
    torch.manual_seed(0)
    return WEIGHTS[request.param]()


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 8, 11, 150])
def test_agrees_with_the_reference(cpu, weight, rows):
    outputs, inputs = weight.shape
    # These inputs quantize to -127, 0 and 127 without error, so the tolerance can be tight.
    x, bias = torch.randint(-1, 2, (rows, inputs)) * 0.37, torch.randn(outputs)
    torch.testing.assert_close(
        matmul(cpu, [weight], bias, x), matmul(REFERENCE, [weight], bias, x), atol=2e-4, rtol=1e-4
    )


def test_int8_activations_cost_under_one_percent(cpu, weight):
    x = torch.randn(9, weight.shape[1])
    expected = matmul(REFERENCE, [weight], None, x)
    assert (matmul(cpu, [weight], None, x) - expected).norm() < 0.01 * expected.norm()


def test_an_outlier_costs_the_other_blocks_little(cpu):
    torch.manual_seed(0)
    weight, x = quantized(32, 256, 4, 32), torch.randn(5, 256)
    weight.scales[:, 0], x[:, 3] = 0, 30_000
    expected = matmul(REFERENCE, [weight], None, x)
    assert (matmul(cpu, [weight], None, x) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("rows", [1, 70])
def test_fusing_a_norm_or_activation_into_a_matmul_changes_no_bit(cpu, rows):
    torch.manual_seed(0)
    weights = [quantized(64, 128, 4, 32), quantized(64, 128, 8, 32, True), torch.randn(128, 128)]
    up, down = cpu.matrix(weights), cpu.matrix([torch.randn(16, 128).bfloat16()])
    norm, x = Norm(torch.rand(128), None, 1e-5, False), torch.randn(rows, 128)

    def run(between):
        def forward(x, zeros):
            y = cpu.linear(between(cpu.add_norm(x, None, norm), zeros), up)
            return cpu.linear(between(cpu.activate(y, "silu", True), zeros), down)

        with cpu.profile() as costs:
            return cpu.record(forward, x, torch.zeros_like(x))(rows).clone(), costs

    (fused, fused_costs), (unfused, unfused_costs) = run(lambda x, _: x), run(cpu.add)
    assert torch.equal(fused, unfused)
    assert set(unfused_costs) - set(fused_costs) == {"add", "add_norm", "activate"}


def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(cpu, weight):
    x = torch.randn(140, weight.shape[1])
    together = matmul(cpu, [weight], None, x)
    single = CpuOps(threads=1, isa=cpu.name.removeprefix("cpu/"))
    for rows in (1, 2, 3, 4, 5, 7, 8, 9, 13, 16):
        assert torch.equal(matmul(single, [weight], None, x[-rows:].clone()), together[-rows:])


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 128), (8, 32)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_dot_products_do_not_saturate(cpu, bits, group, sign):
    weight = quantized(32, 2 * group, bits, group)
    weight.codes[::2], weight.codes[1::2] = 2**bits - 1, 0
    x = torch.full((12, 2 * group), float(sign))
    torch.testing.assert_close(
        matmul(cpu, [weight], None, x), matmul(REFERENCE, [weight], None, x), atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize("name", ["Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_a_gguf_type_keeps_its_size_and_its_largest_dot_products(cpu, name):
    data = torch.from_numpy(gguf_blocks(name, 32, 512, (1e-2, 1)))
    weight = BLOCK_TYPES[gguf.GGMLQuantizationType[name]].weight(data, range(512))
    (packed,) = cpu.matrix([weight])
    zero_points = 32 * 512 // 32 if name == "Q5_0" else 0
    assert packed.memory[0].nbytes == data.nbytes + zero_points

    weight.codes[::2], weight.codes[1::2] = 2**weight.code_bits - 1, 0
    x = torch.tensor([1.0, -1.0]).repeat(6)[:, None].repeat(1, 512)
    expected = x @ weight.dequantize().T
    for rows in (2, 12):
        actual = matmul(cpu, [weight], None, x[:rows].clone())
        torch.testing.assert_close(actual, expected[:rows], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "bits"),
    [(nvfp4, 4.5), (lambda *shape: minifloats(*shape, 4, 32), 4.25), (iq4, 4.5)],
    ids=["nvfp4", "mxfp4", "iq4"],
)
def test_a_table_format_keeps_its_size_and_its_largest_dot_products(cpu, make, bits):
    torch.manual_seed(0)
    weight = make(32, 64)
    (packed,) = cpu.matrix([weight])
    assert packed.memory[0].nbytes * 8 == bits * 32 * 64

    weight.codes[:] = torch.arange(32)[:, None] % 16
    # A lane may sum a quad's first two inputs apart from the others, so the signs vary in a quad.
    x = torch.cartesian_prod(*[torch.tensor([1.0, -1.0])] * 4).repeat(1, 16)
    expected = (x.double() @ weight.dequantize().double().T).float()
    for rows in (2, 16):
        actual = matmul(cpu, [weight], None, x[:rows].clone())
        torch.testing.assert_close(actual, expected[:rows], atol=1e-4, rtol=1e-5)


def test_fusing_keeps_formats_with_the_same_groups_apart(cpu):
    integers = replace(quantized(7, 64, 4, 32), zero_step=1)
    weights = [iq4(9, 64), integers, minifloats(5, 64, 4, 32), nvfp4(19, 64), nvfp4(6, 64)]
    x = torch.randint(-1, 2, (3, 64)).float()
    expected = x @ torch.cat([weight.dequantize() for weight in weights]).T
    for ops in (cpu, REFERENCE):
        torch.testing.assert_close(matmul(ops, weights, None, x), expected, atol=1e-4, rtol=1e-4)


def test_a_wide_matrix_is_read_in_several_streams_with_the_same_bits(cpu):
    weight, x = quantized(1000, 96, 4, 32), torch.randn(20, 96)
    together = matmul(cpu, [weight], None, x)
    assert torch.equal(matmul(cpu, [weight], None, x[:3].clone()), together[:3])


def test_a_fused_matrix_may_mix_formats(cpu):
    weights = [
        quantized(19, 64, 4, 32),
        quantized(7, 64, 4, 32),
        quantized(9, 64, 8, 16, True),
        torch.randn(5, 64),
    ]
    x, bias = torch.randint(-1, 2, (3, 64)).float(), torch.randn(40)
    expected = x @ torch.cat([p.dequantize() for p in weights[:3]] + weights[3:]).T + bias
    for ops in (cpu, REFERENCE):
        torch.testing.assert_close(matmul(ops, weights, bias, x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("inputs", [1, 63, 64, 333])
def test_bfloat16_of_any_width_and_size_is_exact_to_a_part_in_ten_thousand(cpu, inputs):
    torch.manual_seed(0)
    sizes = torch.tensor([0, 1e-12, 1e-3, 1, 1, 1, 1e3, 1e12, 1])[:, None]
    weight, x = (torch.randn(n * 9, inputs) * sizes.repeat(n, 1) for n in (8, 1))
    weight[3, 0], x[3, -1] = 999, 12_345.678
    # It is fused with other formats, which read the same input without quantizing it.
    weights = [torch.randn(5, inputs).half(), weight.bfloat16(), torch.randn(3, inputs)]
    dense = torch.cat([part.double() for part in weights])
    error = (matmul(cpu, weights, None, x) - x.double() @ dense.T).abs()
    assert (error <= 1e-4 * x.double().norm(dim=1)[:, None] * dense.norm(dim=1)).all()

    table, ids = cpu.table(weights[1]), torch.arange(72, dtype=torch.int32)
    assert torch.equal(cpu.record(lambda ids: cpu.embed(table, ids), ids)(72), weights[1].float())


@pytest.mark.parametrize("used", [1, 2, 4, 5, 16, 64])
def test_the_largest_bfloat16_dot_products_do_not_overflow(cpu, used):
    # Every mantissa, with inputs parallel to the weights, which maximizes the dot product.
    weight = (torch.arange(-256, 257)[:, None] * (torch.arange(64) < used) / 128).bfloat16()
    x = (torch.arange(64) < used).float().repeat(2, 1)
    torch.testing.assert_close(matmul(cpu, [weight], None, x), x @ weight.float().T)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_broken_bfloat16_weight_spoils_only_its_output(cpu, bad):
    weight = torch.randn(3, 100).bfloat16()
    weight[1, 70] = bad
    out = matmul(cpu, [weight], None, torch.randn(1, 100))
    assert out.isfinite().tolist() == [[True, False, True]]


def test_a_nan_spoils_only_its_row(cpu, weight):
    x = torch.randn(3, weight.shape[1])
    x[1, 5] = torch.nan
    assert matmul(cpu, [weight], None, x).isnan().all(1).tolist() == [False, True, False]


def test_embedding_reads_the_packed_rows(cpu, weight):
    ids = torch.arange(weight.shape[0] + 6, dtype=torch.int32)
    dense = weight.float() if isinstance(weight, torch.Tensor) else weight.dequantize()
    for ops in (cpu, REFERENCE):
        table = ops.table(weight)
        rows = ops.record(lambda ids, ops=ops, table=table: ops.embed(table, ids, 3), ids)(len(ids))
        torch.testing.assert_close(rows, torch.nn.functional.pad(dense, (0, 0, 3, 3)))


def test_eight_bit_groups_are_close():
    torch.manual_seed(0)
    weight = torch.randn(67, 200)
    weight[0], weight[1], weight[2] = 0, 0.5, weight[2].abs()
    rounded = quantize_groups(weight, torch.device("cpu")).dequantize()
    assert (rounded - weight).norm() < 0.006 * weight.norm() and not rounded[0].any()


@pytest.mark.parametrize("inputs", [200, 512])
def test_six_bit_groups_are_close_and_stay_exact_when_packed(cpu, inputs):
    torch.manual_seed(0)
    weight = torch.randn(67, inputs)
    weight[0], weight[1], weight[2] = 0, 0.5, weight[2].abs()
    quantized = quantize_q6_k(weight, torch.device("cpu"))
    rounded = quantized.dequantize()
    assert (rounded - weight).norm() < 0.02 * weight.norm() and not rounded[0].any()
    table, ids = cpu.table(quantized), torch.arange(67, dtype=torch.int32)
    assert torch.equal(cpu.record(lambda ids: cpu.embed(table, ids), ids)(67), rounded)


def test_bfloat16_takes_twelve_bits_where_it_is_multiplied_as_int16(cpu):
    (packed,) = cpu.matrix([torch.randn(64, 1024).bfloat16()])
    bits = sum(t.nbytes for t in packed.memory if t is not None) * 8 / (64 * 1024)
    assert bits == (12.125 if "avx" in cpu.name else 16)


def test_every_finite_bfloat16_is_looked_up_exactly_among_any_neighbours(cpu):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = values.where(values.isfinite(), 0)
    torch.manual_seed(0)
    weight = torch.cat([values, values[torch.randperm(len(values))]]).view(-1, 128)[:, :100]
    table, ids = cpu.table(weight), torch.arange(len(weight), dtype=torch.int32)
    assert torch.equal(cpu.record(lambda ids: cpu.embed(table, ids), ids)(len(ids)), weight.float())


def test_amx_gives_the_bits_of_avx512(weight):
    with_amx = [name for name in INSTRUCTION_SETS if name.endswith("_amx")]
    if not with_amx:
        pytest.skip("needs AMX, or a build that emulates it")
    x = torch.randn(37, weight.shape[1])
    plain = CpuOps(2, with_amx[0].removesuffix("_amx"))
    assert torch.equal(
        matmul(CpuOps(2, with_amx[0]), [weight], None, x), matmul(plain, [weight], None, x)
    )
