"""Triton's interpreter skips the dequantizing assembly, so a few lines here run it instead."""

import operator
from functools import reduce
from itertools import product

import pytest
import torch

from shardline_shard.ops.cuda.kernels import dequantize_ptx as ptx
from shardline_shard.weights.types import IQ4_VALUES, minifloats


def halves(register, dtype):
    return torch.stack([register, register >> 16], -1).short().view(dtype).double()


def register_of(pairs, dtype):
    low, high = (pairs.to(dtype).view(torch.int16).long() & 0xFFFF).unbind(-1)
    return low | high << 16


def lop3(a, b, c, table):
    rows = [
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if table >> row & 1
    ]
    return reduce(operator.or_, rows)


def prmt(a, b, selector):
    def byte(choice):
        """A choice's top bit asks for the byte's sign, in all eight bits."""
        value = (a | b << 32) >> 8 * (choice & 7) & 255
        return torch.where(choice & 8 == 0, value, (value >> 7) * 255)

    return sum(byte(selector >> 4 * i) << 8 * i for i in range(4))


def fma(dtype):
    return lambda a, b, c: register_of(
        halves(a, dtype) * halves(b, dtype) + halves(c, dtype), dtype
    )


INSTRUCTIONS = {
    "mov.b32": lambda a: a, "shr.b32": operator.rshift, "shl.b32": operator.lshift,
    "and.b32": operator.and_, "lop3.b32": lop3, "prmt.b32": prmt,
    "fma.rn.f16x2": fma(torch.float16), "fma.rn.bf16x2": fma(torch.bfloat16),
}  # fmt: skip


def run(assembly, *inputs):
    registers = {f"${index + 1}": value for index, value in enumerate(inputs)}
    for line in assembly.strip("{} ;").split("; ")[1:]:
        name, target, *operands = line.replace(",", "").split()
        values = [registers[x] if x in registers else torch.tensor(int(x, 0)) for x in operands]
        registers[target] = INSTRUCTIONS[name](*values) & 0xFFFFFFFF
    return registers["$0"]


@pytest.mark.parametrize(
    ("bits", "kind"), [*product([4, 8], ["zero points", "offsets", "floats"]), (4, "table")]
)
@pytest.mark.parametrize("float_type", [torch.float16, torch.bfloat16], ids=str)
def test_every_code_in_every_field_is_rounded_only_once(float_type, bits, kind):
    generator, middle = torch.Generator().manual_seed(0), 2 ** (bits - 1)
    words = torch.stack([torch.arange(2**16), torch.randperm(2**16, generator=generator)], -1)
    scales, offsets = torch.randn(2, 2**16, 1, generator=generator).to(float_type).double()
    if kind == "zero points":
        offsets = middle - torch.randint(2**bits + 1, offsets.shape, generator=generator).double()
    pairs = register_of(torch.cat([scales, offsets], -1), float_type)
    is_bfloat16 = float_type == torch.bfloat16
    for shift in range(0, 16, bits):
        codes = words >> shift & 2**bits - 1
        values = minifloats(codes, bits) if kind == "floats" else codes - middle
        values = torch.tensor(IQ4_VALUES)[codes] if kind == "table" else values
        exact = (values + offsets) * scales if kind == "zero points" else values * scales + offsets
        field = run(ptx.field(shift, is_bfloat16, bits, kind), words[:, 0] | words[:, 1] << 16)
        actual = halves(run(ptx.scale(is_bfloat16, bits, kind), field, pairs), float_type)
        numbers = ~exact.isnan()  # no checkpoint holds FP8's NaN
        assert torch.equal(actual[numbers], exact.to(float_type).double()[numbers])


def test_the_compiler_can_hash_the_functions():
    """It refuses those that call into most Python modules, which the interpreter allows."""
    assert ptx.field.cache_key != ptx.scale.cache_key
