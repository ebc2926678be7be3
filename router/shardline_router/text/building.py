"""The parts from which a tokenizer is built, where there is no tokenizer.json to describe it."""

from collections.abc import Mapping

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

Merges = list[tuple[str, str]]

_MAX_TOKEN_LENGTH = 4096  # Finding a token's merges takes the square of its length.


def derive_merges(ids: dict[str, int], ranks: Mapping[str, float]) -> Merges:
    """Any two tokens that join into one in `ranks` are a merge. The lowest rank merges first."""
    if max(map(len, ranks), default=0) > _MAX_TOKEN_LENGTH:
        raise ValueError(f"a token is longer than {_MAX_TOKEN_LENGTH:,} characters")
    ranked = sorted(
        (rank, -cut, ids[token], token)
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    return [(token[:-cut], token[-cut:]) for _, cut, _, token in ranked]


def byte_level(
    ids: dict[str, int], merges: Merges, patterns: list[str], ignore_merges: bool
) -> tokenizers.Tokenizer:
    """With `ignore_merges`, a word that is in the vocabulary skips the merges, as in tiktoken."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, ignore_merges=ignore_merges)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def escaping_spaces(add_prefix_space: bool) -> list[normalizers.Normalizer]:
    """SentencePiece writes a space as ▁, and may put one before the text."""
    return [*[normalizers.Prepend("▁")] * add_prefix_space, normalizers.Replace(" ", "▁")]


def sentencepiece_decoder(add_prefix_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * add_prefix_space)


def add_bos(tokenizer: tokenizers.Tokenizer, id: int, text: str) -> None:
    added = {"id": "bos", "ids": [id], "tokens": [text]}
    tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[added])
