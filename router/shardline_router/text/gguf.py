"""The tokenizer and the chat template that a GGUF file carries."""

import logging
import reprlib
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from tokenizers import AddedToken, normalizers

from shardline_proto import gguf_header
from shardline_proto.checkpoint_files import MAX_VOCAB_SIZE
from shardline_proto.tokenizer_files import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from shardline_router.core.errors import StartupError
from shardline_router.text import building
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.split_patterns import SPLIT_PATTERNS
from shardline_router.text.vocabulary import LoadedTokenizer

_NO_TOKEN = (-1, 2**32 - 1)

# With these pre-tokenizers, a text starts with a BOS unless the file says otherwise.
_ADD_BOS = ("llama-bpe", "llama3", "llama-v3", "lfm2", "tekken", "pixtral")
# With these, a word that is in the vocabulary skips the merges.
_IGNORE_MERGES = (*_ADD_BOS, "smaug-bpe", "glm4", "gpt-4o", "kimi-k2")
# A GGUF file names one EOS token, but a chat model may end its turn with any of these.
_END_OF_TURN_TOKENS = (
    "<|end|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>",
    "<|return|>", "<|call|>",  # gpt-oss
    "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",  # Gemma
    "<｜end▁of▁sentence｜>",  # DeepSeek
    "[EOS]", "[EOT]",  # Kimi
)  # fmt: skip
# These end a turn only in some families. GLM starts the next turn, and Gemma's </s> is HTML.
_END_OF_TURN_BY_RULE = {
    "glm4": ("<|user|>", "<|observation|>"),
    "tekken": ("</s>",),
    "pixtral": ("</s>",),
}

log = logging.getLogger(__name__)


def from_gguf(path: Path) -> LoadedTokenizer:
    try:
        metadata = gguf_header.read(path).metadata
        return _load(path, metadata)
    except gguf_header.GgufError as error:
        raise StartupError(str(error)) from None
    except jinja2.TemplateError as error:
        raise StartupError(f"{path}: the chat template is broken: {error}") from None
    except StartupError:
        raise
    except Exception as error:  # the tokenizers library raises no narrower type
        raise StartupError(
            f"{path} has no usable tokenizer ({error!r}); of a split file, give the first part"
        ) from None


def _load(path: Path, metadata: dict[str, Any]) -> LoadedTokenizer:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, model, pre = fields["tokens"], fields["model"], fields.get("pre")
    kinds = fields.get("token_type") or [NORMAL] * len(tokens)
    ids = {token: id for id, token in reversed(list(enumerate(tokens)))}
    if model == "llama":
        ranks = {token: -fields["scores"][id] for token, id in ids.items() if kinds[id] == NORMAL}
        merges = building.derive_merges(ids, ranks)
        tokenizer = _sentencepiece(ids, merges, fields.get("add_space_prefix", True))
    elif model == "gemma4":
        tokenizer = _sentencepiece(ids, _listed_merges(fields), add_prefix_space=False)
    elif model == "gpt2" and pre in SPLIT_PATTERNS:
        tokenizer = _byte_level(ids, kinds, fields)
    else:
        raise StartupError(
            f"{path}: the tokenizer {model!r} with `tokenizer.ggml.pre` {pre!r} is not supported, "
            f"only 'llama', 'gemma4', and 'gpt2' with {', '.join(SPLIT_PATTERNS)}"
        )
    # Phi-3's added tokens absorb the white space that follows them.
    strips_right = model == "llama" and metadata.get("general.architecture") == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != USER_DEFINED,
                normalized=False,
                rstrip=strips_right and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )

    special = {name: _special_id(path, fields, name) for name in ("bos", "eos", "eot", "eom")}
    named = {
        f"{name}_token": tokens[id] for name in ("bos", "eos") if (id := special[name]) is not None
    }
    bos = named.get("bos_token")
    # Gemma 4 needs its BOS, although its first GGUF files say that it has none.
    adds_bos = model == "gemma4" or fields.get("add_bos_token", model == "llama" or pre in _ADD_BOS)
    if adds_bos and bos and special["bos"] is not None:
        building.add_bos(tokenizer, special["bos"], bos)
    eos_ids = [special[name] for name in ("eos", "eot", "eom")] + _end_of_turn_ids(ids, kinds, pre)
    template = metadata.get("tokenizer.chat_template")
    for_tools = metadata.get("tokenizer.chat_template.tool_use")
    return LoadedTokenizer(
        tokenizer,
        gguf_header.tokenizer_digest(metadata),
        ChatTemplate(template, named, for_tools) if template else None,
        named,
        [id for id in eos_ids if isinstance(id, int)],
    )


def _special_id(path: Path, values: dict[str, Any], name: str) -> int | None:
    id, count = values.get(f"{name}_token_id"), len(values["tokens"])
    if id is None or id in _NO_TOKEN:
        return None
    if type(id) is not int or not 0 <= id < MAX_VOCAB_SIZE:
        raise StartupError(
            f"{path}: `tokenizer.ggml.{name}_token_id` must be a token id below {count:,}, "
            f"not {reprlib.repr(id)}"
        )
    if id >= count:
        log.warning(
            "%s: `tokenizer.ggml.%s_token_id` %d is no token, and is ignored", path, name, id
        )
        return None
    return id


def _end_of_turn_ids(ids: dict[str, int], kinds: list[int], pre: str | None) -> list[int]:
    names = (*_END_OF_TURN_TOKENS, *_END_OF_TURN_BY_RULE.get(pre or "", ()))
    found = {name: ids[name] for name in names if name in ids and kinds[ids[name]] != NORMAL}
    if {"<|return|>", "<|call|>"} <= found.keys():
        found.pop("<|end|>", None)  # In gpt-oss, it ends the reasoning, and the answer follows.
    return list(found.values())


def _listed_merges(fields: dict[str, Any]) -> building.Merges:
    return [(left, right) for left, _, right in (pair.partition(" ") for pair in fields["merges"])]


def _byte_level(
    ids: dict[str, int], kinds: list[int], fields: dict[str, Any]
) -> tokenizers.Tokenizer:
    if (pre := fields["pre"]) == "kimi-k2":
        # Its files may have no merges. As in tiktoken, a token's id is its rank.
        ranks = {token: id for token, id in ids.items() if kinds[id] == NORMAL}
        merges = building.derive_merges(ranks, ranks)
    else:
        merges = _listed_merges(fields)
    tokenizer = building.byte_level(ids, merges, SPLIT_PATTERNS[pre], pre in _IGNORE_MERGES)
    # The original tokenizers do this, but only newer files record it.
    if fields.get("normalizer.nfc", "qwen" in pre or pre == "minimax-m2"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(
    ids: dict[str, int], merges: building.Merges, add_prefix_space: bool
) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(building.escaping_spaces(add_prefix_space))
    tokenizer.decoder = building.sentencepiece_decoder(add_prefix_space)
    return tokenizer
