"""Each family's split rule, BOS and end-of-turn tokens in a GGUF file."""

import json
import unicodedata

import gguf
import pytest
import regex
import transformers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.tokenizer import Tokenizer
from support import gguf_files, vocabularies
from support.vocabularies import KIMI, SPELLING, TEKKEN, UNMERGED, texts

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
O200K = KIMI.removeprefix(r"[\p{Han}]+|").replace(r"&&[^\p{Han}]", "").replace(r"\n]*|", r"\n/]*|")
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]


def load(folder, model, tokens, kinds, merges, **keys):
    writer = gguf.GGUFWriter(folder / "a.gguf", "llama")
    keys |= {"model": model, "tokens": tokens, "token_type": kinds, "merges": merges}
    for key, value in keys.items():
        if value != []:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
    return Tokenizer(gguf_files.finish(writer))


def byte_level(folder, pre, added, **keys):
    """`added` has more tokens, and their types. The first is the BOS."""
    ranks, merges = vocabularies.trained()
    tokens = ["".join(map(SPELLING.get, token)) for token in ranks]
    kinds = [NORMAL] * len(tokens) + list(added.values())
    merges = [] if pre == "kimi-k2" else [" ".join(pair) for pair in merges]
    keys |= {"pre": pre, "bos_token_id": len(tokens)}
    return load(folder, "gpt2", [*tokens, *added], kinds, merges, **keys)


@pytest.mark.parametrize(
    ("pre", "patterns", "whole_words", "bos"),
    [
        ("qwen2", [QWEN2], False, False),
        ("qwen35", [QWEN35], False, False),
        ("gpt-4o", [O200K], True, False),
        ("deepseek-v3", DEEPSEEK, False, False),
        ("kimi-k2", [KIMI], True, False),
        ("glm4", [LLAMA3], True, False),
        ("dbrx", [LLAMA3], False, False),
        ("smaug-bpe", [LLAMA3], True, False),
        ("lfm2", [LLAMA3], True, True),
        ("tekken", [TEKKEN], True, True),
        ("pixtral", [TEKKEN], True, True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_split_rules(tmp_path, pre, patterns, whole_words, bos):
    ours = byte_level(tmp_path, pre, {"<s>": CONTROL})
    theirs = vocabularies.encoding("(?s).+")
    for text in texts("e\u0301"):
        if UNMERGED not in text:
            words = [unicodedata.normalize("NFC", text) if "qwen" in pre else text]
            for pattern in patterns:
                words = [part for word in words for part in regex.split(f"(?V1)({pattern})", word)]
            assert ours.encode(text, False) == [id for word in words for id in theirs.encode(word)]
    assert (len(ours.encode(UNMERGED, False)) == 1) == whole_words
    assert len(ours.encode("", True)) == bos
    opposite = byte_level(tmp_path, pre, {"<s>": CONTROL}, add_bos_token=not bos)
    assert len(opposite.encode("", True)) != bos


def test_a_file_may_say_whether_to_normalize(tmp_path):
    for pre, nfc in (("qwen35", False), ("lfm2", True)):
        ours = byte_level(tmp_path, pre, {"<s>": CONTROL}, **{"normalizer.nfc": nfc})
        assert (ours.encode("e\u0301", False) == ours.encode("é", False)) == nfc


@pytest.mark.parametrize(
    ("pre", "ends", "others"),
    [
        ("gpt-4o", "<|return|> <|call|> <|endoftext|>", "<|end|> <|start|>"),
        ("gpt-4o", "<|end|> <|endoftext|>", "<|user|>"),  # Phi-4-mini
        ("qwen35", "<|im_end|> <|endoftext|>", "<|im_start|>"),
        ("glm4", "<|user|> <|observation|> <|endoftext|>", "<|assistant|>"),
        ("kimi-k2", "[EOS] [EOT] <|im_end|>", "<|im_middle|>"),
        ("deepseek-v3", "<｜end▁of▁sentence｜>", "<｜User｜>"),
        ("pixtral", "</s> <|im_end|>", "[INST]"),
        ("refact", "<|end_of_text|>", "<|end_of_role|>"),  # Granite
    ],
)
def test_end_of_turn_tokens(tmp_path, pre, ends, others):
    ours = byte_level(tmp_path, pre, dict.fromkeys(f"{others} {ends}".split(), CONTROL))
    assert set(map(ours.display, ours.eos_ids)) == set(ends.split())


def assert_agrees(ours, encode, *more):
    for text in texts(" assignment", *more):
        ids = ours.encode(text, True)
        assert ids == [1, *encode(text)]
        assert "".join(map(Detokenizer(ours, (), False).push, ids[1:])) == text


def test_gemma_3(tmp_path):
    user_defined = ["</s>", "▁▁", "▁▁▁", "\n", "<end_of_turn>"]
    theirs = vocabularies.sentencepiece_model(
        tmp_path, add_dummy_prefix=False, user_defined_symbols=user_defined,
        bos_piece="<bos>", eos_piece="<eos>",
    )  # fmt: skip
    tokens = theirs.id_to_piece(list(range(500)))
    tokens[3:8] = [piece.replace("▁", " ") for piece in user_defined]  # as the converter does
    kinds = [2, CONTROL, CONTROL, *[USER_DEFINED] * 4, CONTROL, *[6] * 256, *[NORMAL] * 236]
    ours = load(
        tmp_path, "llama", tokens, kinds, [], scores=theirs.get_score(list(range(500))),
        pre="default", add_space_prefix=False, bos_token_id=1, eos_token_id=2,
    )  # fmt: skip
    assert set(map(ours.display, ours.eos_ids)) == {"<eos>", "<end_of_turn>"}
    assert_agrees(ours, theirs.encode, "</s>", "<end_of_turn>")


def test_gemma_4(tmp_path):
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "control_symbols": ["<turn|>"]}
    vocabularies.sentencepiece_model(tmp_path, add_dummy_prefix=False, **names)
    theirs = transformers.GemmaTokenizer.from_pretrained(tmp_path)
    merges = json.loads(theirs.backend_tokenizer.to_str())["model"]["merges"]
    tokens = [*theirs.convert_ids_to_tokens(range(500)), "<|tool_response>"]
    kinds = [*[CONTROL] * 4, *[6] * 256, *[NORMAL] * 240, USER_DEFINED]
    ours = load(
        tmp_path, "gemma4", tokens, kinds, [" ".join(pair) for pair in merges],
        scores=[-1000.0] * 501, bos_token_id=1, eos_token_id=2, add_bos_token=False,
    )  # fmt: skip
    assert set(map(ours.display, ours.eos_ids)) == {"<eos>", "<turn|>", "<|tool_response>"}
    assert_agrees(ours, lambda text: theirs.encode(text, add_special_tokens=False))
