"""Reads the text of each token id, from a folder's tokenizer or from a GGUF file."""

from pathlib import Path

from shardline_proto import gguf_header, tokenizer_files
from shardline_proto.checkpoint_files import find_tokenizer
from shardline_proto.text_files import FileError, read_settings
from shardline_shard.common.errors import LoadError
from shardline_shard.weights.gguf.files import read_metadata


def tokenizer_digest(path: Path) -> str:
    """The hash that the router compares with its own; empty if there is no tokenizer."""
    if path.is_file():
        return gguf_header.tokenizer_digest(read_metadata(path).values)
    try:
        return tokenizer_files.digest(file) if (file := find_tokenizer(path)) else ""
    except FileError as error:
        raise LoadError(str(error)) from None


def read_vocabulary(path: Path) -> dict[int, str]:
    try:
        if path.is_file():
            return dict(enumerate(read_metadata(path).values["tokenizer.ggml.tokens"]))
        if (file := find_tokenizer(path)) and file.name != "tokenizer.json":
            return tokenizer_files.read(file).tokens()
        tokenizer = read_settings(path / "tokenizer.json")
        vocab = tokenizer["model"]["vocab"]
        if isinstance(vocab, dict):
            tokens = {id: text for text, id in vocab.items()}
        else:  # a Unigram tokenizer lists (text, score) pairs
            tokens = {id: text for id, (text, _) in enumerate(vocab)}
        return tokens | {
            added["id"]: added["content"] for added in tokenizer.get("added_tokens", ())
        }
    except FileError as error:
        raise LoadError(str(error)) from None
    except (LoadError, OSError, ValueError, LookupError, TypeError):
        raise LoadError(f"{path} has no tokenizer that can be read") from None
