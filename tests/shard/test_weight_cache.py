"""The disk cache of weights that were quantized while loading."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from shardline_shard.common.errors import LoadError
from shardline_shard.layers import quantizing
from shardline_shard.models import calibration, loading
from shardline_shard.weights import cache
from shardline_shard.weights.cache import CacheSettings
from support import families, models
from support.shards import Shards

PROMPT = list(range(2, 30))


@pytest.fixture
def start(tmp_path, tiny, monkeypatch):
    """Gives a function that loads a model, and returns its reply and the work that it did."""
    work = []

    def counted(module, name):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: work.append(name) or original(*args))

    counted(quantizing, "quantize_rotated")
    counted(quantizing, "quantize_groups")
    counted(quantizing, "quantize_q6_k")
    counted(calibration, "_run_block")

    def run(model=tiny, shards=1, quantize="int4", folder=tmp_path / "cache", gigabytes=1):
        work.clear()
        settings = CacheSettings.of(folder, gigabytes)
        loaded = Shards(model, "cpu", shards, quantize=quantize, weight_cache=settings)
        return loaded.generate(PROMPT, 3), list(work)

    return run


@pytest.mark.parametrize(("family", "shards"), [("mixtral", 2), ("gpt_oss", 1), ("phi3", 1)])
def test_a_second_start_quantizes_nothing_and_gives_the_same_bits(start, tmp_path, family, shards):
    (model := tmp_path / "model").mkdir()
    families.write(family, model)
    uncached, work = start(model, shards, gigabytes=0)
    assert work and not (tmp_path / "cache").exists()
    assert start(model, shards)[0] == uncached
    assert start(model, shards) == (uncached, [])
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0


def test_other_weights_settings_or_code_are_not_served_from_it(start, tmp_path, tiny, monkeypatch):
    model = shutil.copytree(tiny, tmp_path / "model")
    first, all_work = start(model)
    assert start(model, quantize="int8")[1] == ["quantize_groups"] * 16
    families.rewrite(model, lambda name, x: {name: -x if "down_proj" in name else x})
    changed, work = start(model)
    assert changed != first and work == all_work
    monkeypatch.setattr(cache, "digest_of_code", lambda: b"the next release")
    assert start(model) == (changed, all_work)


def test_nothing_is_saved_from_a_checkpoint_that_changed_after_it_was_hashed(
    start, tmp_path, tiny, monkeypatch
):
    model, scan = shutil.copytree(tiny, tmp_path / "model"), loading.scan

    def scan_then_overwrite(*args):
        digest = scan(*args)
        with (model / "model.safetensors").open("r+b") as file:
            file.seek(-20_000, os.SEEK_END)
            file.write(bytes(10_000))
        return digest

    monkeypatch.setattr(loading, "scan", scan_then_overwrite)
    with pytest.raises(LoadError, match="changed"):
        start(model)
    assert not list(tmp_path.glob("cache/*/*"))


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "missing", "swapped"])
def test_a_damaged_file_is_rebuilt(start, tmp_path, damage):
    reply, _ = start()
    file, other, *_ = sorted(tmp_path.glob("cache/*/*"))
    data = file.read_bytes()
    flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    contents = {"flipped": flipped, "cut": data[:-1], "swapped": other.read_bytes()}
    file.write_bytes(contents.get(damage, b""))
    if damage == "missing":
        file.unlink()
    again, work = start()
    assert again == reply and sum(name.startswith("quantize") for name in work) == 1
    assert file.read_bytes() == data


def test_a_full_or_unwritable_disk_only_costs_time(start, tmp_path, monkeypatch, caplog):
    reply, _ = start(gigabytes=0)
    (tmp_path / "file").touch()
    assert start(folder=tmp_path / "file/cache")[0] == reply
    original = Path.open

    def full(path, mode="r", *args, **options):
        if mode == "wb":
            original(path, mode).close()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", full)
    assert start()[0] == reply and not list(tmp_path.glob("cache/*/*"))
    assert caplog.text.count("are not being saved") == 2 and "No space left" in caplog.text


def test_the_entry_used_longest_ago_makes_room_and_other_files_stay(start, tmp_path, caplog):
    a, b, c = (models.llama(tmp_path / name, rms_norm_eps=ord(name) * 1e-7) for name in "abc")
    start(a)
    (entry,) = (tmp_path / "cache").iterdir()
    size = int(entry.name.split("-")[1])
    assert sum(file.stat().st_size for file in entry.iterdir()) <= size
    (foreign := tmp_path / "cache/notes").mkdir()

    def is_cached(model, entries=2.5):
        return not start(model, gigabytes=entries * size / 1e9)[1]

    assert [is_cached(m) for m in (b, a, c, a, b)] == [False, True, False, True, False]
    assert not is_cached(c, entries=0.5) and "it needs --weight-cache-gb" in caplog.text
    assert foreign.exists() and len(list(entry.parent.iterdir())) == 3
