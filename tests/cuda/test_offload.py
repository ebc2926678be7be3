"""KV offload on the `cuda` back end: on a GPU, or else on a simulated one."""

import gc
import threading

import pytest
import torch

from shardline_proto import offload_pb2
from shardline_shard.models.loader import load
from support import families
from support.tiers import Driver, block_list, check_generation, check_round_trip, new_tiers

HOST = 2 * 10**6


@pytest.fixture(autouse=True)
def on_a_gpu(request):
    if not torch.cuda.is_available():
        request.getfixturevalue("simulated")


@pytest.mark.quick(name=["qwen3_5"])
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "deepseek_v3", "qwen3_5", "nemotron_h"])
def test_every_kind_of_cache_comes_back(tmp_path, name):
    families.write(name, path := tmp_path / "model")
    for kv_cache_dtype in "auto", "int8":
        model = load(path, kv_cache_dtype=kv_cache_dtype)
        assert model.decoder.ops.device.type == "cuda"
        check_round_trip(model, path, host=HOST)
        check_round_trip(model, path, folder=tmp_path)


@pytest.mark.quick(kernels=["reference"])
@pytest.mark.parametrize("kernels", ["cuda", "reference"])
def test_steps_and_their_graphs_go_on_from_restored_blocks(llama, tmp_path, kernels):
    check_generation(load(llama, kernels=kernels), llama, folder=tmp_path)


def test_the_steps_thread_never_waits_and_no_other_gpu_is_opened(simulated, llama, tmp_path):
    model = load(llama, device_index=1)
    driver = Driver(model, new_tiers(model, llama, HOST, tmp_path))
    saved, waiters = driver.kv(range(30)), set()
    finish = simulated.gpus[1].finish_transfers
    simulated.gpus[1].finish_transfers = lambda *args: (
        waiters.add(threading.current_thread()) or finish(*args)
    )
    id = driver.start_restore(range(30), range(30, 60), saves=block_list(range(30), range(30)))
    assert driver.wait(id) == [1] * 30
    assert waiters and threading.current_thread() not in waiters
    assert driver.kv(range(30, 60)) == saved and simulated.contexts == [1]


def test_what_was_still_queued_when_the_session_broke_is_not_kept(llama, tmp_path, monkeypatch):
    """Aborted collectives let the queued steps run on, with wrong sums."""
    model = load(llama)
    driver = Driver(model, tiers := new_tiers(model, llama, HOST, tmp_path))
    driver.save([0])
    steps_end, synchronize = threading.Event(), torch.cuda.Event.synchronize
    monkeypatch.setattr(
        torch.cuda.Event, "synchronize", lambda event: steps_end.wait() and synchronize(event)
    )
    driver.transfers.apply(offload_pb2.Transfers(saves=block_list([1], [1])))
    driver.transfers.abort()
    steps_end.set()
    (successor := Driver(model, tiers)).save([2])
    assert successor.find([0, 1, 2]) == [1, 0, 1] and len(list(tmp_path.rglob("*.kv"))) == 2


def test_a_closed_session_holds_no_memory_of_the_gpu(llama):
    model = load(llama)
    tiers = new_tiers(model, llama, HOST)
    gc.collect()
    before = torch.cuda.memory_allocated()
    driver = Driver(model, tiers)
    driver.save([0])
    assert driver.restore([0], [1]) == [1]
    driver.transfers.close()
    driver.caches = None
    gc.collect()
    assert torch.cuda.memory_allocated() == before
