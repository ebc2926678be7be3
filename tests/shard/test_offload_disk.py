"""The disk tier: its limit, its privacy, and that whatever happens to it only costs time."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from shardline_proto import offload_pb2
from shardline_shard.models.loader import load
from shardline_shard.offload import disk
from shardline_shard.offload import tiers as tiers_module
from shardline_shard.offload.folder import Folder
from shardline_shard.offload.host import stored_bytes
from support.tiers import Driver, block_list, new_tiers

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away, or mount")


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny)


@pytest.fixture
def start(tiny, model, tmp_path, monkeypatch):
    """Each call is as if a new process started on the folder."""
    monkeypatch.setattr(disk, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(disk, "_LOOKUP_SECONDS", 60)  # other tests may keep the disk busy

    def start(folder=tmp_path / "kv", blocks=1000, host=0):
        limit = 8192 + blocks * (stored_bytes(model.layout.kv_block_bytes) + 256)
        return Driver(model, new_tiers(model, tiny, host, folder, limit))

    return start


@pytest.fixture
def private(tmp_path):
    return tmp_path / "kv" / f"shardline-kv-{os.geteuid()}"


def entries(folder):
    """The latest used first, which is the order of one list of saves."""
    return sorted(folder.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def test_entries_outlive_the_process_and_are_private(start, private):
    first = start()
    first.save(range(40))
    second = start(host=10**6)
    assert second.find([*range(40), 50]) == [2] * 40 + [0]
    assert second.restore([*range(40), 50], range(10, 51)) == [1] * 40 + [0]
    assert second.kv(range(10, 50)) == first.kv(range(40))
    assert second.find([0]) == [1]
    assert {path.stat().st_mode & 0o777 for path in (private, private.parent)} == {0o700}
    assert {path.stat().st_mode & 0o777 for path in private.iterdir()} == {0o600}


def test_a_file_system_without_direct_io_works_too(start, monkeypatch, caplog):
    def refuse(file, command, flags):
        if flags:
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(disk.fcntl, "fcntl", refuse)
    (first := start()).save([0])
    assert (second := start()).restore([0], [1]) == [1]
    assert second.kv([1]) == first.kv([0]) and not caplog.records


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def replace(path, make):
    path.rename(moved := path.with_name("moved"))
    make(path, moved)


DAMAGE = {
    "first bit": lambda path, _: flip(path, 0),
    "checksum": lambda path, _: flip(path, -1),
    "zeros": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "truncated": lambda path, _: os.truncate(path, 1000),
    "empty": lambda path, _: os.truncate(path, 0),
    "swapped": lambda path, other: shutil.copyfile(other, path),
    "removed": lambda path, _: path.unlink(),
    "link": lambda path, _: replace(path, lambda path, moved: path.symlink_to(moved)),
    "pipe": lambda path, _: replace(path, lambda path, _: os.mkfifo(path)),
    "another user's": lambda path, _: os.chown(path, NOBODY, NOBODY),
}


@pytest.mark.parametrize(
    "damage", [pytest.param(name, marks=[as_root] * ("user" in name)) for name in DAMAGE]
)
def test_a_damaged_entry_is_not_restored_and_is_written_again(start, private, damage):
    driver = start()
    driver.save(range(3))
    files, before = entries(private), driver.kv([11])
    DAMAGE[damage](files[1], files[2])
    assert driver.restore(range(3), range(10, 13)) == [1, 0, 1]
    assert driver.kv(range(10, 13)) == [*driver.kv([0]), *before, *driver.kv([2])]
    assert driver.find(range(3)) == [2, 0, 2]
    driver.save([1])
    assert driver.restore([1], [11]) == [1] and driver.kv([11]) == driver.kv([1])


def test_many_damaged_entries_make_one_log_line(start, private, caplog):
    (driver := start()).save(range(30))
    for path in entries(private):
        flip(path, 100)
    assert driver.restore(range(30), range(30)) == [0] * 30
    (line,) = caplog.messages
    assert "damaged" in line and str(private) in line


def test_the_folder_may_be_removed_while_serving(start, private):
    (driver := start()).save(range(3))
    shutil.rmtree(private.parent)
    assert driver.restore([0], [10]) == [0] and driver.find(range(3)) == [0] * 3
    driver.save(range(3))
    assert driver.restore(range(3), range(10, 13)) == [1] * 3


def test_the_limit_evicts_the_least_recently_used_and_a_tail_before_its_prefix(start, private):
    driver = start(blocks=6)
    driver.save(range(6))
    driver.save([10, 11])
    assert driver.find([*range(6), 10, 11]) == [2, 2, 2, 2, 0, 0, 2, 2]
    driver.save([0, 1])
    driver.restore([2], [30])
    driver.save([20, 21])
    assert driver.find([0, 1, 2, 3, 10, 11]) == [2, 2, 2, 0, 2, 0]
    start(blocks=2).save([40])
    assert len(entries(private)) == 2


def test_a_prompt_that_is_larger_than_the_folder_keeps_its_start(start):
    (driver := start(blocks=4)).save(range(10))
    assert driver.find(range(10)) == [2] * 4 + [0] * 6


@pytest.mark.parametrize("usage", [b"", b"nonsense", b"0" * 20, b"9" * 20])
def test_a_wrong_count_of_the_usage_is_mended(start, private, usage):
    start(blocks=5).save(range(4))
    (private / "usage").write_bytes(usage)
    driver = start(blocks=5)
    driver.save([10, 11])
    assert driver.find([0, 1, 2, 3, 10, 11]) == [2, 2, 2, 0, 2, 2]


def test_nothing_is_deleted_or_changed_that_it_did_not_write(start, private, tmp_path):
    private.mkdir(parents=True)
    (target := tmp_path / "target").write_text("precious")
    theirs = [private / "notes.txt", private.parent / f"{'a' * 64}.kv"]
    for path in theirs:
        path.write_text("precious")
    (link := private / f"{'b' * 64}.kv").symlink_to(target)
    driver = start(blocks=2)
    for block in range(5):
        driver.save([block])
    assert driver.find(range(5)) == [0, 0, 0, 2, 2]
    (private / "usage").unlink()
    (private / "usage").symlink_to(target)
    driver.save([9])
    assert [path.read_text() for path in (*theirs, link, target)] == ["precious"] * 4


def test_a_shared_parent_is_left_as_it_is_and_the_subfolder_is_closed_again(start, private):
    start().save([0])
    private.parent.chmod(0o1777)
    private.chmod(0o2770)  # as Kubernetes does for an fsGroup
    assert start().restore([0], [1]) == [1]
    assert [path.stat().st_mode & 0o777 for path in (private.parent, private)] == [0o777, 0o700]


@pytest.mark.parametrize("kind", ["link", pytest.param("another user's", marks=as_root)])
def test_a_subfolder_that_is_not_ours_is_neither_read_nor_written(start, private, kind, caplog):
    start().save([0])
    if kind == "link":
        replace(private, lambda path, moved: path.symlink_to(moved))
    else:
        os.chown(private, NOBODY, NOBODY)
    driver = start(host=10**6)
    driver.save([1])
    assert driver.find([0, 1]) == [0, 1] and driver.restore([0, 1], [10, 11]) == [0, 1]
    assert len(list(private.glob("*.kv"))) == 1
    assert 1 <= len(caplog.messages) <= 2 and "cannot be used" in caplog.messages[0]


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_disk_that_is_full_or_read_only_costs_one_line_and_recovers(start, small_disk, caplog):
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(1 << 20))
    driver = start(small_disk)
    for block in range(5):
        driver.save([block])
    assert driver.find(range(5)) == [0] * 5
    (small_disk / "filler").unlink()
    for block in range(64):  # more than the disk holds, though less than the limit
        driver.save([block])
    assert driver.find([0, 63]) == [0, 2] and shutil.disk_usage(small_disk).free > 0

    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    driver.save([0])
    assert driver.restore([0, 63], [1, 2]) == [0, 1] and driver.kv([2]) == driver.kv([63])
    (line,) = caplog.messages
    assert "the disk is full" in line


def test_a_write_that_fails_leaves_no_file(start, private, caplog):
    driver, limits = start(), resource.getrlimit(resource.RLIMIT_FSIZE)
    caplog.set_level("CRITICAL")  # pytest's own files are under the limit too
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        driver.save(range(3))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in private.iterdir()] == ["usage"]
    driver.save(range(3))
    assert driver.find(range(3)) == [2] * 3


def test_a_hung_write_holds_up_no_step_lookup_restore_or_exit(start, monkeypatch):
    (driver := start()).save([0])
    disk_wakes, write = threading.Event(), os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *args: disk_wakes.wait() and write(*args))
    monkeypatch.setattr(tiers_module, "_FLUSH_SECONDS", 0.01)
    for name in range(1, 1000):  # far more than the staging buffer holds
        driver.transfers.apply(offload_pb2.Transfers(saves=block_list([name], [1])))
    assert driver.find([0, 1, 999]) == [2, 2, 0]
    assert driver.restore([0, 1], [10, 11]) == [1, 1] and driver.kv([10, 11]) == driver.kv([0, 1])
    driver.tiers.flush()
    assert start().find([1]) == [0]
    disk_wakes.set()
    monkeypatch.setattr(tiers_module, "_FLUSH_SECONDS", 60)
    driver.tiers.flush()
    assert start().find([1, 20, 999]) == [2, 2, 0]


def test_a_hung_lookup_finds_nothing(start, monkeypatch):
    (driver := start()).save([0])
    disk_wakes = threading.Event()
    monkeypatch.setattr(Folder, "has", lambda *_: disk_wakes.wait())
    monkeypatch.setattr(disk, "_LOOKUP_SECONDS", 0.01)
    assert driver.find([0]) == [0]
    disk_wakes.set()


WRITER = """
import os, pathlib, signal, sys, time
from shardline_shard.offload.folder import Folder
folder, count = Folder(pathlib.Path(sys.argv[1]), 500_000), int(sys.argv[2])
for number in range(count):
    key, now = os.urandom(32), time.time_ns()
    with folder.opened(create=True) as fd, folder.new_file(fd, key, 20_000, now) as file:
        os.write(file, bytes(10_000))
        if number == count - 1 and sys.argv[3] == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_processes_share_one_limit_and_clean_up_after_one_that_was_killed(private):
    def writer(count, end="exit"):
        return subprocess.Popen([sys.executable, "-c", WRITER, private.parent, str(count), end])

    assert writer(3, "crash").wait() == -signal.SIGKILL
    assert (len(entries(private)), len(list(private.glob("*.tmp")))) == (2, 1)
    writers = [writer(300) for _ in range(3)]
    assert [process.wait() for process in writers] == [0] * 3
    assert 400_000 < sum(path.stat().st_size for path in private.iterdir()) <= 500_000
    assert not list(private.glob("*.tmp"))
