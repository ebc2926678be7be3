"""Reading the file of API keys, and following its changes."""

import asyncio
import hashlib
import json
import logging
import os
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline_router.api import auth, keys_file
from shardline_router.api.keys_file import KeysFileError
from shardline_router.core.limits import MAX_KEYS, MAX_KEYS_FILE_BYTES
from shardline_router.core.tenants import DEFAULT_TENANT, Tenant

CLEAN = """\
keys:
  - name: alice
    key: "sesame"
    weight: 2.5
    max_open_requests: 8
    priority_ceiling: -3
"""
ALICE = Tenant("alice", 2.5, 8, -3)
HASH = hashlib.sha256(b"sesame").hexdigest()


def load(path, data=None, api_key=b"", admin_key=b""):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    options = SimpleNamespace(key=api_key, admin_key=admin_key, keys_file=path, requires_key=True)
    return auth.Keys(options)


def holder(keys, key, key_name="API"):
    return keys.tenant({"authorization": f"Bearer {key}"}, key_name)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.yaml"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("name", "Name").replace("_", "-").replace("8", '"8"').rstrip(),
        CLEAN.replace('key: "sesame"', f"key_sha256: {HASH.upper()}"),
        CLEAN.replace('"sesame"', "[other, sesame]"),
        CLEAN.replace('"sesame"', "|\n      sesame"),
        CLEAN + CLEAN.removeprefix("keys:").replace("sesame", "other"),
        json.dumps(
            {"keys": [{"name": "alice", "key": "sesame", "weight": 2.5, "max_open_requests": 8,
                       "priority_ceiling": -3}]},
            indent="\t",
        ),
    ],
)  # fmt: skip
def test_a_file_is_read_however_it_was_saved(path, data):
    keys = load(path, data)
    assert holder(keys, "sesame") == ALICE
    assert [holder(keys, wrong) for wrong in ("", "sesam", "Sesame", HASH)] == [None] * 4


@pytest.mark.parametrize("key", ["0123", "no", "1e3", "2024-01-01"])
def test_a_key_stays_text_and_cannot_jump_the_queue_by_default(path, key):
    keys = load(path, f"keys: [{{name: a, key: {key}}}]")
    assert holder(keys, key) == Tenant("a", 1.0, None, priority_ceiling=0)


def test_the_other_keys_work_beside_the_file(path):
    keys = load(path, CLEAN, b"flag", b"root")
    assert holder(keys, "flag") == Tenant("default", has_neighbours=True)
    assert holder(keys, "root", "admin") == DEFAULT_TENANT
    assert holder(keys, "root") is holder(keys, "sesame", "admin") is None
    keys = load(path, CLEAN.replace("alice", "default"), b"flag")
    assert holder(keys, "flag") == holder(keys, "sesame") == Tenant("default", 2.5, 8, -3)


def entry(fields):
    return f"keys:\n- {{name: a, key: first}}\n- {{{fields}}}\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("# nothing\n", "is empty; to admit nobody"),
        ("sesame", ":1: expected fields such as `keys:`"),
        ("{}", "`keys` must list entries"),
        ("keys: {alice: sesame}", "`keys` must list entries"),
        ("keys: [sesame]", "entry 1: expected fields such as `name:`"),
        ("keys: []\nmetrics_key:", ":2: `metrics_key` must be 1 to 1024"),
        ('keys:\n- key: "sesame', "not valid YAML"),
        (b"keys: \xff", "is not text"),
        ("- " * 5000, "nested too deeply"),
        ("#" * (MAX_KEYS_FILE_BYTES + 1), "larger than 256 KiB"),
        (entry("name: b, key: *sesame"), ":3: not valid YAML"),
        (entry("name: b, key: !sesame x"), "`key` must be 1 to 1024"),
        (entry("name: b, key:sesame"), ":3: entry 2: unknown field"),
        (entry("name: b, key: sesame, wieght: 1"), "did you mean `weight`?"),
        (entry("name: b, key: sesame, key: x"), "`key` is given twice"),
        (entry("name: b"), "give it a `key`"),
        (entry("name: b, key: []"), "give it a `key`"),
        (entry("name: b, key: "), "`key` must be"),
        (entry("name: b, key: sesamé"), "printable ASCII"),
        (entry("name: b, key: &k [*k]"), "`key` must be"),
        (entry("name: b, key_sha256: sesame"), "64 hex digits"),
        (entry(f"name: b, key_sha256: {hashlib.sha256().hexdigest()}"), "an empty key"),
        (entry("name: b, key: first"), "entry 2: this key is also that of entry 1"),
        (entry("name: b, key: flag"), "also that of --api-key"),
        (entry("key: sesame"), "`name` must be"),
        (entry('name: "sesame\\nb", key: x'), "`name` must be"),
        (entry("name: a, key: sesame, weight: 2"), "name of entry 1, but other settings"),
        (entry("name: b, key: x, weight: sesame"), "`weight` must be a number that is at least"),
        (entry("name: b, key: x, weight: nan"), "`weight` must be"),
        (entry("name: b, key: x, weight: 0"), "`weight` must be"),
        (entry("name: b, key: x, max_open_requests: 0"), "must be a whole number"),
        (entry("name: b, key: x, priority_ceiling: 1.5"), "must be a whole number"),
        (entry(f"name: b, key: {list(range(MAX_KEYS))}"), "at most 1024 keys"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_a_mistake_names_the_file_and_the_fix_but_no_key(path, data, message):
    with pytest.raises(KeysFileError) as error:
        load(path, data, b"flag")
    text = str(error.value)
    assert str(path) in text and message in text and "sesam" not in text.replace(str(path), "")


def test_a_pipe_is_refused_without_waiting(path):
    os.mkfifo(path)
    with pytest.raises(KeysFileError, match="must be a regular file"):
        load(path)


@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.text(":-[]{}&*!|>'\"\\#?\n\t \0a0"))
def test_any_damage_is_read_or_refused_without_showing_the_key(at, length, inserted):
    data = (CLEAN[:at] + inserted + CLEAN[at + length :]).encode()
    try:
        keys_file.parse("keys.yaml", data, b"")
    except KeysFileError as error:
        assert "sesame" not in str(error)


def follow(keys, monkeypatch, edits):
    """Makes one edit before each read of the file. Returns the names after each reload."""
    names, edits, read = [], list(edits), keys_file.read

    async def run():
        loop, finished = asyncio.get_running_loop(), asyncio.Event()

        def edit_and_read(path):
            if edits:
                edits.pop(0)()
            else:
                loop.call_soon_threadsafe(finished.set)
            return read(path)

        monkeypatch.setattr(keys_file, "read", edit_and_read)
        following = asyncio.create_task(keys.follow_file())
        await asyncio.wait_for(finished.wait(), 60)
        following.cancel()

    monkeypatch.setattr(auth, "_POLL_SECONDS", 0)
    monkeypatch.setattr(auth, "_SETTLE_SECONDS", 0)
    keys.watch_names(names.append)
    asyncio.run(run())
    return names[1:]


def nothing():
    pass


def test_a_half_written_or_briefly_missing_file_is_passed_over(path, monkeypatch, caplog):
    keys, whole = load(path, CLEAN), CLEAN.replace("alice", "bob")
    edits = [
        lambda: path.write_text("keys: [{name: half, key: ses}]"),
        path.unlink,
        nothing,
        lambda: path.write_text(whole),
        nothing,
        nothing,
    ]
    assert follow(keys, monkeypatch, edits) == [{"bob"}]
    assert "ERROR" not in caplog.text


def test_a_bad_file_keeps_the_keys_and_is_logged_once(path, monkeypatch, caplog):
    keys = load(path, CLEAN)
    edits = [lambda: path.write_text(""), *[nothing] * 5, path.unlink, *[nothing] * 5]
    assert follow(keys, monkeypatch, edits) == []
    empty, missing = (r.message for r in caplog.records if r.levelno == logging.ERROR)
    assert "is empty" in empty and "No such file" in missing and holder(keys, "sesame") == ALICE


def test_a_swapped_symlink_is_followed_as_kubernetes_swaps_it(path, monkeypatch):
    folder = path.parent
    for version, text in (("old", CLEAN), ("new", "keys:\n")):
        (folder / version).mkdir()
        (folder / version / path.name).write_text(text)
        (folder / f"to-{version}").symlink_to(version)
    (folder / "to-old").rename(folder / "..data")
    path.symlink_to(f"..data/{path.name}")
    keys = load(path)
    edits = [lambda: (folder / "to-new").rename(folder / "..data"), nothing]
    assert follow(keys, monkeypatch, edits) == [set()]
    assert holder(keys, "sesame") is holder(keys, "") is None
