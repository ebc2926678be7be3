"""Makes Triton's interpreter sum a dot as tensor cores do: 16 inputs at a time, in order.

numpy's own matmul rounds a row by its place in the tile, which would hide whether a kernel's result
depends on the batch.
"""

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def dot_in_order(original):
    def create_dot(self, a, b, d, *options):
        if a.data.dtype.kind != "f":
            return original(self, a, b, d, *options)
        left = a.data.astype(np.float64).reshape(len(a.data), -1, 16).transpose(1, 0, 2)
        total = d.data
        for term in left @ b.data.astype(np.float64).reshape(len(left), 16, -1):
            total = (total + term).astype(d.data.dtype)
        return TensorHandle(total, d.dtype.scalar)

    return create_dot


def install(monkeypatch):
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", dot_in_order(InterpreterBuilder.create_dot)
    )
