"""The tokenizer, the detokenizer, chat templates and stop strings."""

import json
import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from shardline_router.core.errors import RequestError, StartupError
from shardline_router.core.request import Chat
from shardline_router.text.chat_format import ChatFormat
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.stops import StopStrings
from shardline_router.text.tokenizer import Tokenizer
from support import models

MESSAGES = [
    {"role": "user", "content": "Hi <b>{{ 1 + 1 }}"},
    {"role": "assistant", "content": "Oh, "},
]


@pytest.fixture(scope="module", params=["sentencepiece", models.SMOL_135M, models.GPT2])
def pair(request, tmp_path_factory):
    if request.param == "sentencepiece":
        models.sentencepiece_tokenizer(folder := tmp_path_factory.mktemp("text"), ["▁a", "é", "b"])
    else:
        folder = models.hub(request.param)
    return Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


@given(
    text=st.text("ab é.'\n日本🙂\ufffd", min_size=1) | st.text(min_size=1), cut=st.integers(0, 99)
)
def test_tokens_and_text_are_those_of_transformers(pair, text, cut):
    ours, theirs = pair
    ids = ours.encode(text, add_special_tokens=True)
    assert ids == theirs.encode(text)
    cut %= len(ids) + 1
    cut += cut == 1 and ids[0] in ours.special_ids and len(ids) > 1
    prompt = "".join(map(Detokenizer(ours, (), True).push, ids[:cut]))
    reply = "".join(map(Detokenizer(ours, ids[:cut], True).push, ids[cut:]))
    assert prompt + reply == theirs.decode(
        ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ],
)
def test_chats_render_as_in_transformers(pair, options):
    ours, theirs = pair
    if theirs.chat_template is None:
        assert ours.template is None
    else:
        truth = theirs.apply_chat_template(MESSAGES, tokenize=False, **options)
        assert ours.template.render(Chat(MESSAGES, **options)) == truth


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
    st.booleans(),
)
def test_stop_strings_do_not_depend_on_where_tokens_end(deltas, stops, include):
    whole = expected = "".join(deltas)
    for end in range(len(whole) + 1):
        if hits := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if include else end - max(hits)]
            break
    matcher, sent, seen = StopStrings(stops, include), "", ""
    for delta in deltas:
        text, stopped = matcher.push(delta)
        sent, seen = sent + text, seen + delta
        if stopped:
            break
        held = seen.removeprefix(sent)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert sent + matcher.flush() == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.clear() }}",
        "{% for _ in range(99999) %}{{ 'x' * 9999 }}{% endfor %}",
    ],
)
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(RequestError, match="refused by the chat template"):
        ChatFormat(ChatTemplate(source, {})).render(Chat(MESSAGES))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tiny, tmp_path, encoding):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\n{{ m.role }}\n{% endfor %}\n"
    )
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    tokenizer = Tokenizer(folder)
    assert tokenizer.template.render(Chat(MESSAGES)) == "user\nassistant\n"
    assert tokenizer.encode("the list", True) == Tokenizer(tiny).encode("the list", True)


def test_truncation_saved_in_a_tokenizer_is_ignored(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    models.edit_json(folder / "tokenizer.json", truncation=cut)
    assert len(Tokenizer(folder).encode("x" * 9, True)) == 9


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenizer.json", "{"),
        ("tokenizer_config.json", json.dumps([])),
        ("chat_template.jinja", "{% if %}"),
    ],
)
def test_a_broken_file_is_named(tiny, tmp_path, name, text):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / name).write_text(text)
    with pytest.raises(StartupError, match=name):
        Tokenizer(folder)


@pytest.mark.parametrize("damage", models.UNREADABLE)
@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json",
        "generation_config.json", "chat_template.jinja", "chat_template.json",
        "additional_chat_templates/tool_use.jinja",
    ],
)  # fmt: skip
def test_a_file_that_cannot_be_read_is_never_taken_for_absent(tiny, tmp_path, name, damage):
    folder = shutil.copytree(tiny, tmp_path / "model")
    if name == "chat_template.json":
        (folder / "chat_template.jinja").unlink()
    models.make_unreadable(folder / name, damage)
    with pytest.raises(StartupError, match=f"{name}.*{damage}"):
        Tokenizer(folder)


def test_a_missing_folder_of_templates_or_file_of_settings_is_an_error(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with pytest.raises(StartupError, match=r"--tokenizer-config-path .*no such file"):
        Tokenizer(folder, tmp_path / "nothing.json")
    (folder / "additional_chat_templates").symlink_to("nothing")
    with pytest.raises(StartupError, match="additional_chat_templates is a link to nothing"):
        Tokenizer(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("value", [2**32, [1, 10**30], -7, 1.5, "</s>", True, [[1]]], ids=str)
def test_an_absurd_eos_token_id_is_named(tiny, tmp_path, name, value):
    folder = shutil.copytree(tiny, tmp_path / "model")
    models.edit_json(folder / name, eos_token_id=value)
    with pytest.raises(StartupError, match=f"/{name}: `eos_token_id`"):
        Tokenizer(folder)


def test_an_eos_token_id_that_the_tokenizer_lacks_is_kept_with_a_warning(tiny, tmp_path, caplog):
    folder = shutil.copytree(tiny, tmp_path / "model")
    models.edit_json(folder / "generation_config.json", eos_token_id=[-1, 7, 50256])
    assert Tokenizer(folder).eos_ids == {1, 7, 50256} and "`eos_token_id` 50256" in caplog.text


def test_the_eos_token_ids_of_a_multimodal_model(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    models.edit_json(folder / "config.json", eos_token_id=5, text_config={"eos_token_id": [7, 8]})
    assert Tokenizer(folder).eos_ids == {1, 5, 7, 8}


def test_an_absurd_id_in_the_vocabulary_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"]["far"] = 2**32 - 1
    models.edit_json(folder / "tokenizer.json", model=model)
    with pytest.raises(StartupError, match=r"tokenizer.json: `vocab`"):
        Tokenizer(folder)
