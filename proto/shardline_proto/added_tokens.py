"""Reads the tokens that a folder's settings add to its tokenizer.model or tiktoken.model."""

import reprlib
from pathlib import Path
from typing import Any, NamedTuple

from shardline_proto.checkpoint_files import MAX_VOCAB_SIZE
from shardline_proto.text_files import FileError, read_settings


class AddedToken(NamedTuple):
    """A token that is found in the raw text, before the rest is tokenized."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


def from_settings(path: Path) -> dict[int, AddedToken]:
    """Reads `added_tokens_decoder` from a tokenizer_config.json."""
    entries = read_settings(path).get("added_tokens_decoder") or {}
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise FileError(
            f"{path}: `added_tokens_decoder` must map ids to objects; download it again"
        )
    return _checked(
        path,
        [
            (int(id) if id.isdecimal() and len(id) < 20 else id, entry)
            for id, entry in entries.items()
        ],
    )


def from_older_file(path: Path) -> dict[int, AddedToken]:
    """Reads an added_tokens.json."""
    return _checked(path, [(id, {"content": text}) for text, id in read_settings(path).items()])


def _checked(path: Path, entries: list[tuple[Any, dict[str, Any]]]) -> dict[int, AddedToken]:
    tokens: dict[int, AddedToken] = {}
    seen = set()
    for id, entry in entries:
        text = entry.get("content")
        if type(id) is not int or not 0 <= id < MAX_VOCAB_SIZE:
            fault = f"needs an id below {MAX_VOCAB_SIZE:,}, not {reprlib.repr(id)}"
        elif not is_token_text(text):
            fault = "is not a text"
        elif id in tokens or text in seen:
            fault = f"or its id {id} is there twice"
        else:
            flags = (bool(entry.get(flag)) for flag in AddedToken._fields[1:])
            tokens[id] = AddedToken(entry["content"], *flags)
            seen.add(text)
            continue
        raise FileError(f"{path}: the added token {reprlib.repr(text)} {fault}; correct the file")
    return tokens


def is_token_text(value: Any) -> bool:
    """JSON can hold half of a surrogate pair, which is no text."""
    return (
        isinstance(value, str) and value != "" and value.encode(errors="ignore").decode() == value
    )
