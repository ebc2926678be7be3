"""The disk tier's folder: private to one user, and within one size limit for all its processes.

A file is named by its key, and its modification time is when it was last used. The file `usage`
has the size of them all. Writers lock it, and count a file before they write it, so a crash can
only leave it too high. Listing the folder, which finds what to evict, also corrects it.
"""

import contextlib
import errno
import fcntl
import heapq
import os
import re
import secrets
import stat
from collections.abc import Container, Iterator
from pathlib import Path

_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{8}\.tmp)")
_FILE_OVERHEAD_BYTES = 256  # for its name in the folder
_EMPTY_BYTES = 8192  # the folder itself, and `usage`
_MAX_VICTIMS = 1 << 16  # one listing finds this many files to evict
_MAX_MARGIN_BYTES = 1 << 30  # it leaves this much of a disk free, or a twentieth of a small one
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK  # neither a link nor a pipe can lead it astray


class OutrankedError(Exception):
    """All that is left in the folder matters more than the new file."""


class Folder:
    """Every method raises OSError. Only one thread may call `new_file`."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        # The parent may be anybody's, as /tmp or the root of a volume is.
        self.path, self._max_bytes = parent / f"shardline-kv-{os.geteuid()}", max_bytes
        self._victims: list[tuple[int, str]] = []  # modification times and names, oldest last
        self._trusts_usage = False

    @contextlib.contextmanager
    def opened(self, create: bool = False) -> Iterator[int]:
        """Gives a descriptor. It is opened anew each time, as anyone may remove the folder."""
        if create and not os.path.lexists(self.path):
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                self.path.mkdir(0o700)
        with _closing(os.open(self.path, os.O_DIRECTORY | _SAFELY)) as folder:
            status = os.fstat(folder)
            if status.st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, "it belongs to another user")
            if status.st_mode & 0o077:  # Kubernetes opens it to the fsGroup at every mount
                os.fchmod(folder, 0o700)
            yield folder

    def has(self, folder: int, key: bytes, size: int) -> bool:
        status = _status(folder, _name(key))
        return status is not None and status.st_size == size

    def touch(self, folder: int, key: bytes, used_ns: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(_name(key), ns=(used_ns, used_ns), dir_fd=folder, follow_symlinks=False)

    def remove(self, folder: int, key: bytes) -> None:
        if _status(folder, _name(key)):
            _unlink(folder, _name(key))

    @contextlib.contextmanager
    def file(self, folder: int, key: bytes) -> Iterator[int]:
        with _closing(os.open(_name(key), os.O_RDONLY | _SAFELY, dir_fd=folder)) as file:
            if not _is_ours(os.fstat(file)):
                raise FileNotFoundError(errno.ENOENT, "not a file of this user's")
            yield file

    @contextlib.contextmanager
    def new_file(
        self, folder: int, key: bytes, size: int, used_ns: int, spared: Container[bytes] = ()
    ) -> Iterator[int]:
        """Gives a file to write. It gets its name only when the `with` body has ended.

        Raises OutrankedError rather than evict one of the `spared` keys.
        """
        temporary = f"{key.hex()}.{secrets.token_hex(4)}.tmp"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            with contextlib.ExitStack() as stack:
                with self._room_for(folder, size + _FILE_OVERHEAD_BYTES, spared):
                    file = os.open(temporary, flags, 0o600, dir_fd=folder)
                    stack.callback(os.close, file)
                    os.ftruncate(file, size)  # so that another process's listing counts it
                yield file
                os.utime(file, ns=(used_ns, used_ns))
            with contextlib.suppress(FileNotFoundError):  # it has been evicted already
                os.rename(temporary, _name(key), src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            self._trusts_usage = False
            with contextlib.suppress(OSError):
                os.unlink(temporary, dir_fd=folder)
            raise

    @contextlib.contextmanager
    def _room_for(self, folder: int, size: int, spared: Container[bytes]) -> Iterator[None]:
        """Evicts as much as it must, and keeps other processes out during the `with` body."""
        if _EMPTY_BYTES + size > self._max_bytes:
            raise OSError(errno.EFBIG, "one block is larger than --kv-offload-dir-gb")
        flags = os.O_RDWR | os.O_CREAT | _SAFELY
        with _closing(os.open("usage", flags, 0o600, dir_fd=folder)) as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            text = os.pread(usage, 20, 0)
            used = int(text) if self._trusts_usage and text.isdigit() else self._list(folder)
            room_on_disk = _room_on_disk(folder)
            while used + size > self._max_bytes or size > room_on_disk:
                if self._victims:
                    freed = self._evict_one(folder, spared)
                    used, room_on_disk = max(0, used - freed), room_on_disk + freed
                else:
                    used = self._list(folder)
                    if not self._victims and size > room_on_disk:
                        raise OSError(errno.ENOSPC, "the disk is full")
            os.pwrite(usage, b"%020d" % (used + size), 0)
            yield

    def _evict_one(self, folder: int, spared: Container[bytes]) -> int:
        """Gives the bytes freed: none if the file has been used or evicted since the listing."""
        used_ns, name = self._victims.pop()
        if (status := _status(folder, name)) is None or status.st_mtime_ns != used_ns:
            return 0
        if bytes.fromhex(name.partition(".")[0]) in spared and name.endswith(".kv"):
            self._victims.append((used_ns, name))
            raise OutrankedError
        _unlink(folder, name)
        return status.st_size + _FILE_OVERHEAD_BYTES

    def _list(self, folder: int) -> int:
        """Finds the next victims, and gives the bytes in use."""
        used = _EMPTY_BYTES

        def files() -> Iterator[tuple[int, str]]:
            nonlocal used
            with os.scandir(folder) as found:
                for file in found:
                    if _OUR_FILE.fullmatch(file.name) and (status := _status(folder, file.name)):
                        used += status.st_size + _FILE_OVERHEAD_BYTES
                        yield status.st_mtime_ns, file.name

        self._victims = heapq.nsmallest(_MAX_VICTIMS, files())[::-1]
        self._trusts_usage = True
        return used


def _name(key: bytes) -> str:
    return f"{key.hex()}.kv"


def _status(folder: int, name: str) -> os.stat_result | None:
    """None unless it is a plain file of this user's."""
    try:
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None
    return status if _is_ours(status) else None


def _is_ours(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _unlink(folder: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def _room_on_disk(folder: int) -> float:
    """On a disk that is nearly full there is none, so a new file replaces old ones."""
    disk = os.fstatvfs(folder)
    if not disk.f_blocks:  # some file systems state no size
        return float("inf")
    margin = min(_MAX_MARGIN_BYTES, disk.f_blocks * disk.f_frsize // 20)
    return max(0, disk.f_bavail * disk.f_frsize - margin)


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)
