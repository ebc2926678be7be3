"""Reads the vocabulary of a folder that has no tokenizer.json, for the router and the shards."""

import binascii
import hashlib
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardline_proto import added_tokens
from shardline_proto.added_tokens import AddedToken
from shardline_proto.byte_level import BYTE_OF, spell
from shardline_proto.checkpoint_files import MAX_VOCAB_SIZE
from shardline_proto.text_files import FileError, read_bytes, read_settings, read_text

# SentencePiece's types of piece, which GGUF has too.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4

# Up to version 7, a tekken.json may leave its special tokens out, and then it has these.
_TEKKEN_SPECIAL_TOKENS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]",
    "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
)  # fmt: skip
_KIMI_RESERVED_TOKENS = 256


@dataclass(frozen=True)
class Vocabulary:
    pieces: dict[int, str]  # by id, and spelled as a tokenizer.json would spell them
    added: dict[int, AddedToken]  # These replace any pieces with the same ids.
    defaults: dict[str, Any]  # for the settings that tokenizer_config.json leaves out
    pattern: str | None = None  # how a tekken.json splits text into words
    sentencepiece: Any = None  # a tokenizer.model's `ModelProto`

    def tokens(self) -> dict[int, str]:
        return self.pieces | {id: token.content for id, token in self.added.items()}


def read(path: Path) -> Vocabulary:
    """Reads any of `TOKENIZER_FILES` but a tokenizer.json, or raises `FileError`."""
    readers = {
        "tekken.json": _tekken,
        "tokenizer.model": _sentencepiece,
        "tiktoken.model": _tiktoken,
        "vocab.txt": _wordpiece,
    }
    try:
        return readers[path.name](path)
    except KeyError as error:
        raise FileError(f"{path} is damaged (it lacks {error}); download it again") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise FileError(f"{path} is damaged ({str(error)[:200]}); download it again") from None


def digest(path: Path) -> str:
    """A hash of any of the tokenizer files, and of the tokens that its folder adds to it."""
    added = repr(sorted(tokens.items())) if (tokens := _added_to(path)) else ""
    return hashlib.sha256(read_bytes(path) + added.encode()).hexdigest()


def _added_to(path: Path) -> dict[int, AddedToken]:
    if path.suffix == ".json":  # these files hold all of their tokens
        return {}
    tokens = added_tokens.from_settings(path.with_name("tokenizer_config.json"))
    if tokens or path.name == "tiktoken.model":
        return tokens
    return added_tokens.from_older_file(path.with_name("added_tokens.json"))


def _tekken(path: Path) -> Vocabulary:
    values = read_settings(path)
    config = values["config"]
    size, first = config["default_vocab_size"], config["default_num_special_tokens"]
    if not (type(size) is type(first) is int and 0 <= first < size <= MAX_VOCAB_SIZE):
        raise ValueError(
            "`default_vocab_size` must be above `default_num_special_tokens`, and at most "
            f"{MAX_VOCAB_SIZE:,}"
        )
    if not isinstance(config["pattern"], str):
        raise ValueError("`pattern` must be a text")
    # The file has more tokens than the model uses.
    entries = values["vocab"][: size - first]
    if len(entries) < size - first:
        raise ValueError("`vocab` has fewer tokens than `default_vocab_size` needs")
    pieces = _ranked([(entry["token_bytes"], entry["rank"]) for entry in entries], first)

    if (listed := values.get("special_tokens")) is not None:
        named = {entry["rank"]: entry["token_str"] for entry in listed}
    elif re.fullmatch(r"v[1-7]", str(config["version"])):
        named = dict(enumerate(listed := _TEKKEN_SPECIAL_TOKENS))
    else:
        raise ValueError("after version 7, it must have `special_tokens`")
    names = [named.get(id, f"<SPECIAL_{id}>") for id in range(first)]
    if (
        len(named.keys() & range(first)) < len(listed)
        or not all(map(added_tokens.is_token_text, names))
        or len(set(names)) < first
    ):
        raise ValueError(f"`special_tokens` must be distinct, with distinct ranks below {first}")
    return Vocabulary(
        pieces,
        {id: AddedToken(name, special=True) for id, name in enumerate(names)},
        {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True},
        pattern=config["pattern"],
    )


def _tiktoken(path: Path) -> Vocabulary:
    lines = read_text(path).splitlines()
    settings = path.with_name("tokenizer_config.json")
    # The file does not say how to split words, so another maker's would be read wrongly.
    if (name := read_settings(settings).get("tokenizer_class")) not in (None, "TikTokenTokenizer"):
        raise FileError(
            f"{settings}: a tiktoken.model is read only for Kimi's `tokenizer_class`, "
            f"TikTokenTokenizer, not {reprlib.repr(name)}; add the model's tokenizer.json"
        )
    rows = [row for line in lines if (row := line.split())]
    if len(rows) + _KIMI_RESERVED_TOKENS > MAX_VOCAB_SIZE:
        raise ValueError(f"it has more than {MAX_VOCAB_SIZE:,} tokens")
    if bad := next((row for row in rows if len(row) != 2 or not row[1].isdecimal()), None):
        raise ValueError(f"the line {reprlib.repr(' '.join(bad))} is not a token and its rank")
    pieces = _ranked([(token, int(rank)) for token, rank in rows], 0)
    if not (added := _added_to(path)):
        raise FileError(
            f"{path} needs the special tokens in `added_tokens_decoder` of {settings}; "
            "download that file too"
        )
    reserved = range(len(pieces), len(pieces) + _KIMI_RESERVED_TOKENS)
    if min(added) not in reserved:
        raise FileError(
            f"{path} has {len(pieces):,} tokens, but the special tokens of {settings} start at "
            f"{min(added):,}; download both again"
        )
    return Vocabulary(
        pieces,
        {id: AddedToken(f"<|reserved_token_{id}|>", special=True) for id in reserved} | added,
        {"bos_token": "[BOS]", "eos_token": "[EOS]", "add_bos_token": False},
    )


def _wordpiece(path: Path) -> Vocabulary:
    # `splitlines` would also split at characters that are tokens here, such as U+2028.
    lines = re.split(r"\r?\n", read_text(path).rstrip("\r\n"))
    if len(lines) > MAX_VOCAB_SIZE:
        raise ValueError(f"it has more than {MAX_VOCAB_SIZE:,} tokens")
    defaults = {
        f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")
    }
    return Vocabulary(dict(enumerate(lines)), _added_to(path), defaults)


def _ranked(entries: list[tuple[str, int]], first_id: int) -> dict[int, str]:
    """Reads tiktoken's pairs of a token in base64 and its rank."""
    pieces = {
        first_id + rank: spell(binascii.a2b_base64(token, strict_mode=True))
        for token, rank in entries
    }
    if sorted(pieces) != list(range(first_id, first_id + len(entries))):
        raise ValueError("its ranks must count up from 0")
    if len(distinct := set(pieces.values())) < len(pieces):
        raise ValueError("a token is there twice")
    if not distinct.issuperset(BYTE_OF):
        raise ValueError("it must have a token for each of the 256 bytes")
    return pieces


def _sentencepiece(path: Path) -> Vocabulary:
    model = _sentencepiece_model(path)
    pieces = {id: piece.piece for id, piece in enumerate(model.pieces)}
    added = {
        id: AddedToken(piece.piece, special=True)
        for id, piece in enumerate(model.pieces)
        if piece.type in (UNKNOWN, CONTROL)
    }
    listed = _added_to(path)
    # As in transformers, a token that is a piece already keeps the piece's id.
    kept = {text: id for id, text in pieces.items() if id not in listed}
    added |= {kept.get(token.content, id): token for id, token in listed.items()}
    spec = model.trainer_spec
    named = {"bos_token": spec.bos_id, "eos_token": spec.eos_id, "unk_token": spec.unk_id}
    defaults: dict[str, Any] = {
        name: added[id].content for name, id in named.items() if id in added
    }
    defaults |= {
        "add_bos_token": True,
        "add_prefix_space": model.normalizer_spec.add_dummy_prefix,
        "legacy": True,
    }
    return Vocabulary(pieces, added, defaults, sentencepiece=model)


def _sentencepiece_model(path: Path) -> Any:
    # Most models do not need this library, and every start would wait for it.
    from google.protobuf.message import DecodeError
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    data = read_bytes(path)
    if re.match(rb"[\w+/]+=* 0\r?\n", data):
        raise FileError(
            f"{path} is in tiktoken's format, as Llama 3's is, and does not say how to split "
            "words; add the model's tokenizer.json"
        )
    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    except DecodeError:
        raise ValueError("it is not a whole SentencePiece model") from None
    # These come last, so a file that was cut off between two pieces lacks them.
    if not (model.HasField("trainer_spec") and model.HasField("normalizer_spec")):
        raise ValueError("it is not a whole SentencePiece model")
    if len(model.pieces) > MAX_VOCAB_SIZE:
        raise ValueError(f"it has more than {MAX_VOCAB_SIZE:,} pieces")
    if not all(isinstance(piece.piece, str) for piece in model.pieces):
        raise ValueError("a piece is not UTF-8")
    try:
        SentencePieceProcessor(model_proto=data)  # which checks the pieces and the normalizer
    except RuntimeError as error:
        raise ValueError(" ".join(str(error).split())) from None
    return model
