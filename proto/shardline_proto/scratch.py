"""Temporary files and folders that survive a /tmp cleaner, and that a killed process does not leak.

Data that must last goes in a file without a name, which nothing can remove and which vanishes with
its process. Anything that needs a name is marked as in use by a shared `flock`. The system releases
that lock however its holders exit, so `sweep` can tell a leftover from a live server's files, even
if that server is in another container.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PREFIX = "shardline-tmp-"
_SWEPT_NAME = re.compile(PREFIX + r"([0-9a-f]{8}|[0-9a-f]{32})")
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY


class HeldFolder:
    """A folder that this process needs for as long as it runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._owner: int | None = None

    def ensure(self) -> None:
        """Makes the folder if it is missing, and keeps `sweep` away from it."""
        while not self._is_held():
            self.release()
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # removed again already
                self._descriptor = self._open()

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        descriptor = os.open(self.path, _OPEN_FOLDER)
        owner = os.fstat(descriptor).st_uid
        ours = _SWEPT_NAME.fullmatch(self.path.name)
        if self._owner is None:
            self._owner = os.geteuid() if ours else owner
        # In /tmp, anyone can take a name that has become free.
        if owner not in (self._owner, os.geteuid()):
            os.close(descriptor)
            raise PermissionError(0, f"another user has taken the folder {self.path}")
        if ours:
            mark_in_use(descriptor)
        return descriptor

    def _is_held(self) -> bool:
        try:
            return self._descriptor is not None and os.path.samestat(
                os.fstat(self._descriptor), self.path.stat()
            )
        except FileNotFoundError:
            return False


@contextlib.contextmanager
def temporary_folder() -> Iterator[HeldFolder]:
    folder = HeldFolder(Path(tempfile.gettempdir(), PREFIX + secrets.token_hex(4)))
    folder.ensure()
    try:
        yield folder
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)
        folder.release()


def unnamed_file() -> IO[bytes]:
    # Python remembers the temporary folder, which may have been removed since.
    Path(tempfile.gettempdir()).mkdir(0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryFile()


def mark_in_use(descriptor: int) -> None:
    """Keeps `sweep` away until the descriptor is closed.

    A failure is harmless: on a file system without locks, `sweep` removes nothing.
    """
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def sweep(folder: Path | None = None) -> None:
    """Removes what this user's dead processes left in `folder`, by default the temporary one."""
    with contextlib.suppress(OSError):
        for path in Path(folder or tempfile.gettempdir()).iterdir():
            if _SWEPT_NAME.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    _remove_if_abandoned(path)


def _remove_if_abandoned(path: Path) -> None:
    found = path.lstat()
    if found.st_uid != os.geteuid():
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if stat.S_ISDIR(found.st_mode):
            shutil.rmtree(path)
        else:
            path.unlink()
    finally:
        os.close(descriptor)


def explain(error: OSError) -> str:
    """Returns a one-line message for a failure to write a temporary file."""
    # Python leaves `tempdir` unset if no folder is usable, and its error then lists them all.
    where = f"the temporary folder {tempfile.tempdir}" if tempfile.tempdir else "a temporary folder"
    return f"cannot write to {where}: {error.strerror}; free some space there, or set TMPDIR"
