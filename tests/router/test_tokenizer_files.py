"""Folders with a tekken.json, tiktoken.model or tokenizer.model, against the makers' libraries."""

import hashlib
import json
import random

import pytest
import transformers

from shardline_router.core.errors import StartupError
from shardline_router.core.request import Chat
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.tokenizer import Tokenizer
from shardline_shard.common.errors import LoadError
from shardline_shard.weights.vocabulary import read_vocabulary, tokenizer_digest
from support import models, vocabularies
from support.vocabularies import WRITERS, settings, texts

each_file = pytest.mark.parametrize("name", WRITERS)


def streamed(tokenizer, ids, skip_special=False):
    return "".join(map(Detokenizer(tokenizer, (), skip_special).push, ids))


@pytest.mark.parametrize("special", [None, ["<unk>", "<s>", "</s>", "[THINK]", "[INST]"]])
def test_tekken(tmp_path, special):
    theirs, ours = vocabularies.tekken(tmp_path, special), Tokenizer(tmp_path)
    for text in texts("[INST]", "</s>"):
        ids = theirs.encode(text, allowed_special="all")
        assert ours.encode(text, True) == [1, *ids] and streamed(ours, ids) == text
    assert ours.vocab_size == theirs.n_vocab and ours.special_ids == set(range(30))
    assert ours.eos_ids == {2} and ours.encode("<s><SPECIAL_29>", True) == [1, 29]
    assert ours.display(17) == ("<SPECIAL_17>" if special else "[SYSTEM_PROMPT]")


def test_kimi(tmp_path):
    theirs, ours = vocabularies.kimi(tmp_path), Tokenizer(tmp_path)
    for text in texts("<|im_end|>", "<think>"):
        ids = theirs.encode(text, allowed_special="all")
        assert ours.encode(text, True) == ids and streamed(ours, ids) == text
        assert streamed(ours, ids, skip_special=True) == text.replace("<|im_end|>", "")
    first = theirs.encode_single_token("[BOS]")
    assert ours.eos_ids == {first + 1} and ours.vocab_size == first + 256
    assert ours.display(first + 3) == f"<|reserved_token_{first + 3}|>"


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False, "user_defined_symbols": ["<b>", "<b>>", "▁▁", "\n"]},
        {
            "normalization_rule_name": "nmt_nfkc",
            "remove_extra_whitespaces": True,
            "user_defined_symbols": ["<b>", "\n"],
        },
        {"byte_fallback": False, "vocab_size": 300},
    ],
    ids=["llama", "gemma", "normalized", "no-bytes"],
)
def test_sentencepiece(tmp_path, model_type, options):
    theirs = vocabularies.sentencepiece_model(tmp_path, model_type=model_type, **options)
    ours = Tokenizer(tmp_path)
    assert ours.eos_ids == {2} and ours.special_ids == {0, 1, 2}
    for text in texts("<b>", ">", "<0x41>", "ﬁ", " assignment", " target"):
        ids = theirs.encode(text)
        assert ours.encode(text, True) == [1, *ids]
        if theirs.unk_id() not in ids:
            assert streamed(ours, ids) == theirs.decode(ids)


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("prefix", [True, False])
def test_settings_count_as_in_transformers(tmp_path, legacy, prefix):
    vocabularies.sentencepiece_model(tmp_path)
    added = {
        500: {"content": "<|user|>", "special": True, "rstrip": True, "normalized": False},
        501: {"content": "<tool>", "special": False, "normalized": False},
    }
    settings(
        tmp_path, added_tokens_decoder=added, legacy=legacy, add_prefix_space=prefix,
        add_bos_token=legacy, eos_token="<|user|>",
    )  # fmt: skip
    ours, theirs = Tokenizer(tmp_path), transformers.LlamaTokenizer.from_pretrained(tmp_path)
    assert ours.eos_ids == {500}
    for text in texts("<|user|>", "<tool>"):
        # Before a space, transformers leaves out the prefix that SentencePiece adds.
        if not (legacy and prefix and (text.startswith(" ") or "<tool> " in text)):
            ids = theirs.encode(text)
            assert ours.encode(text, True) == ids
            assert streamed(ours, ids, True) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_added_tokens_keep_their_ids(tmp_path, model_type):
    vocabularies.sentencepiece_model(tmp_path, model_type=model_type, add_dummy_prefix=False)
    (tmp_path / "added_tokens.json").write_text('{"<far>": 520, "<near>": 500, "</s>": 501}')
    settings(tmp_path, additional_special_tokens=["<far>"])
    ours = Tokenizer(tmp_path)
    assert ours.encode("<near><far></s>", False) == [500, 520, 2]
    assert ours.special_ids == {0, 1, 2, 520} and len(ours.all_token_bytes()) == 521
    # A fine-tuned model may give a piece a new name.
    settings(tmp_path, added_tokens_decoder={2: {"content": "<end>"}, 400: {"content": "<new>"}})
    ours = Tokenizer(tmp_path)
    assert ours.encode("<new><end>", False) == [400, 2] and ours.eos_ids == {2}


@each_file
def test_the_shard_reads_the_same_tokens_and_digest(tmp_path, name):
    WRITERS[name](tmp_path)
    ours = Tokenizer(tmp_path)
    assert read_vocabulary(tmp_path) == {id: text for text, id in ours._inner.get_vocab().items()}
    assert tokenizer_digest(tmp_path) == ours.digest
    if name != "tekken.json":
        settings(tmp_path, added_tokens_decoder={ours.vocab_size - 1: {"content": "<new>"}})
        assert tokenizer_digest(tmp_path) == Tokenizer(tmp_path).digest != ours.digest


@each_file
def test_a_tokenizer_json_comes_first(tmp_path, name):
    models.byte_level_tokenizer(tmp_path)
    (tmp_path / name).write_text("damaged")
    digest = hashlib.sha256((tmp_path / "tokenizer.json").read_bytes()).hexdigest()
    assert Tokenizer(tmp_path).digest == tokenizer_digest(tmp_path) == digest


@pytest.mark.parametrize(("name", "bos"), [("tekken.json", "<s>"), ("tiktoken.model", "[BOS]")])
def test_a_file_with_only_a_chat_template_keeps_the_special_tokens(tmp_path, name, bos):
    WRITERS[name](tmp_path)
    (tmp_path / "other.json").write_text('{"chat_template": "{{ bos_token }}"}')
    ours = Tokenizer(tmp_path, tmp_path / "other.json")
    assert ours.template.render(Chat([{"role": "user", "content": "Hi"}])) == bos
    assert len(ours.encode(bos, True)) == 1 and ours.digest == tokenizer_digest(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["tekken.json", "tiktoken.model"])
def test_files_saved_on_windows(tmp_path, name, encoding):
    theirs = WRITERS[name](tmp_path)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert Tokenizer(tmp_path).encode("The list", False) == theirs.encode("The list")


@each_file
@pytest.mark.parametrize("damage", models.UNREADABLE)
def test_a_file_that_cannot_be_read(tmp_path, name, damage):
    models.make_unreadable(tmp_path / name, damage)
    for read in (Tokenizer, read_vocabulary, tokenizer_digest):
        with pytest.raises((StartupError, LoadError), match=f"{name}.*{damage}"):
            read(tmp_path)


@each_file
def test_a_file_that_is_cut_off(tmp_path, name):
    WRITERS[name](tmp_path)
    data = (tmp_path / name).read_bytes()
    for size in [0, *range(len(data) // 2, len(data) // 2 + 20)]:
        (tmp_path / name).write_bytes(data[:size])
        for read in (Tokenizer, read_vocabulary):
            with pytest.raises((StartupError, LoadError), match=f"{name}.*download .* again"):
                read(tmp_path)


@each_file
def test_a_changed_byte_is_harmless_or_named(tmp_path, name):
    WRITERS[name](tmp_path)
    data, chooser, refusals = (tmp_path / name).read_bytes(), random.Random(0), []
    for _ in range(40):
        changed = bytearray(data)
        changed[chooser.randrange(len(data))] = chooser.randrange(256)
        (tmp_path / name).write_bytes(changed)
        try:
            assert Tokenizer(tmp_path).encode("The list 日本", True)
        except StartupError as error:
            refusals.append(str(error))
    assert refusals and all(name in text and "\n" not in text for text in refusals)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"v3"', '"v11"', "must have `special_tokens`"),
        ('"default_vocab_size": ', '"default_vocab_size": 99999', "at most 4,194,304"),
        ('"default_vocab_size": ', '"default_vocab_size": 1', "fewer tokens"),
        ('"pattern": "', '"pattern": "(', "damaged"),
        ('"pattern"', '"other"', "lacks 'pattern'"),
        ('"rank": 300', '"rank": 301', "ranks"),
        ('"QQ=="', '"Qg=="', "twice"),
        ('"QQ=="', '"QUFBQUE="', "256 bytes"),
        ('"IHpxeA=="', f'"{"QUFB" * 10**5}"', "longer than"),
        ('"vocab"', '"special_tokens": [{"rank": 30, "token_str": "a"}], "vocab"', "below 30"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_tekken_json(tmp_path, old, new, words):
    vocabularies.tekken(tmp_path)
    path = tmp_path / "tekken.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(StartupError, match=f"tekken.json.*{words}"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"added_tokens_decoder": None},
        {"added_tokens_decoder": ["a"]},
        {"added_tokens_decoder": {"one": {"content": "a"}}},
        {"added_tokens_decoder": {2**40: {"content": "a"}}},
        {"added_tokens_decoder": {1000: {"content": "\ud800"}}},
        {"added_tokens_decoder": {1000: {"content": "a"}, 1001: {"content": "a"}}},
        {"tokenizer_class": "QWenTokenizer"},
        {"add_bos_token": "yes"},
    ],
    ids=json.dumps,
)
def test_wrong_settings_are_named(tmp_path, changes):
    vocabularies.kimi(tmp_path)
    settings(tmp_path, **changes)
    with pytest.raises(StartupError, match=r"tokenizer_config\.json"):
        Tokenizer(tmp_path)


def test_a_tokenizer_model_that_would_be_read_wrongly_is_refused(tmp_path):
    vocabularies.sentencepiece_model(tmp_path, treat_whitespace_as_suffix=True)
    with pytest.raises(StartupError, match="`treat_whitespace_as_suffix` is not supported"):
        Tokenizer(tmp_path)
    vocabularies.kimi(tmp_path)
    (tmp_path / "tiktoken.model").replace(tmp_path / "tokenizer.model")
    with pytest.raises(StartupError, match=r"tiktoken's format.*add the model's tokenizer\.json"):
        Tokenizer(tmp_path)
