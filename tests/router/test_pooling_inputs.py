"""The inputs of pooling calls get the tokens that transformers gives them."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import transformers
from huggingface_hub import hf_hub_download

from shardline_proto.pooling_files import Pooling
from shardline_router.core.errors import RequestError, StartupError
from shardline_router.core.pooling import Pair, PoolRequest
from shardline_router.text import length
from shardline_router.text.pooling import InputEncoder, PoolingFormat
from shardline_router.text.tokenizer import Tokenizer
from support import encoders, models

EMBED, DECODER_RERANKER = Pooling("embed", ("mean",)), Pooling("classify", ("lasttoken",))
WORDS = models.english().split()
ODD_TEXTS = ["", " ", "Ünï [SEP] 中文 🙂\r\n", "a\x00b", " Leading and trailing "]
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}Is it relevant?</s>"
)


def texts(count, longest, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for _ in range(count)]


def encoder(folder, limit=10_000, settings=EMBED, **request):
    format = PoolingFormat(tokenizer := Tokenizer(folder), settings)
    return InputEncoder(format, PoolRequest(**request), "inputs", limit, tokenizer.vocab_size)


def ids(inputs):
    return [input.ids.tolist() for input in inputs]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    kinds = ("bert", "xlm-roberta", "qwen3")
    return {kind: encoders.reranker(tmp_path_factory.mktemp(kind), kind) for kind in kinds}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [31, 32, 500])
@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "qwen3"])
def test_texts_and_pairs_are_cut_and_framed_as_in_transformers(folders, kind, limit, side):
    theirs = transformers.AutoTokenizer.from_pretrained(folders[kind], truncation_side=side)
    ours = encoder(folders[kind], limit, truncate=True, truncation_side=side)
    first, second = texts(60, 9) + ODD_TEXTS, texts(65, 9, seed=1)
    options = {"truncation": True, "max_length": limit, "return_token_type_ids": True}
    assert ids(ours.encode(first, 0)) == theirs(first, **options).input_ids
    # Where both texts alone pass the limit, the library's versions give an odd token to either.
    pairs = [
        Pair(*pair)
        for pair in zip(first, second, strict=True)
        if min(len(theirs.tokenize(text)) for text in pair) < limit
    ]
    truth, found = theirs(*map(list, zip(*pairs, strict=True)), **options), ours.encode(pairs, 0)
    assert len(pairs) > 20 and ids(found) == truth.input_ids
    assert [input.second_segment for input in found] == [t.count(0) for t in truth.token_type_ids]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_huge_text_is_cut_or_refused_without_tokenizing_all_of_it(folders, side, monkeypatch):
    text = " ".join(random.Random(0).choices(WORDS, k=30_000))
    theirs = transformers.AutoTokenizer.from_pretrained(folders["bert"], truncation_side=side)
    sizes, original = [], Tokenizer.encode_bare
    monkeypatch.setattr(
        Tokenizer,
        "encode_bare",
        lambda s, texts: sizes.extend(map(len, texts)) or original(s, texts),
    )
    found = encoder(folders["bert"], 64, truncate=True, truncation_side=side).encode([text], 0)
    assert ids(found) == theirs([text], truncation=True, max_length=64).input_ids
    with pytest.raises(RequestError, match="`inputs` at index 8 has more than 64 tokens"):
        encoder(folders["bert"], 64).encode(["a", text], 7)
    assert max(sizes) < len(text) // 3


def test_a_huge_query_is_read_once_for_all_its_documents(folders, monkeypatch):
    query, ours = "a" + " " * 100_000 + "b", encoder(folders["bert"], 64, truncate=True)
    truth = ours.encode([Pair("a b", "c")], 0)
    assert ours.encode([Pair(query, "c")], 0) == truth
    seen, original = [], Tokenizer.encode_bare
    monkeypatch.setattr(Tokenizer, "encode", None)
    monkeypatch.setattr(Tokenizer, "encode_bare", lambda s, t: seen.extend(t) or original(s, t))
    assert ours.encode([Pair(query, "c")] * 2, 1) == truth * 2 and seen == ["c"]


def test_the_limit_counts_special_tokens_and_the_prompt(folders):
    settings = replace(EMBED, prompts={"query": "a b ", "other": "c "}, default_prompt_name="query")
    ours = encoder(folders["bert"], 6, settings)
    assert len(ours.encode(["c d"], 0)[0].ids) == 6
    with pytest.raises(RequestError, match="index 1 has 7 tokens, but the limit is 6"):
        ours.encode(["c", "c d e"], 0)
    with pytest.raises(RequestError, match="cannot be cut to 2 tokens"):
        encoder(folders["bert"], 2, truncate=True).encode(["a"], 0)
    with pytest.raises(RequestError, match="choose from 'query', 'other'"):
        encoder(folders["bert"], 6, settings, prompt_name="passage")
    plain = encoder(folders["bert"])
    for request, text in [({"prompt_name": "other"}, "c x"), ({"prompt": ""}, "x"), ({}, "a b x")]:
        found = encoder(folders["bert"], 6, settings, **request).encode(["x"], 0)
        assert ids(found) == ids(plain.encode([text], 0))
    excluding = encoder(folders["bert"], 6, replace(settings, include_prompt=False))
    assert (ours.encode(["x"], 0)[0].skipped, excluding.encode(["x"], 0)[0].skipped) == (0, 3)


def test_lower_casing_is_the_checkpoints_choice(folders):
    lowering = encoder(folders["qwen3"], settings=replace(EMBED, lower_case=True))
    plain = encoder(folders["qwen3"])
    assert ids(lowering.encode(["ÉCOLE Day"], 0)) == ids(plain.encode(["école day"], 0))
    assert ids(plain.encode(["Day"], 0)) != ids(plain.encode(["day"], 0))


def test_ids_must_be_the_models_own(folders):
    ours = encoder(folders["bert"], 4, truncate=True)
    assert ids(ours.encode([[0, 9, 2], [0, 7, 8, 9, 2]], 0)) == [[0, 9, 2], [0, 7, 8, 2]]
    for bad in ([7, 8], [0, 7], [], [0, 400, 2], [0, -1, 2], [0, 2**70, 2]):
        with pytest.raises(RequestError, match="check_embedding_ctx_length=False"):
            ours.encode([bad], 0)
    assert ids(encoder(folders["bert"], add_special_tokens=False).encode([[7, 8]], 0)) == [[7, 8]]


def test_a_decoder_rerankers_template_is_used_and_survives_truncation(folders, tmp_path):
    folder = shutil.copytree(folders["qwen3"], tmp_path / "model")
    pair = Pair("the query", texts(1, 1)[0] + " and more" * 30)
    untemplated = ids(encoder(folder, settings=DECODER_RERANKER).encode([pair], 0))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    turns = zip(("system", "query", "document"), ("Judge.", *pair), strict=True)
    truth = theirs.apply_chat_template([{"role": r, "content": c} for r, c in turns]).input_ids
    options = {"settings": DECODER_RERANKER, "prompt": "Judge.", "truncate": True}
    assert ids(encoder(folder, **options).encode([pair], 0)) == [truth]
    (cut,) = ids(encoder(folder, 80, **options).encode([pair], 0))
    assert len(cut) == 80 and cut[:40] == truth[:40]
    assert theirs.decode(cut).endswith("\nIs it relevant?</s>")

    inherited = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(inherited)
    assert ids(encoder(folder, settings=DECODER_RERANKER).encode([pair], 0)) == untemplated


@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_a_text_is_cut_to_its_first_tokens(folders, kind):
    tokenizer = Tokenizer(folders[kind])
    for text in filter(str.isascii, texts(20, 12)):
        cut = length.first_tokens(tokenizer, text, 7, "documents")
        assert tokenizer.encode(cut, False) == tokenizer.encode(text, False)[:7]


@pytest.mark.parametrize(
    "model", [encoders.MINI_LM, pytest.param(encoders.MPNET, marks=pytest.mark.full)]
)
def test_a_vocab_txt_gives_the_tokens_of_its_tokenizer_json(model, tmp_path):
    for name in ("tokenizer_config.json", "tokenizer.json"):
        shutil.copy(hf_hub_download(model, name), tmp_path)
    inputs = [*texts(30, 40), *ODD_TEXTS, Pair("Is it [MASK]?", "Déjà <mask> vu")]
    truth = encoder(tmp_path).encode(inputs, 0)
    (tmp_path / "tokenizer.json").unlink()
    with open(hf_hub_download(model, "vocab.txt"), "rb") as file:  # noqa: PTH123
        (tmp_path / "vocab.txt").write_bytes(b"\xef\xbb\xbf" + file.read().replace(b"\n", b"\r\n"))
    assert encoder(tmp_path).encode(inputs, 0) == truth

    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Phobert"}))
    with pytest.raises(StartupError, match="add the model's tokenizer"):
        Tokenizer(tmp_path)
