"""Reads the input file, and checks each line as far as that needs no server."""

import codecs
import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from shardline._errors import CommandError
from shardline._offline import prefixes
from shardline_router.core.errors import excerpt

MAX_LINE_CHARACTERS = 64 << 20
MAX_ID_CHARACTERS = 1024
URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
)
# The fields that make a prompt, in the order in which it has them.
_PROMPT = (
    "model",
    "adapters",
    "cache_salt",
    "tools",
    "instructions",
    "messages",
    "prompt",
    "input",
)
# surrogateescape would raise on bad UTF-16. No text that decodes can have a lone surrogate.
_UNDECODABLE = "\udcff"
codecs.register_error("shardline.mark", lambda error: (_UNDECODABLE, error.end))


class LineError(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        self.details = {"code": code, "message": message, "param": param}


@dataclass
class Line:
    number: int  # from 1, as in an editor
    digest: bytes  # of its text
    custom_id: str | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    error: LineError | None = None

    @property
    def id(self) -> str:
        """Ties a result to its line. Only a bad line's depends on where it is: it may be a copy."""
        place = f"_{self.number}" if self.error else ""
        return f"batch_req_{self.digest.hex()}{place}"

    @property
    def sort_key(self) -> bytes:
        return prefixes.sort_key(
            to_json([self.body[name] for name in _PROMPT if name in self.body])
        )


def read(path: Path) -> Iterator[Line]:
    """Yields every line that is not blank."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            for number, text in enumerate(
                _texts(io.TextIOWrapper(file, encoding, "shardline.mark"))
            ):
                is_whole = len(text.removesuffix("\n")) <= MAX_LINE_CHARACTERS
                # Files that were joined have a BOM in the middle.
                if (text := text.lstrip("\ufeff").strip()) or not is_whole:
                    yield _parse(number + 1, text, is_whole)
    except OSError as error:
        raise CommandError(f"cannot read --input {path}: {error.strerror}") from None


def _texts(file: io.TextIOBase) -> Iterator[str]:
    """Of a line that is too long, only the start is held in memory."""
    while rest := file.readline(MAX_LINE_CHARACTERS + 1):
        yield rest
        while rest and not rest.endswith("\n"):
            rest = file.readline(1 << 20)


def _parse(number: int, text: str, is_whole: bool) -> Line:
    data = text.encode(errors="replace")
    line = Line(number, hashlib.sha256(data).digest()[:16])
    try:
        if not is_whole:
            raise LineError("line_too_long", f"a line may have {MAX_LINE_CHARACTERS} characters")
        try:
            request = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            reason = str(error).replace("line 1 ", "")
            raise LineError(
                "invalid_json_line", f"this is not one line of JSON: {reason}"
            ) from None
        _check(request, line)
        if _UNDECODABLE in text:
            column = text.index(_UNDECODABLE) + 1
            raise LineError("invalid_encoding", f"column {column} is not UTF-8; save it as that")
    except LineError as error:
        line.error = error
    return line


def _check(request: Any, line: Line) -> None:
    def invalid(name: str, expected: str, value: object) -> LineError:
        if value is None:
            return LineError(
                "missing_required_parameter", f"`{name}` is missing: give {expected}", name
            )
        return LineError(
            "invalid_value", f"`{name}` must be {expected}, not {excerpt(value)}", name
        )

    if not isinstance(request, dict):
        raise LineError(
            "invalid_json_line",
            "each line must be one object, with a `custom_id`, a `url` and a `body`",
        )
    custom_id, method, url, body = map(request.get, ("custom_id", "method", "url", "body"))
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_ID_CHARACTERS):
        raise invalid("custom_id", f"a string of 1 to {MAX_ID_CHARACTERS} characters", custom_id)
    line.custom_id = custom_id
    if method is not None and str(method).upper() != "POST":
        raise invalid("method", "POST", method)
    if url not in URLS:
        raise invalid("url", f"one of {', '.join(URLS)}", url)
    if not isinstance(body, dict):
        raise invalid("body", "an object", body)
    if body.get("stream"):
        raise invalid("body.stream", "false in a batch", body["stream"])
    if not isinstance(body.get("model"), str | None):
        raise invalid("body.model", "a string", body["model"])
    line.url, line.body = url, body
