"""A pytest plugin that watches every load and store of a kernel in Triton's interpreter.

The interpreter runs a launch's programs one after another, on host memory. So it computes the
right result for a kernel that a GPU would get wrong in one of two ways:

- An access lies outside all the tensors that the launch was given.
- One program writes an address that another reads or writes. That is allowed between atomics, and
  after an atomic of the first program has released what an atomic of the second then acquires.

Bounds are checked in all of tests/cuda. Races are checked in the tests of single kernels, which
take the `ops` fixture. In a whole step, padding rows all write to the spare block on purpose.
It cannot see a race between the warps of one program, or an overrun into another argument.
"""

import bisect
import os
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves


class KernelFault(BaseException):
    """Not an Exception, which the interpreter would wrap, and a fallback to torch would hide."""


class Access(NamedTuple):
    program: tuple[int, int, int]
    kind: str  # "load", "store" or "atomic"
    addresses: np.ndarray
    width: int  # the bytes at each address
    spans: tuple[int, ...]  # the indices of the launch's spans that it touches
    order: str = ""  # an atomic's memory order, such as ACQUIRE_RELEASE


class Shadow:
    """The accesses of one launch."""

    def __init__(self, kernel, arguments, races):
        self._kernel, self._races, self._accesses = kernel, races, []
        self._extents = sorted(
            (x.data_ptr(), x.data_ptr() + _extent(x), name)
            for name, value in arguments.items()
            for x in tree_leaves(getattr(value, "base", value))  # a descriptor has a base
            if isinstance(x, torch.Tensor) and x.numel()
        )
        # A span is the memory of one tensor, or of several that overlap.
        self._starts, self._ends = [], []
        for start, end, _ in self._extents:
            if self._ends and start < self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)

    def record(self, program, kind, pointers, mask=None, order=""):
        addresses = pointers.data
        if mask is not None:
            addresses, active = np.broadcast_arrays(addresses, mask.data)
            addresses = addresses[active.astype(bool, copy=False)]
        if not addresses.size:
            return
        addresses = addresses.ravel().view(np.int64)
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        span = bisect.bisect_right(self._starts, addresses.min()) - 1
        if span >= 0 and addresses.max() + width <= self._ends[span]:
            spans = (span,)
        else:
            each = np.searchsorted(self._starts, addresses, "right") - 1
            outside = (each < 0) | (addresses + width > np.array(self._ends)[each])
            if outside.any():
                where = self._describe(addresses[outside][0])
                raise KernelFault(f"{self._kernel}: a {kind} of program {program} is {where}")
            spans = tuple(np.unique(each))
        if self._races:
            self._accesses.append(Access(program, kind, addresses, width, spans, order))

    def check_races(self):
        accesses = self._accesses
        written = {span for access in accesses if access.kind != "load" for span in access.spans}
        accesses = [access for access in accesses if not written.isdisjoint(access.spans)]
        if len({access.program for access in accesses}) < 2:
            return
        atomics = defaultdict(list)
        for time, access in enumerate(accesses):
            if access.kind == "atomic":
                atomics[access.program].append((time, access))
        for early, late, address in _shared_addresses(accesses):
            first, second = accesses[early], accesses[late]
            if first.kind == second.kind == "atomic":
                continue
            releases = [a for t, a in atomics[first.program] if t >= early and "RELEASE" in a.order]
            acquires = [a for t, a in atomics[second.program] if t <= late and "ACQUIRE" in a.order]
            if not any(np.isin(a.addresses, b.addresses).any() for a in releases for b in acquires):
                raise KernelFault(
                    f"{self._kernel}: a {first.kind} of program {first.program} races with a "
                    f"{second.kind} of program {second.program}, {self._describe(address)}"
                )

    def _describe(self, address):
        start, end, name = min(self._extents, key=lambda e: max(e[0] - address, address + 1 - e[1]))
        inside = "" if start <= address < end else "out of bounds, "
        return f"{inside}at byte {address - start} of `{name}`, which has {end - start}"


def _extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size()


def _shared_addresses(accesses):
    """Gives (earlier index, later index, address) for two programs' accesses, one of them a write.

    Each access is paired with the write before it and the write after it at the same address.
    """
    unit = min(access.width for access in accesses)
    parts = [(a.addresses[:, None] + np.arange(0, a.width, unit)).ravel() for a in accesses]
    addresses = np.concatenate(parts)
    indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    by_address = np.argsort(addresses, kind="stable")
    addresses, indices = addresses[by_address], indices[by_address]
    programs = np.unique([a.program for a in accesses], axis=0, return_inverse=True)[1].ravel()
    writes = np.flatnonzero(np.array([a.kind != "load" for a in accesses])[indices])

    pairs, everything = {}, np.arange(len(addresses))
    for side, step in (("left", -1), ("right", 0)):
        nearest = writes.take(np.searchsorted(writes, everything, side) + step, mode="clip")
        ours, theirs = indices, indices[nearest]
        shared = (addresses == addresses[nearest]) & (programs[ours] != programs[theirs])
        early, late = np.minimum(ours, theirs)[shared], np.maximum(ours, theirs)[shared]
        at = np.unique(early * len(accesses) + late, return_index=True)[1]
        pairs.update(zip(zip(early[at], late[at], strict=True), addresses[shared][at], strict=True))
    return [(*pair, address) for pair, address in pairs.items()]


def install(patch, races):
    """`patch` works as setattr does."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launch, shadow = GridExecutor.__call__, None

    def watched_launch(executor, *args, **options):
        nonlocal shadow
        arguments = dict(zip(executor.arg_names, args, strict=False)) | options
        shadow = Shadow(executor.fn.__name__, arguments, races)
        launch(executor, *args, **options)
        shadow.check_races()

    def watch(method, describe):
        original = getattr(InterpreterBuilder, method)

        def watched(builder, *args, **options):
            shadow.record(builder.grid_idx, *describe(*args))
            return original(builder, *args, **options)

        patch(InterpreterBuilder, method, watched)

    patch(GridExecutor, "__call__", watched_launch)
    watch("create_masked_load", lambda pointers, mask, *_: ("load", pointers, mask))
    watch("create_masked_store", lambda pointers, _, mask, *__: ("store", pointers, mask))
    watch("create_atomic_rmw", lambda _, at, __, mask, order, ___: ("atomic", at, mask, order.name))
    watch("create_atomic_cas", lambda at, _, __, order, ___: ("atomic", at, None, order.name))


@pytest.fixture(autouse=True)
def watch_kernels(request, monkeypatch):
    if request.path.parent.name == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        install(monkeypatch.setattr, races="ops" in request.fixturenames)
