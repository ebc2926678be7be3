"""Logs, as lines of text or of JSON. A record's `fields` become keys."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from types import TracebackType

from shardline._cli import output
from shardline_router.runtime import log_label

_LEVELS = {"trace": 10, "debug": 10, "info": 20, "warn": 30, "warning": 30, "error": 40, "off": 50}
_PACKAGES = ("shardline", "shardline_router", "shardline_shard")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value}" for key, value in getattr(record, "fields", {}).items())
        return f"{self.formatTime(record)} {record.levelname} {record.message}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname,
            "target": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _Handler(logging.Handler):
    """A log that nobody reads must not stop the server, so lines may be dropped."""

    _reported_drops = 0

    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model

    def emit(self, record: logging.LogRecord) -> None:
        if model := self._model or log_label.model.get()():
            record.fields = {"model": model} | getattr(record, "fields", {})
        is_fatal = record.levelno >= logging.CRITICAL
        if not output.stderr.write(self.format(record), droppable=not is_fatal):
            return
        if dropped := output.stderr.dropped - self._reported_drops:
            self._reported_drops += dropped
            text = f"{dropped} log lines were dropped, as they could not be written in time"
            note = logging.LogRecord(__name__, logging.WARNING, "", 0, text, None, None)
            output.stderr.write(self.format(note), droppable=False)
        if is_fatal:
            self.flush()

    def flush(self) -> None:
        output.stdout.flush()
        output.stderr.flush()


def announce(text: str) -> None:
    """Prints to standard output, without blocking if nobody reads it."""
    output.stdout.write(text)


def dropped_lines() -> int:
    return output.stderr.dropped


def _log_crash(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    logging.getLogger(__name__).critical("crashed", exc_info=(kind, error, traceback))


def configure(as_json: bool = False, model: str = "") -> None:
    """`model` labels every line of this process."""
    handler = _Handler(model)
    handler.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # Python would write warnings and crashes straight to stderr, which blocks on a full pipe.
    logging.captureWarnings(True)
    sys.excepthook = _log_crash
    if as_json:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # As in TGI, LOG_LEVEL may be a Rust log filter, such as "warn,text_generation_router=debug".
    words = [word.strip().lower() for word in os.environ.get("LOG_LEVEL", "").split(",")]
    words += [word.rpartition("=")[2] for word in words]
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(next((_LEVELS[w] for w in words if w in _LEVELS), 20))


def in_json() -> bool:
    return any(isinstance(handler.formatter, _Json) for handler in logging.getLogger().handlers)
