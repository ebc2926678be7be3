"""Tokenizers rebuilt from GGUF, against the originals."""

import io

import gguf
import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from shardline_router.core.errors import StartupError
from shardline_router.core.request import Chat, Tool
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.tokenizer import Tokenizer
from support import gguf_files, models

WORDS = [*models.english().split()[:200], " ", "  ", "\n", "\t", "'s", "2026", "日本🙂", "é", "."]
texts = st.lists(st.sampled_from(WORDS) | st.just(" "), min_size=1, max_size=30).map("".join)


def test_sentencepiece(tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(models.english().split(". ")), model_writer=trained, vocab_size=700,
        model_type="bpe", byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False, minloglevel=2,
    )  # fmt: skip
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([original.id_to_piece(id) for id in range(700)])
    writer.add_token_scores([original.get_score(id) for id in range(700)])
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * 441)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    ours = Tokenizer(gguf_files.finish(writer))
    assert ours.eos_ids == {2} and ours.encode("<s>a", True) == ours.encode("a", True)

    @given(texts)
    def agrees(text):
        ids = ours.encode(text, add_special_tokens=True)
        assert ids == original.encode(text, add_bos=True)
        assert "".join(map(Detokenizer(ours, (), True).push, ids[1:])) == text

    agrees()


@pytest.mark.parametrize(("name", "pre"), [(models.SMOL_135M, "smollm"), (models.GPT2, "gpt-2")])
def test_byte_level(tmp_path, name, pre):
    folder, writer = models.hub(name), gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    gguf_files.add_tokenizer(writer, folder, pre)
    ours, from_folder = Tokenizer(gguf_files.finish(writer)), Tokenizer(folder)
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert ours.eos_ids >= from_folder.eos_ids and ours.special_ids == from_folder.special_ids
    if from_folder.template:
        chat = Chat([{"role": "user", "content": "Hi"}])
        assert ours.template.render(chat) == from_folder.template.render(chat)

    @given(texts)
    def agrees(text):
        text += "<|endoftext|> 1234"
        assert ours.encode(text, True) == original.encode(text).ids

    agrees()


def test_an_unknown_pre_tokenizer_is_refused(tiny, tmp_path):
    with pytest.raises(StartupError, match="'klingon' is not supported"):
        Tokenizer(gguf_files.write(tiny, tmp_path / "a.gguf", "llama", pre="klingon"))


def with_keys(folder, path, add):
    writer = gguf.GGUFWriter(path, "llama")
    gguf_files.add_tokenizer(writer, folder, "gpt-2")
    add(writer)
    return gguf_files.finish(writer)


@pytest.mark.parametrize("name", ["bos", "eos", "eot", "eom"])
def test_an_absurd_token_id_is_named(tiny, tmp_path, name):
    key = f"tokenizer.ggml.{name}_token_id"
    for value in (2**40, -7):
        path = with_keys(tiny, tmp_path / "a.gguf", lambda w, id=value: w.add_int64(key, id))
        with pytest.raises(StartupError, match=f"`{key}` must be a token id below 400"):
            Tokenizer(path)
    unset = with_keys(tiny, tmp_path / "a.gguf", lambda w: w.add_uint32(key, 2**32 - 1))
    assert Tokenizer(unset).eos_ids == (set() if name == "eos" else {1})


def test_the_template_for_tools(tiny, tmp_path):
    named = {"default": "plain", "tool_use": "{{ tools[0].function.name }}"}
    templates = [{"name": name, "template": source} for name, source in named.items()]
    path = with_keys(tiny, tmp_path / "a.gguf", lambda w: w.add_chat_template(templates))
    template, messages = Tokenizer(path).template, [{"role": "user", "content": "Hi"}]
    assert template.render(Chat(messages)) == "plain"
    assert template.render(Chat(messages, tools=[Tool("weather", "", None)])) == "weather"
