"""Refuses torch computations inside a forward pass that is being recorded.

A recording holds only the calls to `CpuOps`. Any other computation would run once, on whatever the
buffers held at recording time, and every replay would silently go without it.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode


class UnrecordedCallError(RuntimeError):
    """A forward pass made a torch call that its replays would not repeat."""


class TorchGuard(TorchDispatchMode):
    """While active, lets this thread take views of tensors, and raises on any other operator.

    Reading a shape, a stride or a dtype is not an operator, so it stays allowed.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # By default torch hides the handler from its compiler, which takes seconds to import.
        return False

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func.is_view:
            result = func(*args, **(kwargs or {}))
            # `to`, `reshape` and `contiguous` are declared as views, but copy when they must.
            views = [result] if isinstance(result, Tensor) else result
            if all(_address(view) == _address(args[0]) for view in views):
                return result
        raise UnrecordedCallError(
            f"{func} was called inside a recorded forward pass, where it would run once and never "
            "on replay. Use a method of Ops, or compute the tensor before record()."
        )


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
