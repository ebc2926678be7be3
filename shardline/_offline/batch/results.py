"""The output file, which is also the only record of how far a batch has come."""

import contextlib
import fcntl
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json, to_json

from shardline._errors import CommandError
from shardline._offline.batch.backlog import Backlog, Origin

_START = b'{"id":"batch_req_'  # of every result
_BOM = b"\xef\xbb\xbf"


class Results:
    """Appends one line for each result. It holds a lock on the file until `close`."""

    def __init__(self, path: Path) -> None:
        self.succeeded = self.failed = 0  # with those of earlier runs
        self._path, self._is_torn = path, False
        with self._errors():
            is_stdout = path == Path("-")
            self._file: BinaryIO = io.FileIO(os.dup(1) if is_stdout else path, "a")
            # Anything else can be written, but not resumed.
            self._is_file = not is_stdout and path.is_file()
            if self._is_file:
                self._lock(self._file, path)

    def resume(self, backlog: Backlog, retry_failed: bool) -> None:
        """Marks the lines that have results. Changes nothing unless all belong to the input."""
        if not self._is_file:
            return
        with self._errors(), self._path.open("rb") as file:
            whole_bytes = 0
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and _is_torn_result(line, backlog):
                    break
                whole_bytes += len(line)
                if line.strip():
                    self._count(number, line, backlog, retry_failed)
            self._file.truncate(whole_bytes)
            if whole_bytes and os.pread(file.fileno(), 1, whole_bytes - 1) != b"\n":
                self._file.write(b"\n")  # An editor may leave it out.
            if retry_failed and self.failed:
                file.seek(0)
                self._drop_failures(file)

    def add(
        self, origin: Origin, response: dict[str, Any] | None, error: dict[str, Any] | None
    ) -> None:
        error = error and error | {"line": origin.number}
        result = {
            "id": origin.id,
            "custom_id": origin.custom_id,
            "response": response,
            "error": error,
        }
        if self._is_torn:  # Only the last line may be.
            return
        with self._errors():
            self._is_torn, data = True, memoryview(to_json(result) + b"\n")
            while data:
                data = data[self._file.write(data) :]
            self._is_torn = False
        self.failed += bool(error)
        self.succeeded += not error

    def close(self) -> None:
        with self._errors(), self._file:
            if self._is_file:
                os.fsync(self._file.fileno())

    def _count(self, number: int, line: bytes, backlog: Backlog, retry_failed: bool) -> None:
        place = f"line {number} of --output {self._path}"
        if not (result := _parse(line)):
            raise CommandError(f"{place} is not a result of `shardline batch`; name another file")
        id, has_failed = result
        if not (has_failed and retry_failed) and not backlog.mark_done(id):
            if backlog.has(id):
                raise CommandError(f"{place} repeats an earlier line; remove it")
            fix = "add --retry-failed if you have mended that line, or " * has_failed
            raise CommandError(f"{place} answers no line of this input; {fix}name another file")
        self.failed += has_failed
        self.succeeded += not has_failed

    def _drop_failures(self, old: BinaryIO) -> None:
        """Replaces the file in one step, so that a kill loses nothing."""
        path = self._path.resolve()
        draft = path.with_name(f".{path.name}.retry")
        try:
            draft.unlink(missing_ok=True)
            with draft.open("xb") as new:
                draft.chmod(path.stat().st_mode)
                new.writelines(line for line in old if (found := _parse(line)) and not found[1])
                new.flush()
                os.fsync(new.fileno())
            self._lock(file := draft.open("ab", buffering=0), draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self._file.close()
        self._file, self.failed = file, 0

    def _lock(self, file: BinaryIO, path: Path) -> None:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # It may have been replaced.
                return
        raise CommandError(f"another `shardline batch` is writing to {self._path}")

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CommandError(f"cannot write --output {self._path}: {error.strerror}") from None


def _parse(line: bytes) -> tuple[str, bool] | None:
    """Returns a result's id and whether it is a failure, or None for any other line."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        result = from_json(line.removeprefix(_BOM))
        # OpenAI's own results have no `line`, and must not pass for failures to drop.
        if result["id"].startswith("batch_req_"):
            return result["id"], "line" in (result["error"] or ())
    return None


def _is_torn_result(line: bytes, backlog: Backlog) -> bool:
    """Whether a kill could have left this. A power cut may also leave zeros."""
    if _parse(line):
        return False
    line = line.rstrip(b"\0")
    if id := re.match(rb'\{"id":"(\w+)"', line):
        return backlog.has(id[1].decode())
    return _START.startswith(line) or bool(re.fullmatch(re.escape(_START) + rb"\w+", line))
