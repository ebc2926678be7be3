"""The OpenAI-compatible routes, through the official client and as raw HTTP."""

import contextlib
import json

import openai
import pytest

from shardline_proto import generation_pb2 as pb
from support import oracle

CHAT = [{"role": "user", "content": "Hello"}]
EXTRA = {"extra_body": {"ignore_eos": True}, "seed": 5, "max_tokens": 12}


@pytest.fixture(scope="module")
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_models(api, server):
    assert [model.id for model in api.models.list()] == [server.model]


def test_a_completion_streamed_or_not_is_what_grpc_gives(api, server):
    whole = api.completions.create(model=server.model, prompt="Hello", top_p=1, **EXTRA)
    truth = server.client.generate("Hello", seed=5, max_tokens=12, ignore_eos=True)
    assert (whole.object, whole.choices[0].text, whole.choices[0].finish_reason) == (
        "text_completion",
        truth.text,
        "length",
    )
    assert whole.usage.total_tokens == truth.usage.prompt_tokens + 12
    *chunks, last = api.completions.create(
        model=server.model,
        prompt="Hello",
        stream=True,
        stream_options={"include_usage": True},
        **EXTRA,
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == truth.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 11 + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_chat_through_the_stream_helper(api, server):
    options = {
        "model": server.model,
        "messages": CHAT,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 3,
        **EXTRA,
    }
    whole = api.chat.completions.create(**options)
    with api.chat.completions.stream(**options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    assert whole.object == "chat.completion" and whole.usage.completion_tokens == 24
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert (other.message.role, other.message.content) == ("assistant", one.message.content)
        assert other.logprobs.content == one.logprobs.content
        assert all(len(entry.top_logprobs) == 3 and entry.bytes for entry in one.logprobs.content)


def test_the_raw_event_stream(server):
    body = {"messages": CHAT, "stream": True, "max_completion_tokens": 2, "ignore_eos": True}
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        reply = connection.getresponse()
        *events, done, rest = reply.read().decode().split("\n\n")
    assert (reply.headers["content-type"], done, rest) == ("text/event-stream", "data: [DONE]", "")
    first, *others = [json.loads(event.removeprefix("data: ")) for event in events]
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [list(event["choices"][0]["delta"]) for event in others] == [["content"]] * 2
    assert {(e["id"], e["object"]) for e in others} == {(first["id"], "chat.completion.chunk")}


def test_scoring_as_lm_eval_does(api, server, tiny):
    prompts = [list(range(20, 60)), [7, 8, 9]]
    reply = api.completions.create(
        model=server.model, prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert len(scores) == len(prompt) + 1 and scores[0] is None and tops[0] is None
        oracle.assert_close(scores[1:-1], oracle.logprobs(oracle.cached(tiny), prompt), 0.003)
        assert scores[-1] == max(tops[-1].values())
        assert all(
            top[token] == score
            for token, score, top in list(zip(choice.logprobs.tokens, scores, tops, strict=True))[
                1:
            ]
        )


@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_no_tokens_gives_the_prompt_and_its_logprobs(api, server, stream):
    prompt = "the target list"
    reply = api.completions.create(
        model=server.model, prompt=prompt, echo=True, logprobs=0, max_tokens=0, stream=stream
    )
    (choice,) = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert choice.text == "".join(choice.logprobs.tokens) == prompt
    assert all(
        prompt.startswith(t, at)
        for t, at in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    )
    assert all(score < 0 for score in choice.logprobs.token_logprobs[1:])


def test_choices_are_ordered_by_prompt_then_n(api, server):
    both = api.completions.create(model=server.model, prompt=["one", "two"], n=2, **EXTRA)
    second = api.completions.create(model=server.model, prompt="two", **EXTRA)
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
    assert both.choices[2].text == second.choices[0].text != both.choices[3].text


def test_best_of_and_lists_of_prompts_over_http_and_grpc(api, server):
    options = {"model": server.model, "prompt": ["one", "two"], "logprobs": 0, **EXTRA}
    every = api.completions.create(n=4, **options).choices
    wanted = [
        choice.text
        for group in (every[:4], every[4:])
        for choice in sorted(group, key=lambda c: -sum(c.logprobs.token_logprobs))[:2]
    ]
    best = api.completions.create(n=2, best_of=4, **options)
    assert [(c.index, c.text) for c in best.choices] == list(enumerate(wanted))
    assert best.usage.completion_tokens == 8 * 12

    inputs = pb.Inputs(inputs=[{"prompt": "one"}, {"prompt": "two"}])
    options = {"seed": 5, "max_tokens": 12, "ignore_eos": True}
    reply = server.client.generate(inputs, n=2, best_of=4, **options)
    assert [choice.text for choice in (reply, *reply.other_choices)] == wanted
    texts = [""] * 8
    for message in server.client.stream(inputs, n=4, **options):
        texts[message.choice] += message.text
    assert texts == [choice.text for choice in every]


def test_choices_share_the_kv_blocks_of_their_prompt(server):
    reply = server.client.generate(list(range(399, 299, -1)), n=2, best_of=2, max_tokens=1)
    assert [choice.usage.cached_tokens for choice in (reply, *reply.other_choices)] == [0, 96]


def test_nulls_unknown_keys_content_parts_and_a_byte_order_mark(server):
    plain = {"messages": CHAT, "seed": -2, "max_tokens": 5}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": None}]
    odd = plain | {
        "messages": parts,
        "stop": None,
        "n": None,
        "user": "x",
        "top_k": -1,
        "tools": [],
    }
    replies = [
        server.http("/v1/chat/completions", b) for b in (plain, json.dumps(odd).encode("utf-8-sig"))
    ]
    assert replies[0][0] == 200 and replies[0][1]["choices"] == replies[1][1]["choices"]


@pytest.mark.parametrize(
    ("param", "value"),
    [
        *(("temperature", value) for value in (float("nan"), float("inf"), -1, "hot", 10**400)),
        *(
            ("prompt", value)
            for value in ([-1], [400], [10**30], [], "", None, [1, "a"], "x" * 5000)
        ),
        *(("logit_bias", value) for value in ({"400": 1}, {"-1": 1}, {"a": 1}, {"1": "x"}, [1])),
        ("stop_token_ids", [400]),
        ("max_tokens", 0),
        ("max_tokens", 1.5),
        ("logprobs", 21),
        ("n", 0),
        ("n", 10**12),
        ("seed", 2**64),
        ("stop", 3),
        ("suffix", "x"),
        ("tools", [{"type": "function"}]),
        ("guided_regex", "("),
        ("response_format", {"type": "json_schema"}),
        ("best_of", 2),
        ("priority", 2**31),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named(server, param, value):
    status, reply = server.http("/v1/completions", {"prompt": "a", "stream": True, param: value})
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, 400, param)
    assert param in reply["error"]["message"] and len(reply["error"]["message"]) < 400


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content.0.image_url.url",
        ),
        ({"max_completion_tokens": -2}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": [{"role": ""}] * 50_000}, "messages"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"function": {"name": "a"}}], "tool_choice": "b"}, "tool_choice"),
        ({"tools": [{"function": {"name": 'a"'}}]}, "tools"),
        ({"tools": [{"function": {"name": "a"}}] * 2}, "tools"),
        ({"tools": [{"function": {}}]}, "tools.0.function.name"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_a_bad_chat_is_named(server, changes, param):
    status, reply = server.http("/v1/chat/completions", {"messages": CHAT} | changes)
    assert (status, reply["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"[" * 100_000, 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b" " * ((4 << 20) + 1), 413),
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404),
        ("/v1/completions", None, 405),
        ("/nowhere", None, 404),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_errors_have_the_same_shape(server, path, body, status):
    got, reply = server.http(path, body)
    assert got == reply["error"]["code"] == status
    assert set(reply["error"]) == {"message", "type", "param", "code"}
