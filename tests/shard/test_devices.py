"""Choosing GPUs, against a stand-in for the driver."""

import ctypes
import os
import runpy
import weakref
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from shardline._cli import app, logs
from shardline._errors import CommandError
from shardline_shard import ops
from shardline_shard.common import gpus
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.rendezvous import gpu_id
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.runner import memory
from shardline_shard.serving import server


@pytest.fixture
def cards(monkeypatch):
    cards = [SimpleNamespace(name="NVIDIA H100", major=9, minor=0, uuid=uuid) for uuid in "ab"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    return cards


@pytest.mark.parametrize(
    ("kernels", "dtype", "expected"),
    [
        ("auto", "auto", ("cuda", "cuda:1")),
        ("auto", "float32", ("reference", "cuda:1")),
        ("reference", "auto", ("reference", "cuda:1")),
        ("cpu", "auto", ("cpu", "cpu")),
    ],
)
def test_with_two_gpus_the_fourth_shard_takes_the_second(
    cards, monkeypatch, kernels, dtype, expected
):
    current = []
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    name, device = ops.choose(kernels, dtype, 3)
    assert (name, str(device)) == expected
    assert current == ([] if kernels == "cpu" else [device])


def test_a_card_that_is_too_old_is_refused(cards):
    cards[1].name, cards[1].major, cards[1].minor = "Tesla T4", 7, 5
    assert ops.choose("auto", "auto", 0)[0] == "cuda"
    with pytest.raises(LoadError, match=r"capability 8\.0, and the Tesla T4 has 7\.5"):
        ops.choose("auto", "auto", 1)


@pytest.fixture
def driver(monkeypatch):
    """A driver with four GPUs, and a torch that is built for CUDA 13."""
    state = SimpleNamespace(status=0, version=13020, torch_cuda="13.0")

    def giving(value):
        return lambda pointer: setattr(pointer._obj, "value", value()) or 0

    library = SimpleNamespace(
        cuInit=lambda _: state.status,
        cuDeviceGetCount=giving(lambda: 4),
        cuDriverGetVersion=giving(lambda: state.version),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(runpy, "run_path", lambda _: {"cuda": state.torch_cuda})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return state


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 4),
        ({"status": 100}, 0),
        ({"torch_cuda": None, "version": 12040}, 0),
        ({"torch_cuda": "12.8", "version": 12040}, 4),
    ],
)
def test_the_launcher_counts_the_gpus_that_torch_could_use(driver, changes, expected):
    vars(driver).update(changes)
    assert gpus.visible_gpus() == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 12040}, r"supports CUDA 12\.4, .* CUDA 13; update the driver to 580 or later"),
        ({"status": 803}, r"failed to start \(CUDA error 803\)"),
    ],
)
def test_launcher_and_shard_refuse_an_unusable_driver_alike(driver, changes, message, monkeypatch):
    vars(driver).update(changes)
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    launcher = CliRunner().invoke(app, ["serve", "--model-id=/nonexistent"]).exception
    with pytest.raises(LoadError, match=message) as shard:
        ops.choose("auto", "auto", 0)
    assert isinstance(launcher, CommandError) and str(launcher) == str(shard.value)
    assert ops.choose("cpu", "auto", 0)[0] == "cpu"


def test_a_shard_never_takes_the_cpu_when_the_launcher_counted_gpus(driver):
    with pytest.raises(LoadError, match="torch cannot use it"):
        ops.choose("auto", "auto", 0)


def test_torchs_cuda_version_is_read_without_importing_it():
    assert gpus._torch_cuda_major() == int((torch.version.cuda or "0").partition(".")[0])


def test_a_gpu_is_known_by_its_uuid_and_nccls_host_id(cards, monkeypatch):
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    ids = [gpu_id(first), gpu_id(second)]
    assert gpu_id(first) == ids[0] and gpu_id(torch.device("cpu")) == ""
    monkeypatch.setenv("NCCL_HOSTID", "another")
    assert len({*ids, gpu_id(first)}) == 3


@pytest.mark.parametrize(
    ("host_share", "shards_per_gpu", "expected"),
    [((0, 2), None, 80), ((1, 3), None, 80), ((2, 3), None, 35), ((0, 4), 1, 80), ((0, 1), 3, 20)],
)
def test_each_shard_on_a_gpu_keeps_room_for_its_own_steps(
    cards, monkeypatch, host_share, shards_per_gpu, expected
):
    """On each of two GPUs 90 bytes are idle, and a shard needs 10 beside its cache."""
    runners = weakref.WeakSet()

    def dry_run(*_):
        runners.add(runner := torch.nn.Module())
        return [runner]

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80 if runners else 90, 100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(memory, "_dry_run", dry_run)
    monkeypatch.setattr(memory, "_MARGIN_BYTES", 0)
    on_gpu = SimpleNamespace(ops=ReferenceOps(torch.device("cuda:0")))
    model = SimpleNamespace(decoder=on_gpu, partition=SimpleNamespace(num_shards=1), tower=None)
    options = SimpleNamespace(
        local_rank=host_share[0], local_world_size=host_share[1], shards_per_gpu=shards_per_gpu,
        cuda_memory_fraction=1, slots=1,
    )  # fmt: skip
    assert server._measure_memory(model, None, options, 1).bytes == expected


def test_a_triton_cache_that_cannot_be_written_is_not_used(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    for name, kept in [("new/triton", True), ("file/triton", False)]:
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / name))
        ops._check_triton_cache()
        assert ("TRITON_CACHE_DIR" in os.environ) == kept == ("is ignored" not in caplog.text)
