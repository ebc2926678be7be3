"""Where a reply ends and how its text is split into deltas, on a model with scripted output."""

import contextlib
import json

import pytest

from shardline_proto import generation_pb2 as pb
from support import models
from support.server import Server

SMILE = [f"<0x{byte:02X}>" for byte in "🙂".encode()]
CHAINS = [
    ["▁fruit", "▁bananas", "▁grow", "</s>"],
    ["▁Good", "▁morning", "▁to", "▁you", "▁all", "</s>"],
    ["▁Japan", "<0xE6>", "<0x97>", "<0xA5>", "本", *SMILE, "</s>"],
    ["▁first", "▁one", "<end1>", "▁more", "</s>"],
    ["▁second", "▁two", "<end2>"],
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    tokenizer = models.scripted(folder, CHAINS, eos_token_id=None)
    ends = [tokenizer.token_to_id(name) for name in ("<end1>", "<end2>")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    with Server.serve(folder) as running:
        yield running


@pytest.fixture(params=["grpc", "http"])
def deltas(request, server):
    """Returns a stream's text deltas, after checking that they join to the unstreamed reply."""

    def over_grpc(prompt, include_stop_str_in_output=False, **options):
        options |= {"temperature": 0, "include_stop": include_stop_str_in_output}
        texts = [message.text for message in server.client.stream(prompt, **options)]
        assert "".join(texts) == server.client.generate(prompt, **options).text
        return texts

    def over_http(prompt, **options):
        body = {"prompt": prompt, "temperature": 0} | options
        with contextlib.closing(server.connect()) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
            events = connection.getresponse().read().split(b"\n\n")[:-2]
        texts = [json.loads(event[6:])["choices"][0]["text"] for event in events]
        assert "".join(texts) == server.http("/v1/completions", body)[1]["choices"][0]["text"]
        return texts

    return over_grpc if request.param == "grpc" else over_http


def test_a_stop_string_inside_a_token(deltas):
    assert deltas("fruit", stop="an") == [" b"]
    assert deltas("fruit", stop="an", include_stop_str_in_output=True) == [" ban"]


def test_no_part_of_a_stop_string_that_spans_three_tokens_is_sent(deltas):
    assert deltas("Good", stop=["ing to y"]) == [" morn", "", ""]


def test_held_text_is_released_once_it_cannot_match_or_at_the_end(deltas):
    assert deltas("Good", stop=["ing to me"]) == [" morn", "", "ing to you", " all", ""]
    assert deltas("Good", stop=["ing to me"], max_tokens=2) == [" morn", "ing to"]


def test_characters_that_span_tokens(deltas):
    assert deltas("Japan") == ["", "", "日", "本", "", "", "", "🙂", ""]
    assert "".join(deltas("Japan", max_tokens=6)) == "日本"


def test_the_leading_space_is_kept(deltas):
    assert deltas("Good", max_tokens=1) == [" morning"]


def test_any_listed_eos_and_the_tokenizers_own_end_the_reply(deltas):
    assert [deltas(p) for p in ("first", "second", "grow")] == [[" one", ""], [" two", ""], [""]]


def test_ignore_eos_and_special_tokens(deltas):
    assert deltas("first", ignore_eos=True, max_tokens=4) == [" one", "<end1>", " more", ""]
    assert deltas("grow", ignore_eos=True, max_tokens=1, skip_special_tokens=False) == ["</s>"]


def test_stop_token_ids_and_min_tokens(deltas, server):
    to = server.client.tokenize("to").tokens[-1].id
    assert deltas("Good", stop_token_ids=[to]) == [" morning", ""]
    assert len(deltas("grow", min_tokens=3, max_tokens=3)) == 3
    assert deltas("Good", stop="o", min_tokens=3) == [" morning", " to", " y"]


def test_tgi_stops_inside_a_token_and_at_a_special_one_and_keeps_the_stop(server):
    def generate(prompt, **parameters):
        body = {"inputs": prompt, "parameters": parameters | {"details": True}}
        reply = server.http("/generate", body)[1]
        texts = [token["text"] for token in reply["details"]["tokens"]]
        return reply["generated_text"], texts, reply["details"]["finish_reason"]

    assert generate("fruit", stop=["an"]) == (" ban", [" ban"], "stop_sequence")
    assert generate("Good", stop=["g to y"])[:2] == (" morning to y", [" morning", " to", " y"])
    assert generate("Good", stop=["g to y"], max_new_tokens=3)[2] == "length"
    text, deltas, reason = generate("Japan")
    assert (text, deltas[:3], deltas[-1], reason) == ("日本🙂", ["", "", "日"], "</s>", "eos_token")


def test_finish_reasons(server):
    cases = [
        ({}, "EOS", "stop"),
        ({"stop": "to"}, "STOP", "stop"),
        ({"max_tokens": 2}, "LENGTH", "length"),
    ]
    for options, reason, openai_reason in cases:
        options["temperature"] = 0
        assert server.client.generate("Good", **options).finish_reason == getattr(
            pb, f"FINISH_REASON_{reason}"
        )
        _, reply = server.http("/v1/completions", {"prompt": "Good"} | options)
        assert reply["choices"][0]["finish_reason"] == openai_reason


@pytest.mark.parametrize("add", [None, True, False])
def test_one_bos_when_both_template_and_tokenizer_write_it(server, add):
    tokens = server.client.tokenize(
        [{"role": "user", "content": "x"}], add_special_tokens=add
    ).tokens
    assert tokens[0].id == 0 and [token.id for token in tokens].count(0) == 1


def test_bos_goes_before_text_but_never_before_ids(server):
    assert server.client.generate("Good", max_tokens=1).usage.prompt_tokens == 2
    assert server.client.generate([9], max_tokens=1).usage.prompt_tokens == 1


def test_echo_offsets_skip_the_added_bos(server):
    body = {
        "prompt": "Good morning",
        "echo": True,
        "logprobs": 0,
        "max_tokens": 1,
        "temperature": 0,
    }
    (choice,) = server.http("/v1/completions", body)[1]["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("Good morning to", [0, 0, 4, 12])


def test_a_padding_id_is_never_sampled_or_listed(server):
    reply = server.client.generate(
        "Good", max_tokens=300, temperature=30, ignore_eos=True, top_logprobs=3
    )
    ids = [entry.id for token in reply.tokens for entry in (token, *token.top)]
    assert max(ids) < server.client.info().vocab_size < 300
