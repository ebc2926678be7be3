"""From the user's files to passages of tokens."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardline._errors import CommandError
from shardline_router.core.errors import RequestError
from shardline_router.core.request import Chat
from shardline_router.text.tokenizer import Tokenizer

LEAST_TOKENS = 2048
_PIECE = 8192  # characters of a long text that stay together
_RECORD = 'each line must be {"text": "..."} or {"messages": [{"role": "...", "content": "..."}]}'


@dataclass(frozen=True)
class Document:
    path: Path
    line: int
    content: str | list[dict[str, Any]]  # text, or a chat's messages


def read(path: Path) -> list[Document]:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read --text {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # as in UTF-16
        raise CommandError(f"{path} is not UTF-8 text; save it as UTF-8, uncompressed")
    if not text.strip():
        raise CommandError(f"{path} is empty; give text like that which the model will see")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [Document(path, 1, text.strip())]
    lines = enumerate(text.split("\n"), 1)
    return [_record(path, number, line) for number, line in lines if line.strip()]


def _record(path: Path, number: int, line: str) -> Document:
    where = f"{path}, line {number}"
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()  # JSON can spell half a character
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise CommandError(f"{where} is not valid JSON ({reason}); {_RECORD}") from None
    match record:
        case {"text": str(text)}:
            return Document(path, number, text)
        case {"messages": list(messages)} if all(
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and isinstance(message.get("content"), str | None)
            for message in messages
        ):
            # Exports of a dataset give every message every key.
            given = ({k: v for k, v in own.items() if v is not None} for own in messages)
            return Document(path, number, [{"content": ""} | own for own in given])
    raise CommandError(f"{where} has no text; {_RECORD}")


def passages(
    documents: list[Document], tokenizer: Tokenizer, tokens: int, length: int
) -> list[list[int]]:
    """At most `tokens`, from all over the documents, and the same ones every time."""
    pieces = [piece for document in documents for piece in _pieces(document, tokenizer)]
    random.Random(0).shuffle(pieces)
    # A model that was trained with a BOS needs it at the start of every passage.
    plain, marked = (tokenizer.encode("a", special) for special in (False, True))
    opening = marked[: marked.index(plain[0])]
    ids: list[int] = []
    for piece in pieces:
        if len(ids) >= tokens:
            break
        ids += tokenizer.encode(piece, False)
    step = length - len(opening)
    count = min(tokens // length, len(ids) // step)
    if len(ids) < LEAST_TOKENS or not count:
        names = ", ".join(dict.fromkeys(str(document.path) for document in documents))
        raise CommandError(
            f"there are {len(ids):,} tokens in {names}, and at least "
            f"{max(LEAST_TOKENS, length):,} are needed; add more text"
        )
    return [opening + ids[index * step : (index + 1) * step] for index in range(count)]


def _pieces(document: Document, tokenizer: Tokenizer) -> Iterator[str]:
    if not isinstance(text := document.content, str):
        where = f"{document.path}, line {document.line}"
        if tokenizer.template is None:
            raise CommandError(f'{where}: the model has no chat template; use "text"')
        try:
            text = tokenizer.template.render(Chat(text, add_generation_prompt=False))
        except RequestError as error:
            raise CommandError(f"{where}: {error}") from None
        except (LookupError, TypeError, AttributeError):
            raise CommandError(f"{where}: write tool calls as OpenAI's API does") from None
    start = 0
    while start < len(text):
        # At the end of a line, if one is near.
        stop = text.find("\n", start + _PIECE, start + 2 * _PIECE) + 1 or start + 2 * _PIECE
        yield text[start:stop].removesuffix("\n") + "\n"
        start = stop
