"""The disk tier: a file for each block, with its bytes, zeros, and a checksum that covers its key.

Whatever goes wrong here only costs time, as the router then computes the block.
"""

import errno
import fcntl
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardline_shard.offload.folder import Folder, OutrankedError
from shardline_shard.offload.host import CHECKSUM_BYTES, Entry, HostTier, stored_bytes

_Pages: TypeAlias = list[NDArray[np.uint8]]

_LOOKUP_SECONDS = 1.0
_RETRY_SECONDS = 5.0  # after a write has failed, none is tried for this long
_WARNING_SECONDS = 600.0  # between two warnings of one kind
_MAX_KNOWN_KEYS = 1 << 17
_QUEUED_KEY_BYTES = 256
_PAGES_IN_A_CALL = 64

log = logging.getLogger(__name__)


class DiskTier:
    """One thread writes, and another looks up, so that a lookup never waits behind writes."""

    def __init__(self, folder: Folder, host: HostTier, max_queued_bytes: int) -> None:
        self._folder, self._host = folder, host
        self._writes: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._queue_room = max_queued_bytes
        self._lookups = ThreadPoolExecutor(1)
        self._known: OrderedDict[bytes, None] = OrderedDict()  # keys that were last seen on disk
        self._lock = threading.Lock()
        self._writes_resume_at = 0.0
        self._warned_at: dict[str, float] = {}
        # The page cache would cost a write several times the processor time, and crowd out others.
        self._direct_flag = getattr(os, "O_DIRECT", 0)
        threading.Thread(target=self._work, daemon=True).start()
        self._writes.put(partial(self._write_all, []))  # reports an unusable folder at once

    def wants(self, key: bytes) -> bool:
        """Whether the block is worth copying from the device. It does not touch the disk."""
        return key not in self._known and time.monotonic() >= self._writes_resume_at

    def find(self, blocks: Sequence[tuple[bytes, int]]) -> list[bool]:
        """For each key and size. A disk that does not answer in time has none."""
        lookup = self._lookups.submit(self._find, blocks)
        try:
            return lookup.result(_LOOKUP_SECONDS)
        except TimeoutError:
            lookup.cancel()
            self._warn("is slow", f"a lookup took over {_LOOKUP_SECONDS:g} s")
        except FileNotFoundError:  # the next write creates the folder again
            with self._lock:
                self._known.clear()
        except OSError as error:
            self._warn("cannot be used", error)
        return [False] * len(blocks)

    def _find(self, blocks: Sequence[tuple[bytes, int]]) -> list[bool]:
        with self._folder.opened() as folder:
            return [self._has(folder, key, size) for key, size in blocks]

    def read(self, entry: Entry) -> bool:
        """Fills a reserved entry. A damaged file is removed."""
        pages = self._pages(entry)
        try:
            with self._folder.opened() as folder, self._folder.file(folder, entry.key) as file:
                is_whole = self._transfer(os.preadv, file, pages)
                if is_whole and pages[-1][-CHECKSUM_BYTES:].tobytes() == _checksum(entry, pages):
                    return True
                self._warn("has a damaged entry", "it is computed again")
                self._folder.remove(folder, entry.key)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._warn("cannot be read", error)
        self._note(entry.key, is_on_disk=False)
        return False

    def save(self, blocks: Sequence[tuple[bytes, int]]) -> None:
        """Marks these keys and sizes as used, the first as the latest, and writes those that the
        disk lacks from the host tier. It does nothing if too much is queued."""
        if self._queue_room <= 0:
            return
        new = (self._host.hold(key, size) for key, size in blocks if key not in self._known)
        held = [entry for entry in new if entry]
        cost = _QUEUED_KEY_BYTES * len(blocks) + sum(entry.size for entry in held)
        with self._lock:
            self._queue_room -= cost

        def write() -> None:
            try:
                self._write_all(blocks)
            finally:
                self._host.release(held)
                with self._lock:
                    self._queue_room += cost

        self._writes.put(write)

    def after_writes(self, then: Callable[[], object]) -> None:
        self._writes.put(then)

    def _work(self) -> None:
        while True:
            try:
                self._writes.get()()
            except Exception:
                log.exception("a write to the KV offload folder failed")

    def _write_all(self, blocks: Sequence[tuple[bytes, int]]) -> None:
        if time.monotonic() < self._writes_resume_at:
            return
        try:
            with self._folder.opened(create=True) as folder:
                now, missing = time.time_ns(), []
                for index, (key, size) in enumerate(blocks):
                    used_ns = now - 100 * index
                    if self._has(folder, key, size):
                        self._folder.touch(folder, key, used_ns)
                    else:
                        missing.append((key, size, used_ns))
                listed = {key for key, _ in blocks}  # a tail must not evict its own prefix
                for key, size, used_ns in missing:
                    if entry := self._host.hold(key, size):
                        try:
                            self._write(folder, entry, used_ns, listed)
                        finally:
                            self._host.release([entry])
        except OutrankedError:
            pass
        except FileNotFoundError as error:  # it was removed meanwhile; the next write creates it
            self._warn("cannot be used", error)
        except OSError as error:
            self._writes_resume_at = time.monotonic() + _RETRY_SECONDS
            self._warn("cannot be used", error)

    def _write(self, folder: int, entry: Entry, used_ns: int, spared: set[bytes]) -> None:
        pages = self._pages(entry)
        for index, page in enumerate(pages):  # the padding has what other blocks left there
            page[max(0, entry.size - index * self._host.page_bytes) :] = 0
        pages[-1][-CHECKSUM_BYTES:] = np.frombuffer(_checksum(entry, pages), np.uint8)
        size = stored_bytes(entry.size)
        with self._folder.new_file(folder, entry.key, size, used_ns, spared) as file:
            if not self._transfer(os.pwritev, file, pages):
                raise OSError(errno.ENOSPC, "the disk is full")
        self._note(entry.key, is_on_disk=True)

    def _transfer(self, call: Callable[..., int], file: int, pages: _Pages) -> bool:
        """Reads or writes a file, and says whether all of it was."""
        if self._direct_flag:
            try:
                fcntl.fcntl(file, fcntl.F_SETFL, self._direct_flag)
                return _in_calls(call, file, pages)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self._direct_flag = 0  # the file system or the memory does not allow it
                fcntl.fcntl(file, fcntl.F_SETFL, 0)
        return _in_calls(call, file, pages)

    def _pages(self, entry: Entry) -> _Pages:
        return self._host.arrays(entry, stored_bytes(entry.size))

    def _has(self, folder: int, key: bytes, size: int) -> bool:
        is_on_disk = self._folder.has(folder, key, stored_bytes(size))
        self._note(key, is_on_disk)
        return is_on_disk

    def _note(self, key: bytes, is_on_disk: bool) -> None:
        with self._lock:
            self._known.pop(key, None)
            if is_on_disk:
                self._known[key] = None
                if len(self._known) > _MAX_KNOWN_KEYS:
                    self._known.popitem(last=False)

    def _warn(self, problem: str, cause: OSError | str) -> None:
        now = time.monotonic()
        with self._lock:
            if now < self._warned_at.get(problem, -_WARNING_SECONDS) + _WARNING_SECONDS:
                return
            self._warned_at[problem] = now
        reason = cause.strerror if isinstance(cause, OSError) else cause
        log.warning(
            "the KV offload folder %s %s, which only costs time: %s",
            self._folder.path, problem, reason,
        )  # fmt: skip


def _checksum(entry: Entry, pages: _Pages) -> bytes:
    checksum = xxhash.xxh3_128(entry.key)
    for page in *pages[:-1], pages[-1][:-CHECKSUM_BYTES]:
        checksum.update(page.data)
    return checksum.digest()


def _in_calls(call: Callable[..., int], file: int, pages: _Pages) -> bool:
    """The system limits the buffers and the bytes of one call."""
    offset = 0
    for first in range(0, len(pages), _PAGES_IN_A_CALL):
        some = pages[first : first + _PAGES_IN_A_CALL]
        if call(file, some, offset) != (size := sum(map(len, some))):
            return False
        offset += size
    return True
