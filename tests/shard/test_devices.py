"""Choosing GPUs, against a stand-in for the driver."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from shardline._launcher import gpus
from shardline_shard import ops


@pytest.mark.parametrize(
    ("kernels", "dtype", "expected"),
    [
        ("auto", "auto", ("cuda", "cuda:1")),
        ("auto", "float32", ("reference", "cuda:1")),
        ("reference", "auto", ("reference", "cuda:1")),
        ("cpu", "auto", ("cpu", "cpu")),
    ],
)
def test_with_two_gpus_the_fourth_shard_takes_the_second(monkeypatch, kernels, dtype, expected):
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    name, device = ops.choose(kernels, dtype, 3)
    assert (name, str(device)) == expected
    assert current == ([] if kernels == "cpu" else [device])


@pytest.mark.parametrize(
    ("status", "torch_version", "expected"),
    [(0, "2.13.0", 4), (100, "2.13.0", 0), (0, "2.13.0+cpu", 0)],
)
def test_the_launcher_counts_the_gpus_that_torch_could_use(
    monkeypatch, status, torch_version, expected
):
    def count(pointer):
        pointer._obj.value = 4
        return 0

    driver = SimpleNamespace(cuInit=lambda _: status, cuDeviceGetCount=count)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    monkeypatch.setattr(gpus, "version", lambda _: torch_version)
    assert gpus.visible_gpus() == expected
