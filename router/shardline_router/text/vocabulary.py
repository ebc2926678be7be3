"""A tokenizer and what goes with it, from a transformers folder."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from shardline_router.errors import StartupError
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.files import read_settings, read_text


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: tokenizers.Tokenizer
    digest: str
    template: ChatTemplate | None
    bos: str | None
    eos_ids: list[int]


def from_folder(folder: Path, settings_path: Path | None = None) -> Vocabulary:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise StartupError(
            f"{path} is missing; write it with transformers: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    source = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises no narrower type
        raise StartupError(f"{path} is not a tokenizer ({error}); download it again") from None

    settings = read_settings(settings_path or folder / "tokenizer_config.json")
    named = {
        name: text
        for source in (read_settings(folder / "special_tokens_map.json"), settings)
        for name, value in source.items()
        if name.endswith("_token")
        and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
    }
    ends = [tokenizer.token_to_id(named.get("eos_token", ""))]
    for name in ("generation_config.json", "config.json"):
        listed = read_settings(folder / name).get("eos_token_id")
        ends += listed if isinstance(listed, list) else [listed]
    return Vocabulary(
        tokenizer,
        hashlib.sha256(path.read_bytes()).hexdigest(),
        ChatTemplate.load(folder, settings, named, settings_path),
        named.get("bos_token"),
        [id for id in ends if isinstance(id, int) and id >= 0],
    )
