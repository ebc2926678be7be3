"""Assembly that dequantizes two neighbouring weights at once, in under four instructions.

It converts nothing: a code's bits are placed in a 16-bit float, and multiply-adds correct it.
Ampere has no other arithmetic on pairs of bfloat16. The compiler shares whatever depends on the
scale alone among the weights of a group. IQ4's codes are looked up instead, which takes seven.
"""

import struct

import triton

from shardline_shard.weights.types import IQ4_VALUES

# For float16 and then bfloat16: the low bytes of IQ4's values as four words, and the high bytes.
_IQ4_TABLES = [
    [struct.unpack("<4I", floats[byte::size]) for byte in (size - 2, size - 1)]
    for floats, size in (
        (struct.pack("<16e", *IQ4_VALUES), 2),
        (struct.pack("<16f", *IQ4_VALUES), 4),
    )
]


@triton.constexpr_function
def field(shift: int, bfloat16: bool, bits: int, codes: str) -> str:
    """From two words in $1, gives the values of one field's codes, plus `_excess`."""
    mantissa, bias = (7, 127) if bfloat16 else (10, 15)
    base = bias + mantissa << mantissa  # in this float's mantissa, a code reads as base + code
    lines = [f"shr.b32 v, $1, {shift}"]
    if codes == "table":
        lines = _look_up(shift, bfloat16)
    elif codes == "floats":
        code_mantissa, code_bias = (1, 1) if bits == 4 else (3, 7)
        up = mantissa - code_mantissa
        lines = [
            f"shl.b32 a, $1, {16 - bits - shift}",
            f"{'shl' if up > shift else 'shr'}.b32 v, $1, {abs(up - shift)}",
            f"and.b32 v, v, {_twice((1 << bits - 1) - 1 << up)}",
            f"lop3.b32 v, a, {_twice(0x8000)}, v, 0xea",  # a & sign | v
            f"mov.b32 a, {_twice(2 * bias - code_bias << mantissa)}",  # makes up for the biases
            "mov.b32 b, 0",
            "fma $0, v, a, b",
        ]
    elif bits <= mantissa:
        lines += [f"lop3.b32 $0, v, {_twice((1 << bits) - 1)}, {_twice(base)}, 0xea"]
    else:  # the top bit does not fit, so it chooses between subtracting 128 and 256
        lines += [
            f"lop3.b32 b, v, {_twice(0x80)}, {_twice(0x8080 | base)}, 0x6a",  # v & top ^ -256
            f"lop3.b32 v, v, {_twice(0x7F)}, {_twice(base)}, 0xea",
            "fma $0, v, one, b",
        ]
    return str(_assemble(lines, bfloat16))


@triton.constexpr_function
def _look_up(shift: int, bfloat16: bool) -> list[str]:
    """Finds the low and the high bytes of four codes' floats: this field's, and its neighbour's.

    The compiler shares all but the last line between the two fields. `prmt` picks from only eight
    bytes, so both halves of the table are read, and a code's top bit chooses between them.
    """
    lines = [
        f"prmt.b32 v, $1, 0, {0x31 if shift >= 8 else 0x20}",
        "shr.b32 c, v, 1",
        "lop3.b32 c, c, 0x4444, 0x3210, 0xea",  # c & 0x4444 | 0x3210
        "and.b32 v, v, 0x7777",
    ]
    for target, words in zip("ab", _IQ4_TABLES[bfloat16], strict=True):
        lines += [
            f"prmt.b32 {target}, {words[0]:#x}, {words[1]:#x}, v",
            f"prmt.b32 d, {words[2]:#x}, {words[3]:#x}, v",
            f"prmt.b32 {target}, {target}, d, c",
        ]
    return [*lines, f"prmt.b32 $0, a, b, {0x7351 if shift % 8 else 0x6240}"]


@triton.constexpr_function
def scale(bfloat16: bool, bits: int, codes: str) -> str:
    """From the result of `field` in $1, and a scale and an offset in $2, gives the weights."""
    lines = ["prmt.b32 a, $2, 0, 0x1010", "prmt.b32 b, $2, 0, 0x3232", "mov.b32 v, $1"]
    excess = _excess(bfloat16, bits, codes)
    lines += [f"mov.b32 c, {_twice(0x8000 | excess)}"]
    if codes == "zero points":
        lines += ["fma b, b, one, c", "fma v, v, one, b", "mov.b32 b, 0"]
    elif excess:
        lines += ["fma v, v, one, c"]
    return str(_assemble([*lines, "fma $0, v, a, b"], bfloat16))


@triton.constexpr_function
def _excess(bfloat16: bool, bits: int, codes: str) -> int:
    """The bits of the float that `field` gives for the middle code."""
    if codes in ("floats", "table") or (bfloat16 and bits == 8):
        return 0
    return (0x4300 if bfloat16 else 0x6400) | 1 << bits - 1


@triton.constexpr_function
def _twice(half: int) -> str:
    return hex(half * 0x10001)


@triton.constexpr_function
def _assemble(lines: list[str], bfloat16: bool) -> str:
    one, kind = (0x3F80, "bf16x2") if bfloat16 else (0x3C00, "f16x2")
    body = "; ".join([f"mov.b32 one, {_twice(one)}", *lines]).replace("fma ", f"fma.rn.{kind} ")
    return f"{{ .reg .b32 v, a, b, c, d, one; {body}; }}"
