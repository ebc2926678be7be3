"""Blocks that leave the device come back with the same bytes, and only where they belong."""

import dataclasses
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from shardline_proto import offload_pb2
from shardline_proto import shard_pb2 as pb
from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loader import load
from shardline_shard.offload import identity, speed
from shardline_shard.offload.disk import DiskTier
from shardline_shard.offload.host import HostTier, stored_bytes
from shardline_shard.offload.tiers import OffloadSettings
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.serving.session import Session
from support import adapters, families, models
from support.shards import INSTRUCTION_SETS
from support.tiers import Driver, block_list, check_generation, check_round_trip, new_tiers

HOST = 2 * 10**6


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folders = {}

    def write(name):
        if name not in folders:
            families.write(name, folders.setdefault(name, tmp_path_factory.mktemp(name)))
        return folders[name]

    return write


def room_for(model, blocks):
    return blocks * stored_bytes(model.layout.kv_block_bytes)


# Sliding windows, bundled narrow layers, a latent cache, and three kinds of state.
@pytest.mark.quick(name=["gemma4", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize(
    "name", ["gemma3", "gemma4", "deepseek_v3", "lfm2", "qwen3_5", "nemotron_h"]
)
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_every_kind_of_cache_comes_back(family, tmp_path, name, kernels):
    model = load(path := family(name), kernels=kernels)
    check_round_trip(model, path, host=HOST)
    check_round_trip(model, path, folder=tmp_path)
    check_generation(model, path, host=HOST)


@pytest.mark.parametrize("kv_cache_dtype", ["int8", "int4", "fp8_e4m3fn"])
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_quantized_cache_comes_back_with_its_scales(tiny, kernels, kv_cache_dtype):
    model = load(tiny, kernels=kernels, kv_cache_dtype=kv_cache_dtype)
    check_round_trip(model, tiny, host=HOST)
    check_generation(model, tiny, host=HOST)


def test_the_caches_of_an_xloras_scaling_pass_come_back(tiny, model, tmp_path):
    adapters.xlora(tiny, tmp_path / "xlora")
    check_generation(model, tiny, [tmp_path / "xlora"], host=HOST)


def test_a_session_saves_after_earlier_steps_and_before_the_one_that_carries_the_save(tiny, model):
    def step(tokens, block, start=0, **fields):
        sequence = pb.NewSequence(tokens=tokens, prompt_length=len(tokens), sampling=GREEDY)
        updates, chunk = [0, 0, 0, block, 0, 0, 1, 3], [0, start, len(tokens) - start, 1]
        return pb.Step(new_sequences=[sequence], block_updates=updates, chunks=chunk, **fields)

    config = pb.Allocate(
        blocks=4, slots=1, max_sequence_tokens=32, max_step_tokens=32, vocab_size=300
    )
    commands, prompt = SimpleQueue(), list(range(5, 25))
    tiers = new_tiers(model, tiny, HOST)
    session = Session(model, None, config, TensorParallelGroup(), iter(commands.get, None), tiers)
    session.replies.get()

    def logprobs(step):
        commands.put(pb.Command(step=step))
        return session.replies.get()().logprobs

    with ThreadPoolExecutor(1) as grpc_thread:
        restored = grpc_thread.submit(session.await_restore, offload_pb2.RestoreId(id=7))
        computed = logprobs(step(prompt, 0))
        logprobs(step(prompt[::-1], 0, transfers={"saves": block_list(["a"], [0])}))
        assert logprobs(step(prompt, 0, start=16)) != computed
        assert session.find_blocks(block_list(["a", "b"])).tiers == bytes([1, 0])
        restore = {"id": 7, "blocks": block_list(["a", "b"], [1, 2])}
        commands.put(pb.Command(transfers={"restores": [restore]}))
        assert restored.result().restored == bytes([1, 0])
        assert logprobs(step(prompt, 1, start=16)) == computed

        never_sent = grpc_thread.submit(session.await_restore, offload_pb2.RestoreId(id=8))
        commands.put(None)
        assert never_sent.result().restored == b""
    session.close()


def test_a_restore_sees_the_saves_of_its_own_message(tiny, model, tmp_path):
    driver = Driver(model, new_tiers(model, tiny, folder=tmp_path))
    saved = driver.kv([0, 1])
    id = driver.start_restore(["a", "b"], [1, 0], saves=block_list(["a", "b"], [0, 1]))
    assert driver.wait(id) == [1, 1] and driver.kv([1, 0]) == saved


def test_the_host_tier_keeps_the_recently_used_and_a_prefix_longer_than_its_tail(tiny, model):
    driver = Driver(model, new_tiers(model, tiny, room_for(model, 6)))
    driver.save(range(8))
    assert driver.find(range(8)) == [1] * 6 + [0] * 2
    driver.save([10, 11])
    assert driver.find([*range(6), 10, 11]) == [1, 1, 1, 1, 0, 0, 1, 1]
    driver.save([0, 1])
    driver.restore([2], [30])
    driver.save([20, 21])
    assert driver.find([0, 1, 2, 3, 10, 11]) == [1, 1, 1, 0, 1, 0]


def test_the_host_tier_never_shares_or_loses_a_page():
    """Blocks and states of several pages come and go at random, while some are held."""
    tier, chance, held = HostTier(4000, 20 * 4096, 0, 0, pinned=False), random.Random(0), []
    for _ in range(3000):
        number = chance.randrange(40)
        key, size = bytes([number]), 4000 if number % 4 else 15000
        if not (entry := tier.hold(key, size)) and (entry := tier.reserve(key, size)):
            for page in tier.arrays(entry, size):
                page.fill(number)
            entry = tier.publish(entry)
        held += [entry] if entry else []
        while len(held) > chance.randrange(30):
            entry = held.pop(chance.randrange(len(held)))
            assert all((page == entry.key[0]).all() for page in tier.arrays(entry, entry.size))
            tier.release([entry])
    tier.release(held)
    assert tier.reserve(b"too large", 21 * 4000 + 4096) is None
    assert len(set(tier.reserve(b"all of it", 20 * 4096 - 16).pages)) == 20


def test_a_cancelled_restore_writes_nothing_and_waits_for_no_disk(
    tiny, model, tmp_path, monkeypatch
):
    driver = Driver(model, new_tiers(model, tiny, folder=tmp_path))
    driver.save([0])
    before, read = driver.kv([5]), DiskTier.read
    is_reading, disk_wakes = threading.Event(), threading.Event()
    monkeypatch.setattr(
        DiskTier, "read", lambda *args: is_reading.set() or (disk_wakes.wait() and read(*args))
    )
    id = driver.start_restore([0], [5])
    is_reading.wait()
    driver.transfers.apply(offload_pb2.Transfers(cancels=[id, 99]))
    assert driver.wait(id) == [0] and driver.wait(99) == []
    disk_wakes.set()
    driver.tiers.disk_readers.shutdown()
    assert driver.kv([5]) == before


def test_all_that_changes_the_bits_changes_the_key(tiny, model, tmp_path, monkeypatch):
    Driver(model, new_tiers(model, tiny, folder=tmp_path)).save([0])

    def is_found(model=model, path=tiny, **config):
        return Driver(model, new_tiers(model, path, folder=tmp_path), **config).find([0]) == [2]

    assert is_found(load(tiny, threads=2), max_sequence_tokens=128, session="another")
    other = models.llama(tmp_path / "other", rms_norm_eps=0.01)
    assert not is_found(load(other), other)
    for options in (
        {"rope_factor": 2.0}, {"quantize": "int8"}, {"dtype": "bfloat16"}, {"kernels": "reference"},
    ):  # fmt: skip
        assert not is_found(load(tiny, **options)), options
    ops = model.decoder.ops
    for owner, name, value in (
        (ops, "name", f"cpu/not {INSTRUCTION_SETS[0]}"),
        (ops, "fallbacks", {"norm"}),
        (ops, "kernel_choices", {"96x96": "another"}),
        (identity, "digest_of_code", lambda: b"the next release"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert not is_found(), name


def test_a_shard_of_a_replica_is_keyed_by_its_rank_peers_and_collectives(tiny, tmp_path):
    ranks = [load(tiny, rank=rank, proportions=(1, 1)) for rank in range(2)]
    tiers = [new_tiers(model, tiny, folder=tmp_path) for model in ranks]
    config = {"reduce_dtype": "float32", "replica_kernels": ["cpu/avx2"] * 2}
    Driver(ranks[0], tiers[0], **config).save([0])

    def find(rank=0, **changes):
        return Driver(ranks[rank], tiers[rank], **config | changes).find([0])

    assert find() == [2]
    assert find(1) == find(reduce_dtype="bfloat16") == find(nccl=True) == [0]
    assert find(replica_kernels=["cpu/avx2", "cpu/avx512"]) == [0]


def test_longropes_blocks_are_keyed_by_the_frequencies_that_the_context_chose(tmp_path):
    families.write("phi3", tmp_path, original_max_position_embeddings=64)
    model = load(tmp_path)
    tiers = new_tiers(model, tmp_path, HOST)
    Driver(model, tiers, max_sequence_tokens=64).save([0])
    found = [Driver(model, tiers, max_sequence_tokens=n).find([0]) for n in (32, 65)]
    assert found == [[1], [0]]


def test_settings_that_cannot_work_are_refused(tmp_path, monkeypatch):
    assert OffloadSettings.of(0, None, 20) is OffloadSettings.of(0, tmp_path, 0) is None
    monkeypatch.setattr(machine, "free_memory", lambda: 8 * 10**9)
    settings = OffloadSettings.of(5, tmp_path, 20)
    settings.check()
    with pytest.raises(LoadError, match=r"--kv-offload-gb .* 5 GB .* each of 2 shards, and 8.0 GB"):
        settings.check(2)
    (file := tmp_path / "file").touch()
    with pytest.raises(LoadError, match="--kv-offload-dir must be a folder"):
        dataclasses.replace(settings, folder=file).check()


def test_a_measured_speed_replaces_the_estimate_and_then_fades(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(speed, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    disk = speed.Speed(500e6)
    disk.add(10**9, 100.0)
    assert disk.bytes_per_second == pytest.approx(10e6, rel=0.05)
    now[0] += 600
    assert disk.bytes_per_second == pytest.approx(500e6, rel=0.05)
