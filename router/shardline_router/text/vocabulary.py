"""Reads the tokenizer, the chat template and the EOS tokens from a transformers folder."""

import logging
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from shardline_proto import tokenizer_files
from shardline_proto.checkpoint_files import (
    MAX_VOCAB_SIZE,
    find_tokenizer,
    is_present,
    missing_tokenizer,
)
from shardline_router.core.errors import StartupError
from shardline_router.text import wordpiece
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.converted import convert
from shardline_router.text.files import as_startup_errors, read_settings, read_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedTokenizer:
    tokenizer: tokenizers.Tokenizer
    digest: str  # Shards report theirs too, so a router with another tokenizer is refused.
    template: ChatTemplate | None
    special_tokens: dict[str, str]  # `bos_token` and the like
    eos_ids: list[int]
    response_template: Any = None


@as_startup_errors()
def from_folder(folder: Path, settings_path: Path | None = None) -> LoadedTokenizer:
    path = _tokenizer_path(folder)
    if settings_path and not is_present(settings_path):
        raise StartupError(f"--tokenizer-config-path {settings_path}: there is no such file")
    settings = read_settings(settings_path or folder / "tokenizer_config.json")
    tokenizer, special_tokens = _read_tokenizer(path, settings)
    eos_ids = [tokenizer.token_to_id(special_tokens.get("eos_token", ""))]
    for id in dict.fromkeys(_read_eos_ids(folder)):
        # It still ends a reply, as the model may have more tokens than its tokenizer.
        if tokenizer.id_to_token(id) is None:
            log.warning("%s: `eos_token_id` %d is not in the tokenizer", folder, id)
        eos_ids.append(id)
    return LoadedTokenizer(
        tokenizer,
        tokenizer_files.digest(path),
        ChatTemplate.load(folder, settings, special_tokens, settings_path),
        special_tokens,
        [id for id in eos_ids if id is not None],
        settings.get("response_template"),
    )


@as_startup_errors()
def check_folder(folder: Path) -> None:
    """Raises what `from_folder` would, except about files that a flag may replace."""
    _read_eos_ids(folder)
    _read_tokenizer(_tokenizer_path(folder), {})


def _tokenizer_path(folder: Path) -> Path:
    if not (path := find_tokenizer(folder)):
        raise StartupError(missing_tokenizer(str(folder), [p.name for p in folder.glob("*")]))
    return path


def _read_tokenizer(
    path: Path, settings: dict[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Also returns the texts of `bos_token`, `eos_token` and the like."""
    older = read_settings(path.with_name("special_tokens_map.json"))
    if path.name == "tokenizer.json":
        return _read_json(path), _named_tokens(older, settings)
    # These files are incomplete without their own settings, so a replacement only overrides them.
    own = read_settings(path.with_name("tokenizer_config.json"))
    build = wordpiece.build if path.name == "vocab.txt" else convert
    return build(path, older | own | settings, _named_tokens(older, own, settings))


def _named_tokens(*sources: dict[str, Any]) -> dict[str, str]:
    return {
        name: text
        for source in sources
        for name, value in source.items()
        if name.endswith("_token")
        and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
    }


def _read_json(path: Path) -> tokenizers.Tokenizer:
    source = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises no narrower type
        raise StartupError(f"{path} is not a tokenizer ({error}); download it again") from None
    if not 0 <= max(tokenizer.get_vocab().values(), default=-1) < MAX_VOCAB_SIZE:
        raise StartupError(f"{path}: `vocab` must have tokens, with ids below {MAX_VOCAB_SIZE:,}")
    return tokenizer


def _read_eos_ids(folder: Path) -> list[int]:
    ids = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        values = read_settings(path)
        # A multimodal model has its language model's settings in a section.
        sections = [values, values.get("text_config")]
        found = [section.get("eos_token_id") for section in sections if isinstance(section, dict)]
        for id in (id for value in found for id in (value if isinstance(value, list) else [value])):
            if id is None or id == -1:  # both mean that there is none
                continue
            if type(id) is not int or not 0 <= id < MAX_VOCAB_SIZE:
                raise StartupError(
                    f"{path}: `eos_token_id` must be a token id below {MAX_VOCAB_SIZE:,}, or a "
                    f"list of them, not {reprlib.repr(id)}"
                )
            ids.append(id)
    return ids
