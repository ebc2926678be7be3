"""The lines of a run, in a temporary database, so that memory does not grow with their number."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from shardline._offline.batch.lines import Line, LineError

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA temp_store = FILE;
    CREATE TABLE lines (
        number INTEGER PRIMARY KEY, id TEXT UNIQUE, custom_id TEXT, url TEXT, model TEXT,
        error BLOB, sort_key BLOB, done INTEGER DEFAULT 0
    );
    CREATE UNIQUE INDEX custom_ids ON lines (custom_id) WHERE error IS NULL;
    CREATE TABLE bodies (number INTEGER PRIMARY KEY, body BLOB);
"""


class Origin(NamedTuple):
    """What a result says of its line."""

    number: int
    id: str
    custom_id: str | None


class Backlog:
    """SQLite unlinks the file as it opens it, so not even a kill leaves it behind."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)
        self.total = 0
        for line in lines:
            self._add(line)
            self.total += 1

    def close(self) -> None:
        self._db.close()

    def _add(self, line: Line) -> None:
        query = "SELECT number FROM lines WHERE custom_id = ? AND error IS NULL"
        if not line.error and (first := self._db.execute(query, [line.custom_id]).fetchone()):
            message = f"line {first[0]} has the same `custom_id`; each needs its own"
            line.error = LineError("duplicate_custom_id", message, "custom_id")
        error = to_json(line.error.details) if line.error else None
        model = line.body.get("model") or None
        self._db.execute(
            "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, 0)",
            (line.number, line.id, line.custom_id, line.url, model, error, line.sort_key),
        )
        self._db.execute("INSERT INTO bodies VALUES (?, ?)", (line.number, to_json(line.body)))

    def has(self, id: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM lines WHERE id = ?", [id]).fetchone())

    def mark_done(self, id: str) -> bool:
        """Returns whether there was such a line that was not yet done."""
        query = "UPDATE lines SET done = 1 WHERE id = ? AND NOT done"
        return bool(self._db.execute(query, [id]).rowcount)

    def models(self) -> Iterator[str]:
        query = "SELECT DISTINCT model FROM lines WHERE model IS NOT NULL AND error IS NULL"
        return (model for (model,) in self._db.execute(query))

    def bad_lines(self) -> Iterator[tuple[Origin, dict[str, Any]]]:
        """Those that are not done, each with its error."""
        query = (
            "SELECT number, id, custom_id, error FROM lines WHERE error IS NOT NULL AND NOT done"
        )
        for *origin, error in self._db.execute(query):
            yield Origin(*origin), from_json(error)

    def requests(self) -> Iterator[tuple[Origin, str, dict[str, Any]]]:
        """The good lines that are not done, each with its URL and body, ordered for prefix hits."""
        for number, id, custom_id, url in self._db.execute(
            "SELECT number, id, custom_id, url FROM lines WHERE error IS NULL AND NOT done "
            "ORDER BY sort_key, number"
        ):
            query = "SELECT body FROM bodies WHERE number = ?"
            (body,) = self._db.execute(query, [number]).fetchone()
            yield Origin(number, id, custom_id), url, from_json(body)
