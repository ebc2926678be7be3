"""The tokenizer and the chat template that a GGUF file carries."""

import logging
import reprlib
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from shardline_proto import gguf_header
from shardline_proto.checkpoint_files import MAX_VOCAB_SIZE
from shardline_router.core.errors import StartupError
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.vocabulary import LoadedTokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # GGUF's token types
_NO_TOKEN = (-1, 2**32 - 1)

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_word(digits: str) -> list[str]:
    return [rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"]


def _by_case(ending: str, digits: str) -> list[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return [rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"]


# A GGUF file has only the name of its pre-tokenizer, so the patterns must be listed here.
_PRE_TOKENIZERS = {
    name: patterns
    for names, patterns in {
        "gpt-2 phi-2": [_GPT2],
        "refact starcoder smollm": [r"\p{N}", _GPT2],
        "llama-bpe llama3 llama-v3 smaug-bpe dbrx": _by_word(r"\p{N}{1,3}"),
        "qwen2 deepseek-r1-qwen": _by_word(r"\p{N}"),
        "gpt-4o minimax-m2": _by_case(f"{_CONTRACTION}?", r"\p{N}{1,3}"),
        "tekken": _by_case("", r"\p{N}"),
    }.items()
    for name in names.split()
}
# With these pre-tokenizers, a word that is in the vocabulary skips the merges.
_IGNORE_MERGES = ("llama-bpe", "llama3", "llama-v3", "tekken")
# A GGUF file names one EOS token, but a chat model may end its turn with any of these.
_END_OF_TURN_TOKENS = (
    "<|end|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
)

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
    kinds = fields.get("token_type") or [_NORMAL] * len(tokens)
    if model == "llama":
        tokenizer = _sentencepiece(
            tokens, fields["scores"], kinds, fields.get("add_space_prefix", True)
        )
    elif model == "gpt2" and pre in _PRE_TOKENIZERS:
        tokenizer = _byte_level(tokens, fields["merges"], pre)
    else:
        raise StartupError(
            f"{path}: the tokenizer {model!r} with `tokenizer.ggml.pre` {pre!r} is not supported, "
            f"only 'llama', and 'gpt2' with {', '.join(_PRE_TOKENIZERS)}"
        )
    # Phi-3's added tokens absorb the white space that follows them.
    strips_right = model == "llama" and metadata.get("general.architecture") == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=strips_right and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )

    special = {name: _special_id(path, fields, name) for name in ("bos", "eos", "eot", "eom")}
    named = {
        f"{name}_token": tokens[id] for name in ("bos", "eos") if (id := special[name]) is not None
    }
    bos = named.get("bos_token")
    if bos and fields.get("add_bos_token", model == "llama" or pre in _IGNORE_MERGES):
        added = {"id": "bos", "ids": [special["bos"]], "tokens": [bos]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[added])
    eos_ids = [special[name] for name in ("eos", "eot", "eom")]
    eos_ids += [
        id
        for id in map(tokenizer.token_to_id, _END_OF_TURN_TOKENS)
        if id is not None and kinds[id] != _NORMAL
    ]
    template = metadata.get("tokenizer.chat_template")
    for_tools = metadata.get("tokenizer.chat_template.tool_use")
    return LoadedTokenizer(
        tokenizer,
        gguf_header.tokenizer_digest(metadata),
        ChatTemplate(template, named, for_tools) if template else None,
        bos,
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


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: id for id, token in reversed(list(enumerate(tokens)))}


def _byte_level(tokens: list[str], merges: list[str], pre: str) -> tokenizers.Tokenizer:
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(_ids(tokens), pairs, ignore_merges=pre in _IGNORE_MERGES)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PRE_TOKENIZERS[pre]),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    if "qwen" in pre or pre == "minimax-m2":
        # The original tokenizers do this, but GGUF does not record it.
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(
    tokens: list[str], scores: list[float], kinds: list[int], add_prefix_space: bool
) -> tokenizers.Tokenizer:
    """Any two tokens that join into a third are a merge, ranked by the third's score."""
    ids = _ids(tokens)
    ranked = sorted(
        (-scores[id], -cut, id)
        for token, id in ids.items()
        if kinds[id] == _NORMAL
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    pairs = [(tokens[id][:-cut], tokens[id][-cut:]) for _, cut, id in ranked]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * add_prefix_space + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * add_prefix_space)
    return tokenizer
