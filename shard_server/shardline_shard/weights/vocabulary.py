"""Reads the text of each token id, from a folder's tokenizer.json or from a GGUF file."""

import json
from pathlib import Path

from shardline_proto.checkpoint_files import is_present, why_unreadable
from shardline_shard.common.errors import LoadError
from shardline_shard.weights.gguf.files import read_metadata


def read_vocabulary(path: Path) -> dict[int, str]:
    if is_present(file := path / "tokenizer.json") and (reason := why_unreadable(file)):
        raise LoadError(reason)
    try:
        if path.is_file():
            return dict(enumerate(read_metadata(path).values["tokenizer.ggml.tokens"]))
        tokenizer = json.loads(file.read_bytes())
        vocab = tokenizer["model"]["vocab"]
        if isinstance(vocab, dict):
            tokens = {id: text for text, id in vocab.items()}
        else:  # a Unigram tokenizer lists (text, score) pairs
            tokens = {id: text for id, (text, _) in enumerate(vocab)}
        return tokens | {
            added["id"]: added["content"] for added in tokenizer.get("added_tokens", ())
        }
    except (LoadError, OSError, ValueError, LookupError, TypeError):
        raise LoadError(f"{path} has no tokenizer that can be read") from None
