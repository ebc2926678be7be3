"""Structured output: JSON schemas, regexes, choices and grammars."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import grpc
import jsonschema
import openai
import pydantic
import pytest

from shardline import ShardlineError
from shardline_proto import generation_pb2 as pb
from support import models, schemas, traffic
from support.server import Server, wait_for

CHAT = [{"role": "user", "content": "Answer in JSON."}]


def check_replies_beside_plain_ones(server, count):
    def ask(seed):
        schema = schemas.varied(seed)
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        body = {"messages": CHAT, "response_format": wanted, "seed": seed, "max_tokens": 1500}
        status, reply = server.http("/v1/chat/completions", body)
        assert (status, reply["choices"][0]["finish_reason"]) == (200, "stop"), (schema, reply)
        text = reply["choices"][0]["message"]["content"]
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        return text

    plain = traffic.requests(4)
    alone = traffic.one_by_one(server.client, plain)
    with ThreadPoolExecutor(16) as threads:
        replies, rounds = [threads.submit(ask, seed) for seed in range(count)], 0
        while not all(reply.done() for reply in replies):
            assert traffic.Streams(server.client, plain).finish() == alone
            rounds += 1
    assert rounds and len({reply.result() for reply in replies}) > count * 0.6


def test_200_replies_validate_and_plain_ones_do_not_change(server):
    check_replies_beside_plain_ones(server, 200)


@pytest.mark.full
def test_200_replies_of_a_real_model():
    with Server.serve(models.SMOL_135M, "--quantize=int4") as server:
        check_replies_beside_plain_ones(server, 200)


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"^\d{2}/[a-f]{3}é$", "[0-9]{2}/[a-f]{3}é"),
        ("regex", "", ""),
        ("choice", ["yes", "yes indeed", 'n"o\n', "🙂", ""], 'yes|yes indeed|n"o\n|🙂|'),
        ("grammar", 'start: "(" NUMBER ("+" NUMBER)? ")"\nNUMBER: /[1-9]/', r"\(\d(\+\d)?\)"),
        ("grammar", 'root ::= "<" letter letter ">"\r\nletter ::= [x-z]\r\n', "<[x-z]{2}>"),
        ("json", '{"enum": [1, true]}', "1|true"),
    ],
)
def test_each_kind_of_constraint_in_each_api(server, kind, value, pattern):
    texts = []
    for spelled in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": value}):
        body = {"prompt": "a", "n": 6, "seed": 1, "max_tokens": 40} | spelled
        texts.append([c["text"] for c in server.http("/v1/completions", body)[1]["choices"]])
    grpc_forms = {"json": {"json_schema": value}, "choice": {"choice": {"texts": value}}}
    reply = server.client.generate("a", n=6, seed=1, constraint=grpc_forms.get(kind, {kind: value}))
    assert texts[0] == texts[1] == [choice.text for choice in (reply, *reply.other_choices)]
    assert all(re.fullmatch(pattern, text) for text in texts[0]), texts[0]


def test_openais_parsed_output(server):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=0, le=4)

    class Home(pydantic.BaseModel):
        pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)

    options = {"model": "tgi", "messages": CHAT, "response_format": Home, "seed": 1}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as api:
        parsed = api.chat.completions.parse(**options).choices[0].message.parsed
        with api.chat.completions.stream(**options) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed.pets[0], Pet)


@pytest.mark.parametrize("name", schemas.REWRITTEN)
def test_library_schemas_as_a_response_format_and_in_a_forced_call(server, name):
    value, is_right = schemas.REWRITTEN[name]
    parameters = schemas.closed(["value"], value=value)
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}

    def messages(**fields):
        body = {"messages": CHAT, "n": 3, "seed": 1, "max_tokens": 500} | fields
        status, reply = server.http("/v1/chat/completions", body)
        assert status == 200, reply
        return [choice["message"] for choice in reply["choices"]]

    values = [json.loads(message["content"]) for message in messages(response_format=wanted)]
    for message in messages(tools=[tool], tool_choice="required", parallel_tool_calls=False):
        values.append(json.loads(message["tool_calls"][0]["function"]["arguments"])["value"])
    for each in values:
        jsonschema.validate(each, value)
        assert is_right(each)


def test_a_grammars_end_wins_over_min_tokens_and_ignore_eos(server):
    options = {"min_tokens": 6, "max_tokens": 9, "logit_bias": {1: 100}, "ignore_eos": True}
    lengths = [
        (len(reply.tokens), reply.finish_reason)
        for regex in ("7", "7*")
        for reply in [server.client.generate("a", constraint={"regex": regex}, **options)]
    ]
    assert lengths == [(2, pb.FINISH_REASON_EOS), (7, pb.FINISH_REASON_EOS)]


CHAIN = "".join(f'r{i}: r{i + 1} "a"\n' for i in range(10000))


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"json_schema": '{"type": "strin"}'}, "strin"),
        ({"json_schema": '{"items": {"maxContains": 1}}'}, "at #/items: `maxContains`"),
        ({"json_schema": '{"$ref": "http://127.0.0.1:9/a"}'}, "127.0.0.1"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"choice": {}}, "at least one"),
        ({"grammar": "start: start"}, "no text can complete it"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"regex": "a" * 300_000}, "limit is 262144"),
        ({"grammar": f'start: r0\n{CHAIN}r10000: "b"'}, "too deep"),  # overflows a stack
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_refused_with_the_compilers_reason(server, constraint, words):
    with pytest.raises(ShardlineError, match=f"(?s)`constraint`.*{words}") as caught:
        server.client.generate("a", constraint=constraint)
    assert caught.value.code is grpc.StatusCode.INVALID_ARGUMENT
    assert server.client.generate("a", constraint={"regex": "ok"}).text == "ok"


def test_a_small_grammar_may_force_gigabytes_of_text(server):
    rules = "".join(f"r{i}: {f'r{i + 1} ' * 10}\n" for i in range(7))
    grammar = f'%llguidance {{"no_forcing": false}}\nstart: r0\n{rules}r7: "{"ab " * 1000}"'
    reply = server.client.generate("a", constraint={"grammar": grammar}, max_tokens=20, timeout=60)
    assert len(reply.text) >= 20 and ("ab " * 60).startswith(reply.text)


def test_a_grammar_that_fails_midway_fails_only_its_request(server):
    plain = traffic.requests(3)
    others = traffic.Streams(server.client, plain)
    with pytest.raises(ShardlineError, match="no text can complete it"):
        server.client.generate("a", constraint={"grammar": 'start: /[ab]/ /[cd]/ on\non: on "e"'})
    assert others.finish() == traffic.one_by_one(server.client, plain)


def test_grammar_state_survives_preemption_and_a_crash(tiny):
    pattern = r"([a-z]{3}[0-9],){30}"
    requests = [
        request | {"constraint": {"regex": pattern}, "max_tokens": 160}
        for request in traffic.requests(8)
    ]
    with Server.serve(tiny, "--num-shard=2", "--kv-cache-tokens=512") as server:
        alone = traffic.one_by_one(server.client, requests)
        streams = traffic.Streams(server.client, requests)
        wait_for(lambda: streams.tokens > 50)
        server.shards()[0].kill()
        assert streams.finish() == alone
        assert server.load.preemptions > 0 and server.load.recoveries == 1
    assert all(re.fullmatch(pattern, "".join(text for text, *_ in trace)) for trace in alone)
