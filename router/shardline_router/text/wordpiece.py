"""Builds the tokenizer of a BERT or MPNet folder that has only a vocab.txt."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from shardline_proto import tokenizer_files
from shardline_router.core.errors import StartupError

_CLASSES = ("BertTokenizer", "MPNetTokenizer")


def build(
    path: Path, settings: dict[str, Any], named: dict[str, str]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """`named` has the settings' `cls_token` and the like. The result adds the file's defaults."""
    kind = str(settings.get("tokenizer_class") or "BertTokenizer").removesuffix("Fast")
    if kind not in _CLASSES:
        raise StartupError(
            f"{path} is read only for {' and '.join(_CLASSES)}, as other classes split words in "
            "their own ways; add the model's tokenizer.json"
        )
    vocabulary = tokenizer_files.read(path)
    ids = {text: id for id, text in vocabulary.tokens().items()}
    is_mpnet = kind == "MPNetTokenizer"
    mpnet = {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    named = vocabulary.defaults | (mpnet if is_mpnet else {}) | named
    for name in ("unk_token", "cls_token", "sep_token"):
        if named[name] not in ids:
            raise StartupError(f"{path} lacks the `{name}`, {named[name]}; download it again")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=named["unk_token"]))
    strip_accents = settings.get("strip_accents")
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars") is not False,
        strip_accents=None if strip_accents is None else bool(strip_accents),
        lowercase=settings.get("do_lower_case") is not False,
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    sep, cls = ((named[name], ids[named[name]]) for name in ("sep_token", "cls_token"))
    processor = processors.RobertaProcessing if is_mpnet else processors.BertProcessing
    tokenizer.post_processor = processor(sep, cls)
    special = {*named.values(), *(t.content for t in vocabulary.added.values() if t.special)}
    tokenizer.add_tokens([t.content for t in vocabulary.added.values() if t.content not in special])
    tokenizer.add_special_tokens(sorted(special & ids.keys()))
    return tokenizer, named
