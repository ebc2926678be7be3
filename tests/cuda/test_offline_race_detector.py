"""Faults planted in small kernels, which give the right result in the interpreter all the same."""

import os

import pytest
import torch
import triton
import triton.language as tl

from shardline_shard.ops.interface import Norm
from support.race_detector import KernelFault

pytestmark = [
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter"),
    pytest.mark.usefixtures("ops"),  # as in every test of a kernel, which turns on the race check
]


@triton.jit
def copy(source, to, READ: tl.constexpr, WRITE: tl.constexpr, SHIFT: tl.constexpr):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(to + at, tl.load(source + at + SHIFT, at < READ, 0), at < WRITE)


@triton.jit
def total(x, partials, arrived, out, ORDER: tl.constexpr):
    """Split-K's pattern: the last program to arrive adds up what all of them have stored."""
    program = tl.program_id(0)
    tl.store(partials + program, tl.sum(tl.load(x + program * 4 + tl.arange(0, 4))))
    if tl.atomic_add(arrived, 1, sem=ORDER) == 1:
        tl.store(out, tl.sum(tl.load(partials + tl.arange(0, 2))))


@triton.jit
def count(counter, HOW: tl.constexpr):
    if HOW == "atomic":
        tl.atomic_add(counter, 1, sem="relaxed")
    elif HOW == "bytes":
        tl.store(counter.to(tl.pointer_type(tl.int8)) + 3, 0, tl.program_id(0) == 0)
        tl.store(counter, 2, tl.program_id(0) == 1)
    else:
        tl.store(counter, 2)


def test_masked_lanes_and_a_programs_own_elements_are_no_fault():
    x = torch.arange(7.0)
    copy[(2,)](x, x, 7, 7, 0)
    assert x.tolist() == list(range(7))


@pytest.mark.parametrize(
    ("read", "write", "shift", "message"),
    [
        (8, 7, 0, r"load of program \(1, 0, 0\) is out of bounds, at byte 28 of `source`"),
        (7, 8, 0, "store .* out of bounds, at byte 28 of `to`"),
        (7, 7, -1, "load .* out of bounds, at byte -4 of `source`"),
    ],
)
def test_an_access_outside_a_view_is_caught_even_inside_its_storage(read, write, shift, message):
    memory = torch.zeros(64)
    with pytest.raises(KernelFault, match=message):
        copy[(2,)](memory[8:15], memory[32:39], read, write, shift)


@pytest.mark.parametrize(
    ("shift", "message"), [(1, "load .* with a store"), (-1, "store .* with a load")]
)
def test_reading_what_another_program_writes_is_a_race_in_either_order(shift, message):
    x = torch.zeros(10)
    with pytest.raises(KernelFault, match=message):
        copy[(2,)](x[1 + shift :], x[1:9], 8, 8, 0)


@pytest.mark.parametrize("how", ["words", "bytes"])
def test_two_programs_may_not_store_to_one_address(how):
    with pytest.raises(KernelFault, match=r"store .* races with a store"):
        count[(2,)](torch.zeros(1, dtype=torch.int32), how)


def test_atomics_may_share_an_address():
    count[(3,)](counter := torch.zeros(1, dtype=torch.int32), "atomic")
    assert counter == 3


def test_an_atomic_orders_other_accesses_only_if_it_releases_and_acquires():
    def run(order):
        x, arrived, out = torch.ones(8), torch.zeros(1, dtype=torch.int32), torch.zeros(1)
        total[(2,)](x, torch.zeros(2), arrived, out, order)
        return out

    assert run("acq_rel") == 8
    with pytest.raises(KernelFault, match=r"store .* races with a load .* `partials`"):
        run("relaxed")


def test_a_real_kernel_is_watched(ops):
    """With a weight that is one element short."""
    x, weight = torch.ones(2, 64, device=ops.device), torch.ones(128, device=ops.device)
    with pytest.raises(KernelFault, match="out of bounds"):
        ops.add_norm(x, None, Norm(weight[:63], None, 1e-5, False))
