"""Builds a tokenizer that splits text as a SentencePiece model does."""

from itertools import groupby
from typing import Any

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

from shardline_proto.tokenizer_files import NORMAL, UNKNOWN, USER_DEFINED, Vocabulary
from shardline_router.text import building

_UNIGRAM, _BPE = 1, 2
_NEVER = -1e6  # the Unigram score of a token that plain text should not become
_LAST_PRIVATE_CHARACTER = 0x10FFFD


def why_unsupported(model: Any) -> str | None:
    if model.trainer_spec.model_type not in (_UNIGRAM, _BPE):
        return "a `model_type` other than BPE or Unigram"
    if model.trainer_spec.treat_whitespace_as_suffix:
        return "`treat_whitespace_as_suffix`"
    if not model.normalizer_spec.escape_whitespaces:
        return "`escape_whitespaces` false"
    return None


def build(vocabulary: Vocabulary, add_prefix_space: bool, legacy: bool) -> tokenizers.Tokenizer:
    """With `legacy`, the text after each added token gets a prefix space too."""
    model, tokens = vocabulary.sentencepiece, vocabulary.tokens()
    pieces = [piece for id, piece in enumerate(model.pieces) if tokens[id] == piece.piece]
    scores = {piece.piece: piece.score for piece in pieces if piece.type == NORMAL}
    user_defined = [piece.piece for piece in pieces if piece.type == USER_DEFINED]
    unknown = next(id for id, piece in enumerate(model.pieces) if piece.type == UNKNOWN)
    is_bpe, byte_fallback = model.trainer_spec.model_type == _BPE, model.trainer_spec.byte_fallback
    if is_bpe:
        ids = {text: id for id, text in tokens.items()}
        merges = building.derive_merges(ids, {text: -score for text, score in scores.items()})
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.BPE(
                ids, merges, unk_token=tokens[unknown], fuse_unk=True, byte_fallback=byte_fallback,
                ignore_merges=bool(user_defined),  # No merge leads to a user-defined piece.
            )
        )  # fmt: skip
    else:
        # Other scores are negative, so a user-defined piece wins, and a longer one more so.
        scores |= {piece: 0.1 * (len(piece.encode()) - 1) for piece in user_defined}
        names = (tokens.get(id, f"[PAD{id}]") for id in range(max(tokens) + 1))
        scored = [(name, scores.get(name, _NEVER)) for name in names]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, unknown, byte_fallback))

    tokenizer.normalizer = normalizers.Sequence(
        _cleaning(model.normalizer_spec, user_defined)
        + building.escaping_spaces(add_prefix_space and legacy)
    )
    splits: list[pre_tokenizers.PreTokenizer] = []
    if add_prefix_space and not legacy:
        splits.append(pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
    if user_defined and is_bpe:
        splits.append(pre_tokenizers.Split(Regex(_longest_of(user_defined)), "isolated"))
    if byte_fallback and (user_defined or not is_bpe):
        # These models look text up whole, and would take the text "<0x41>" for the byte's token.
        splits.append(pre_tokenizers.Split(Regex("<(?=0x[0-9A-F]{2}>)"), "merged_with_previous"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    tokenizer.decoder = building.sentencepiece_decoder(add_prefix_space)
    return tokenizer


def _cleaning(spec: Any, user_defined: list[str]) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        mapping = normalizers.Precompiled(spec.precompiled_charsmap)
        # User-defined pieces are exempt from the mapping, so they pass it as private characters.
        exempt = [piece for piece in user_defined if mapping.normalize_str(piece) != piece]
        stand_ins = [
            (piece, chr(_LAST_PRIVATE_CHARACTER - index))
            for index, piece in enumerate(sorted(exempt, key=len, reverse=True))
            if "▁" not in piece  # which the text has as a space until later
        ]
        steps += [normalizers.Replace(piece, stand_in) for piece, stand_in in stand_ins]
        steps.append(mapping)
        steps += [normalizers.Replace(stand_in, piece) for piece, stand_in in stand_ins]
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        steps.append(normalizers.Replace(Regex(r"\A | \z"), ""))
    return steps


def _longest_of(texts: list[str]) -> str:
    """A pattern in the shape of a trie, as trying Gemma's thousands of pieces in turn is slow."""
    options = [
        rf"\x{{{ord(first):X}}}" + _longest_of([text[1:] for text in group])
        for first, group in groupby(sorted(filter(None, texts)), key=lambda text: text[0])
    ]
    return f"(?:{'|'.join(options)})" + "?" * ("" in texts) if options else ""
