"""Writes small tekken.json, tiktoken.model and tokenizer.model files, and gives their oracles."""

import base64
import functools
import io
import json
import random

import sentencepiece
import tiktoken
import tokenizers
from tokenizers import pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support import models

SPELLING = bytes_to_unicode()

# The makers' patterns, in full, so that they share nothing with the router's.
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UNMERGED = " zqx"  # a token to which no merge leads
_PARTS = [
    "the", "The", "list", "AB", "a", " ", " ", "  ", "\n", "\r\n", "\t", "'s", "'LL", "2026", "7",
    "日本", "の", "é", "x\u0301", "कि", "🙂", ".", "/", "(", "_", "€", UNMERGED,
]  # fmt: skip


def texts(*more, count=300):
    chooser = random.Random(0)
    parts = [*_PARTS, *more]
    return ["".join(chooser.choices(parts, k=chooser.randint(1, 12))) for _ in range(count)]


@functools.cache
def trained():
    """Returns ranks and merges. Tokens span words, so that a wrong split gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=list(SPELLING.values()), show_progress=False
    )
    tokenizer.train_from_iterator([text.replace(UNMERGED, "") for text in texts()], trainer)
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    byte_of = {character: byte for byte, character in SPELLING.items()}
    merged = (bytes(map(byte_of.get, left + right)) for left, right in merges)
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *merged, UNMERGED.encode()])
    return {token: rank for rank, token in enumerate(tokens)}, merges


def encoding(pattern, first=0, special=None):
    ranks = {token: first + rank for token, rank in trained()[0].items()}
    return tiktoken.Encoding(
        "", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special or {}
    )


def tekken(folder, special=None):
    """Like Mistral's, the file has more tokens than it uses. It has 30 special ones."""
    tokens = [*trained()[0], b"list2026"]
    values = {
        "config": {
            "pattern": TEKKEN,
            "num_vocab_tokens": len(tokens),
            "default_vocab_size": 30 + len(tokens) - 1,
            "default_num_special_tokens": 30,
            "version": "v13" if special else "v3",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
    }
    if special:
        values["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True}
            for rank, name in enumerate(special)
        ]
    (folder / "tekken.json").write_text(json.dumps(values, indent=1))
    names = special or ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    return encoding(TEKKEN, 30, {name: id for id, name in enumerate(names)})


def kimi(folder):
    ranks = trained()[0]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    offsets = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<think>": 9}
    special = {name: len(ranks) + offset for name, offset in offsets.items()}
    settings(
        folder,
        tokenizer_class="TikTokenTokenizer",
        bos_token="[BOS]",
        eos_token="[EOS]",
        added_tokens_decoder={
            id: {"content": name, "special": name != "<think>"} for name, id in special.items()
        },
    )
    return encoding(KIMI, special=special)


def sentencepiece_model(folder, **changes):
    """By default, it is like Llama 2's. It has 500 pieces."""
    (folder / "tokenizer.model").write_bytes(data := _train(json.dumps(changes)))
    return sentencepiece.SentencePieceProcessor(model_proto=data)


@functools.cache
def _train(changes):
    options = {
        "vocab_size": 500, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2,
        "normalization_rule_name": "identity", "remove_extra_whitespaces": False, "num_threads": 1,
    } | json.loads(changes)  # fmt: skip
    written, sentences = io.BytesIO(), iter(models.english().split(". "))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=written, **options
    )
    return written.getvalue()


def settings(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


WRITERS = {"tekken.json": tekken, "tokenizer.model": sentencepiece_model, "tiktoken.model": kimi}
