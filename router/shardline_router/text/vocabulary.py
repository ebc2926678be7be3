"""Reads the tokenizer, the chat template and the EOS tokens from a transformers folder."""

import hashlib
import logging
import reprlib
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from shardline_proto.checkpoint_files import MAX_VOCAB_SIZE, is_present, missing_tokenizer
from shardline_router.core.errors import StartupError
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.files import read_settings, read_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedTokenizer:
    tokenizer: tokenizers.Tokenizer
    digest: str  # Shards report theirs too, so a router with another tokenizer is refused.
    template: ChatTemplate | None
    bos: str | None
    eos_ids: list[int]


def from_folder(folder: Path, settings_path: Path | None = None) -> LoadedTokenizer:
    tokenizer = read_tokenizer(folder)
    if settings_path and not is_present(settings_path):
        raise StartupError(f"--tokenizer-config-path {settings_path}: there is no such file")
    settings = read_settings(settings_path or folder / "tokenizer_config.json")
    special_tokens = {
        name: text
        for source in (read_settings(folder / "special_tokens_map.json"), settings)
        for name, value in source.items()
        if name.endswith("_token")
        and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
    }
    eos_ids = [tokenizer.token_to_id(special_tokens.get("eos_token", ""))]
    for id in dict.fromkeys(read_eos_ids(folder)):
        # It still ends a reply, as the model may have more tokens than tokenizer.json.
        if tokenizer.id_to_token(id) is None:
            log.warning("%s: `eos_token_id` %d is not in the tokenizer", folder, id)
        eos_ids.append(id)
    return LoadedTokenizer(
        tokenizer,
        hashlib.sha256((folder / "tokenizer.json").read_bytes()).hexdigest(),
        ChatTemplate.load(folder, settings, special_tokens, settings_path),
        special_tokens.get("bos_token"),
        [id for id in eos_ids if id is not None],
    )


def read_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    if not is_present(path := folder / "tokenizer.json"):
        raise StartupError(missing_tokenizer(str(folder), [p.name for p in folder.glob("*")]))
    source = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises no narrower type
        raise StartupError(f"{path} is not a tokenizer ({error}); download it again") from None
    if not 0 <= max(tokenizer.get_vocab().values(), default=-1) < MAX_VOCAB_SIZE:
        raise StartupError(f"{path}: `vocab` must have tokens, with ids below {MAX_VOCAB_SIZE:,}")
    return tokenizer


def read_eos_ids(folder: Path) -> list[int]:
    ids = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        value = read_settings(path).get("eos_token_id")
        for id in value if isinstance(value, list) else [value]:
            if id is None or id == -1:  # both mean that there is none
                continue
            if type(id) is not int or not 0 <= id < MAX_VOCAB_SIZE:
                raise StartupError(
                    f"{path}: `eos_token_id` must be a token id below {MAX_VOCAB_SIZE:,}, or a "
                    f"list of them, not {reprlib.repr(id)}"
                )
            ids.append(id)
    return ids
