"""Triton's interpreter stores bfloat16 as integers, and would add and multiply those.

Here each operation widens to float32, computes, and rounds to nearest even, as a GPU does.
"""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle


def install(patch):
    for name in ("binary_op", "ternary_op", "unary_op", "create_fma", "create_dot"):
        patch(InterpreterBuilder, name, _in_float32(getattr(InterpreterBuilder, name)))
    for name in ("cast_impl", "create_fp_to_fp"):
        patch(InterpreterBuilder, name, _cast_through_float32(getattr(InterpreterBuilder, name)))
    patch(InterpreterBuilder, "get_bf16", lambda builder, value: _round(builder.get_fp32(value)))
    patch(ReduceOps, "sum", _sum_in_float32(ReduceOps.sum))


def _is_bfloat16(x):
    # The interpreter labels a comparison's booleans with the type of its operands.
    return isinstance(x, TensorHandle) and x.data.dtype == np.uint16 and x.dtype.scalar.is_bf16()


def _widen(x):
    if not _is_bfloat16(x):
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round(x):
    values = np.asarray(x.data, np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _in_float32(operation):
    def run(builder, *args):
        if not any(map(_is_bfloat16, args)):
            return operation(builder, *args)
        result = operation(builder, *map(_widen, args))
        last_operand = [x for x in args if isinstance(x, TensorHandle)][-1]  # or the accumulator
        is_number = result.data.dtype != bool
        return _round(result) if is_number and _is_bfloat16(last_operand) else result

    return run


def _cast_through_float32(cast):
    def run(builder, x, to, *rounding):
        if not to.scalar.is_bf16():
            return cast(builder, _widen(x), to, *rounding)
        if x.data.dtype == np.float32:
            return _round(x)
        return _round(cast(builder, _widen(x), tl.float32, *rounding))

    return run


def _sum_in_float32(total):
    def run(ops, x):
        if not _is_bfloat16(x.handle):
            return total(ops, x)
        wide = total(ops, ops.to_tensor(_widen(x.handle).data, tl.float32))
        shape = [int(size) for size in wide.shape]
        return tl.tensor(
            _round(wide.handle), tl.block_type(tl.bfloat16, shape) if shape else tl.bfloat16
        )

    return run
