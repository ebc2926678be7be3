"""Builds the tokenizer of a folder that has a tekken.json, tokenizer.model or tiktoken.model."""

from pathlib import Path
from typing import Any

import tokenizers

from shardline_proto import tokenizer_files
from shardline_proto.added_tokens import AddedToken
from shardline_proto.tokenizer_files import Vocabulary
from shardline_router.core.errors import StartupError
from shardline_router.text import building, sentencepiece
from shardline_router.text.split_patterns import SPLIT_PATTERNS


def convert(
    path: Path, settings: dict[str, Any], named: dict[str, str]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """`named` has the settings' `bos_token` and the like. The result adds the file's defaults."""
    vocabulary = tokenizer_files.read(path)
    if vocabulary.sentencepiece and (
        setting := sentencepiece.why_unsupported(vocabulary.sentencepiece)
    ):
        raise StartupError(f"{path}: {setting} is not supported; add the model's tokenizer.json")
    flags = {
        name: _flag(path, settings, name, default)
        for name, default in vocabulary.defaults.items()
        if isinstance(default, bool)
    }
    named = {name: text for name, text in vocabulary.defaults.items() if name not in flags} | named
    try:
        if vocabulary.sentencepiece:
            tokenizer = sentencepiece.build(vocabulary, flags["add_prefix_space"], flags["legacy"])
        else:
            tokenizer = _byte_level(vocabulary)
        _add_tokens(tokenizer, vocabulary, {*named.values(), *_more_special_tokens(settings)})
    except Exception as error:  # the tokenizers library raises no narrower type
        raise StartupError(f"{path} is damaged ({error}); download it again") from None
    bos = named.get("bos_token", "")
    if flags["add_bos_token"] and (id := tokenizer.token_to_id(bos)) is not None:
        building.add_bos(tokenizer, id, bos)
    return tokenizer, named


def _flag(path: Path, settings: dict[str, Any], name: str, default: bool) -> bool:
    if not isinstance(value := settings.get(name), bool | None):
        raise StartupError(f"{path.parent}: tokenizer_config.json's `{name}` must be true or false")
    return default if value is None else value


def _byte_level(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    ranks = {text: id for id, text in vocabulary.pieces.items()}
    ids = ranks | {token.content: id for id, token in vocabulary.added.items()}
    patterns = [vocabulary.pattern] if vocabulary.pattern else SPLIT_PATTERNS["kimi-k2"]
    return building.byte_level(ids, building.derive_merges(ranks, ranks), patterns, True)


def _more_special_tokens(settings: dict[str, Any]) -> list[str]:
    found = []
    for name in ("additional_special_tokens", "extra_special_tokens"):
        values = settings.get(name)
        values = list(values.values()) if isinstance(values, dict) else values
        for value in values if isinstance(values, list) else ():
            found.append(value.get("content") if isinstance(value, dict) else value)
    return [text for text in found if isinstance(text, str)]


def _add_tokens(tokenizer: tokenizers.Tokenizer, vocabulary: Vocabulary, special: set[str]) -> None:
    """Each is in the model's vocabulary already, which is how it keeps its id."""
    known = ((tokenizer.token_to_id(text), text) for text in special)
    added = {id: AddedToken(text) for id, text in known if id is not None} | vocabulary.added
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(
                token.content,
                special=token.special or token.content in special,
                normalized=False,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                single_word=token.single_word,
            )
            for _, token in sorted(added.items())
        ]
    )
