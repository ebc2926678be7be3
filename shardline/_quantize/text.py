"""Turns the user's files into calibration sequences, called passages."""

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

MIN_TOKENS = 2048
_EXCERPT_CHARACTERS = 8192  # long texts are cut into excerpts of about this size, then shuffled
_RECORD_FORMAT = (
    'each line must be {"text": "..."} or {"messages": [{"role": "...", "content": "..."}]}'
)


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
        json.dumps(record, ensure_ascii=False).encode()  # fails on a lone surrogate
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise CommandError(f"{where} is not valid JSON ({reason}); {_RECORD_FORMAT}") from None
    match record:
        case {"text": str(text)}:
            return Document(path, number, text)
        case {"messages": list(messages)} if all(
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and isinstance(message.get("content"), str | None)
            for message in messages
        ):
            # Dataset exports give every message every key, with null for the absent ones.
            given = ({k: v for k, v in message.items() if v is not None} for message in messages)
            return Document(path, number, [{"content": ""} | message for message in given])
    raise CommandError(f"{where} has no text; {_RECORD_FORMAT}")


def passages(
    documents: list[Document], tokenizer: Tokenizer, tokens: int, length: int
) -> list[list[int]]:
    """Samples passages of `length` tokens, at most `tokens` in all, the same on every run."""
    excerpts = [excerpt for document in documents for excerpt in _excerpts(document, tokenizer)]
    random.Random(0).shuffle(excerpts)
    # A model that was trained with a BOS needs it at the start of every passage.
    plain, with_special = (tokenizer.encode("a", special) for special in (False, True))
    prefix = with_special[: with_special.index(plain[0])]
    ids: list[int] = []
    for excerpt in excerpts:
        if len(ids) >= tokens:
            break
        ids += tokenizer.encode(excerpt, False)
    step = length - len(prefix)
    count = min(tokens // length, len(ids) // step)
    if len(ids) < MIN_TOKENS or not count:
        names = ", ".join(dict.fromkeys(str(document.path) for document in documents))
        raise CommandError(
            f"there are {len(ids):,} tokens in {names}, and at least "
            f"{max(MIN_TOKENS, length):,} are needed; add more text"
        )
    return [prefix + ids[index * step : (index + 1) * step] for index in range(count)]


def _excerpts(document: Document, tokenizer: Tokenizer) -> Iterator[str]:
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
        # Cut at the end of a line, if one is near.
        stop = (
            text.find("\n", start + _EXCERPT_CHARACTERS, start + 2 * _EXCERPT_CHARACTERS) + 1
            or start + 2 * _EXCERPT_CHARACTERS
        )
        yield text[start:stop].removesuffix("\n") + "\n"
        start = stop
