"""The public gRPC API, through the Python client and grpcurl."""

import asyncio
import json
import math
import re
import shutil
import subprocess
import sys

import grpc
import pytest
import transformers
from google.rpc import code_pb2, error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardline import AsyncClient, ShardlineError
from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub
from shardline_router.api.grpc import requests
from shardline_router.core.errors import ErrorKind
from support import agents
from support.server import ROOT, SLOW

CHAT = [{"role": "user", "content": "Hello"}]
WEATHER = pb.Tool(name="get_weather", parameters_json='{"properties": {"city": {}, "days": {}}}')
SEEDED = {"max_tokens": 24, "seed": 3, "ignore_eos": True}


def refusal(call, *args, **options):
    with pytest.raises(ShardlineError) as caught:
        call(*args, **options)
    return caught.value


def test_a_stream_is_the_whole_reply_token_by_token(server):
    whole = server.client.generate("Hello", top_logprobs=2, **SEEDED)
    messages = list(server.client.stream("Hello", top_logprobs=2, **SEEDED))
    assert [message.token for message in messages] == list(whole.tokens)
    assert "".join(message.text for message in messages) == whole.text
    assert [m.finish_reason for m in messages] == [0] * 23 + [pb.FINISH_REASON_LENGTH]
    assert (messages[-1].usage, messages[-1].seed) == (whole.usage, 3)
    assert whole.usage.completion_tokens == 24 and len(whole.tokens[0].top) == 2


def test_a_coalesced_stream_has_the_same_messages_in_fewer(server):
    options = {"n": 4, "top_logprobs": 2, "prompt_logprobs": True, **SEEDED}

    def by_choice(messages):
        messages = list(messages)
        messages[-1].ClearField("total_usage")  # Any of the choices may be the last to finish.
        return sorted(messages, key=lambda message: message.choice)

    async def through_the_async_client():
        async with AsyncClient(server.address) as client:
            return [m async for m in client.stream("Hello", coalesce=True, **options)]

    expected = by_choice(server.client.stream("Hello", **options))
    assert by_choice(server.client.stream("Hello", coalesce=True, **options)) == expected
    assert by_choice(asyncio.run(through_the_async_client())) == expected
    with grpc.insecure_channel(server.address) as channel:
        for coalesce in (False, True):
            request = pb.GenerateRequest(prompt="Hello", coalesce=coalesce, **options)
            sizes = [1 + len(m.following) for m in GenerationStub(channel).GenerateStream(request)]
            # Every step has a token for each of the four choices.
            assert sum(sizes) == 4 * 24 and (len(sizes) <= 24 if coalesce else max(sizes) == 1)


def test_text_ids_and_chat_give_the_same_prompt(server, tiny):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny)
    text = theirs.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    tokenized = server.client.tokenize(CHAT)
    ids = [token.id for token in tokenized.tokens]
    assert (tokenized.text, ids) == (text, theirs.encode(text))
    assert server.client.tokenize(ids) == tokenized and tokenized.tokens[0].special
    replies = [server.client.generate(input, **SEEDED).tokens for input in (CHAT, text, ids)]
    assert replies[0] == replies[1] == replies[2]


def test_an_empty_list_of_inputs_is_refused(server):
    error = refusal(server.client.generate, pb.Inputs())
    assert error.code == grpc.StatusCode.INVALID_ARGUMENT
    assert "`inputs` has 0 prompts" in error.message


def test_template_variables(server):
    chat = pb.Chat(messages=CHAT, template_variables_json='{"speaker": "poet"}')
    assert server.client.tokenize(chat).text.endswith("[poet]")


def test_the_reported_seed_repeats_a_reply(server):
    first, second = (server.client.generate("Hello", max_tokens=20, ignore_eos=True) for _ in "12")
    assert first.tokens != second.tokens
    again = server.client.generate("Hello", max_tokens=20, ignore_eos=True, seed=first.seed)
    assert again.tokens == first.tokens


@pytest.mark.parametrize(
    "settings", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-30}]
)
def test_a_filter_at_its_tightest_is_greedy(server, settings):
    greedy = server.client.generate("Hello", temperature=0, **SEEDED).tokens
    assert server.client.generate("Hello", **SEEDED).tokens != greedy
    assert server.client.generate("Hello", **SEEDED | settings).tokens == greedy


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0.1},
        {"repetition_penalty": 9},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
    ],
)
def test_other_settings_reach_the_sampler(server, settings):
    base = SEEDED | {"logit_bias": dict.fromkeys(range(50, 54), 6)}
    assert (
        server.client.generate("Hi", **base | settings).tokens
        != server.client.generate("Hi", **base).tokens
    )


def test_the_async_client(server):
    async def main():
        async with AsyncClient(server.address) as client:
            streamed = [message.token async for message in client.stream(CHAT, **SEEDED)]
            assert streamed == list((await client.generate(CHAT, **SEEDED)).tokens)
            assert (await client.tokenize("a")).tokens[0].text == "a"
            assert (await client.info()).model_id == server.model
            with pytest.raises(ShardlineError, match="INVALID_ARGUMENT"):
                await client.generate("")
            return streamed

    assert asyncio.run(main()) == list(server.client.generate(CHAT, **SEEDED).tokens)


def test_info(server):
    info = server.client.info()
    assert (info.architecture, info.dtype, info.vocab_size, info.num_shard) == (
        "llama",
        "float16",
        400,
        1,
    )
    assert info.kernels.startswith("cpu/") and info.eos_token_ids == [1] and info.has_chat_template
    assert (info.limits.max_total_tokens, info.limits.max_concurrent_requests) == (4096, 24)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("temperature", value) for value in (math.nan, math.inf, -0.1)),
        *(("top_p", value) for value in (0, 1.5, math.nan)),
        *(("logit_bias", value) for value in ({-1: 1}, {400: 1}, {3: math.nan}, {3: 101})),
        *(("stop_token_ids", value) for value in ([-1], [400], [2] * 257)),
        *(("stop", value) for value in ([""], ["x" * 257], ["x"] * 33)),
        ("max_tokens", -1),
        ("max_tokens", 4096),
        ("min_tokens", 5000),
        ("top_k", -2),
        ("min_p", 2),
        ("typical_p", 0),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", math.nan),
        ("top_logprobs", 21),
        ("thinking_token_budget", -1),
        ("allowed_token_ids", [400]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_setting_is_named_and_reaches_no_shard(server, field, value):
    server.wait_idle()
    server.client.generate("x", max_tokens=1)  # its step comes after any that are still in flight
    steps = server.load.steps
    error = refusal(server.client.generate, "Hello", **{field: value})
    assert error.code == grpc.StatusCode.INVALID_ARGUMENT and f"`{field}`" in error.message
    assert (error.field, error.index) == (field, None) and error.request_id
    assert server.load.steps == steps


@pytest.mark.parametrize(
    ("input", "words"),
    [
        ([5, -1], ["token_ids", "-1"]),
        ([400], ["token_ids", "400", "399"]),
        ([], ["empty"]),
        ("", ["prompt", "empty"]),
        ("x" * 5000, ["prompt", "5000", "4096"]),
        ([{"role": "pirate", "content": "x"}], ["messages", "no such role"]),
        (pb.Chat(), ["messages"]),
        (pb.Chat(messages=CHAT, template_variables_json="[" * 9999), ["template_variables_json"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_input_is_named(server, input, words):
    error = refusal(lambda: list(server.client.stream(input)))
    assert error.code == grpc.StatusCode.INVALID_ARGUMENT
    assert all(word in error.message for word in words), error.message


def test_other_status_codes(server):
    generate, codes = server.client.generate, grpc.StatusCode
    assert refusal(generate, "a", model="other" * 9999).code == codes.NOT_FOUND
    assert refusal(generate, "a" * (5 << 20)).code == codes.RESOURCE_EXHAUSTED
    assert (
        refusal(generate, "a", seed=SLOW, ignore_eos=True, timeout=0.5).code
        == codes.DEADLINE_EXCEEDED
    )
    server.wait_idle()


def test_health(server):
    with grpc.insecure_channel(server.address) as channel:
        for service in ("", "shardline.v1.Generation", "liveness"):
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service)
            )
            assert reply.status == reply.SERVING


def test_grpcurl_finds_the_service_by_reflection(server):
    if not (grpcurl := shutil.which("grpcurl")):
        pytest.skip("grpcurl is not installed")
    body = '{"prompt":"Hello","max_tokens":16,"temperature":0}'
    method = "shardline.v1.Generation/GenerateStream"
    out = subprocess.check_output(
        [grpcurl, "-plaintext", "-d", body, f"localhost:{server.grpc_port}", method], text=True
    )
    messages = json.loads("[" + out.replace("}\n{", "},{") + "]")
    assert len(messages) == 16
    assert (
        "".join(m["text"] for m in messages)
        == server.client.generate("Hello", max_tokens=16, temperature=0).text
    )


def test_neither_the_client_nor_the_router_loads_torch(server):
    code = "import sys, shardline; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    loaded = {
        child.cmdline()[4]: any("libtorch" in area.path for area in child.memory_maps())
        for child in server.children()
        if "shardline" in child.cmdline()
    }
    assert loaded == {"router": False, "shard": True}


def test_a_reply_has_its_parts_in_order(agent):
    reply = agent.client.generate(pb.Chat(messages=CHAT, tools=[WEATHER]))
    (call,) = reply.tool_calls
    assert json.loads(call.arguments_json) == agents.CALLS["get_weather"]
    reasoning = agents.CALL_REASONING.format("get_weather")
    assert reply.parts == [pb.Part(reasoning=reasoning), pb.Part(tool_call=call)]
    assert reply.reasoning == reasoning
    assert reply.usage.reasoning_tokens == reply.total_usage.reasoning_tokens == 1

    messages = list(agent.client.stream(CHAT))
    assert messages[0].parts == [pb.Part(reasoning=agents.ANSWER_REASONING)]
    assert messages[0].reasoning == agents.ANSWER_REASONING
    # Plain text is sent only once.
    assert "".join(m.text for m in messages if not m.parts) == agents.ANSWER
    assert agent.client.generate(CHAT).parts[1:] == [pb.Part(text=agents.ANSWER)]


def test_a_message_may_have_parts(agent):
    def prompt(*messages):
        return agent.client.tokenize(pb.Chat(messages=messages, tools=[WEATHER])).text

    texts = [{"text": "a"}, {"text": "b"}]
    assert prompt({"role": "user", "parts": texts}) == prompt({"role": "user", "content": "a\nb"})
    reply = agent.client.generate(pb.Chat(messages=CHAT, tools=[WEATHER]))
    result = {"role": "tool", "content": "sunny", "tool_call_id": reply.tool_calls[0].id}
    in_parts = prompt(*CHAT, {"role": "assistant", "parts": reply.parts}, result)
    fields = {"role": "assistant", "reasoning": reply.reasoning, "tool_calls": reply.tool_calls}
    assert in_parts == prompt(*CHAT, fields, result)
    assert "São Paulo" in in_parts and reply.reasoning in in_parts

    of_a_newer_client = pb.Part.FromString(b"\x7a\x01x")  # has only the unknown field 15
    for bad in ({"parts": [of_a_newer_client]}, {"content": "a", "parts": texts}):
        assert refusal(prompt, {"role": "user", **bad}).field == "messages"


def test_total_usage_counts_each_prompt_once_and_every_choice(server):
    prompts, options = [[5] * 40, [6, 7]], SEEDED | {"max_tokens": 5}
    server.client.generate(prompts[0], max_tokens=1)
    reply = server.client.generate(prompts, n=2, best_of=3, **options)
    assert reply.total_usage == pb.Usage(prompt_tokens=42, completion_tokens=30, cached_tokens=32)
    assert reply.usage.completion_tokens == 5 and len(reply.other_choices) == 3
    for coalesce in (False, True):
        *others, last = server.client.stream(prompts, n=3, coalesce=coalesce, **options)
        assert last.total_usage == reply.total_usage
        assert not any(message.HasField("total_usage") for message in others)


def test_the_stop_string_that_matched(agent):
    stop = ["never", "nny"]
    reply = agent.client.generate(CHAT, stop=stop)
    assert (reply.text, reply.stop_string) == ("It is su", "nny")
    assert list(agent.client.stream(CHAT, stop=stop))[-1].stop_string == "nny"
    assert agent.client.generate(CHAT, stop="never").stop_string == ""


def test_too_many_inputs_and_one_that_is_too_long(server):
    error = refusal(server.client.generate, ["a"] * 129)
    assert (error.field, error.index) == ("inputs", None) and "129" in error.message
    error = refusal(server.client.generate, ["a", "b", "x" * 5000, "c"], n=2)
    assert (error.field, error.index, error.reason) == ("inputs", 2, "CONTEXT_OVERFLOW")
    assert error.message.startswith("`inputs` at index 2 ") and "5000 tokens" in error.message


@pytest.mark.parametrize(
    ("inputs", "index"),
    [([{"prompt": ""}], 0), ([{"prompt": "a"}, {}], 1), ([{"prompt": "a"}, {"chat": {}}], 1)],
)
def test_any_bad_entry_of_inputs_has_its_index(server, inputs, index):
    error = refusal(lambda: list(server.client.stream(pb.Inputs(inputs=inputs))))
    assert (error.field, error.index, error.reason) == ("inputs", index, "INVALID")


def test_error_details_are_a_standard_status(server):
    request = pb.GenerateRequest(inputs={"inputs": [{"prompt": "a"}, {"prompt": ""}]})
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        GenerationStub(channel).Generate(request, metadata=[("x-request-id", "mine")])
    trailers = dict(caught.value.trailing_metadata())
    status = status_pb2.Status.FromString(trailers["grpc-status-details-bin"])
    assert (status.code, status.message) == (code_pb2.INVALID_ARGUMENT, caught.value.details())
    info, bad_request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    assert status.details[0].Unpack(info) and status.details[1].Unpack(bad_request)
    assert (info.domain, info.reason) == ("shardline", "INVALID")
    assert dict(info.metadata) == {"field": "inputs", "index": "1"}
    (violation,) = bad_request.field_violations
    assert violation.field == "inputs[1]" and "empty" in violation.description
    assert trailers["x-request-id"] == "mine"


def test_a_long_error_fits_the_trailers_that_a_client_accepts(server):
    # Past 8 KiB, a client refuses trailers only now and then. This one always does.
    options = [("grpc.absolute_max_metadata_size", 8 << 10)]
    request = pb.GenerateRequest(prompt="a", constraint={"regex": "(" + "語" * 3000})
    with (
        grpc.insecure_channel(server.address, options) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        GenerationStub(channel).Generate(request)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "語" * 100 in caught.value.details()


def test_every_reason_is_in_the_proto():
    proto = (ROOT / "proto/shardline_proto/generation.proto").read_text()
    assert all(re.search(rf"\b{kind.name}\b", proto) for kind in ErrorKind)


def test_allowed_token_ids_and_bad_words(server):
    a, b = (server.client.tokenize(letter).tokens[0].id for letter in "ab")
    assert set(server.client.generate("Hi", allowed_token_ids=[a, b], **SEEDED).text) == {"a", "b"}
    reply = server.client.generate("Hi", allowed_token_ids=[a, b], bad_words=["a"], **SEEDED)
    assert reply.text == "b" * 24


def test_only_the_same_cache_salt_shares_a_prefix(server):
    replies = [server.client.generate([9] * 40, max_tokens=1, cache_salt=salt) for salt in "aba"]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 32]


def test_allowed_and_strict_tools(agent):
    """The model would call get_weather for another city."""
    oslo = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    options = {"temperature": 0, "max_tokens": 200}
    strict = {"name": "get_weather", "parameters": oslo, "strict": True}
    (call,) = agent.client.generate(
        CHAT, tools=[strict], parallel_tool_calls=False, **options
    ).tool_calls
    assert json.loads(call.arguments_json) == {"city": "Oslo"}
    options |= {"tools": [WEATHER, {"name": "wait"}], "tool_choice": "required"}
    assert (
        agent.client.generate(CHAT, allowed_tools=["wait"], **options).tool_calls[0].name == "wait"
    )
    assert (
        refusal(agent.client.generate, CHAT, allowed_tools=["x"], **options).field
        == "allowed_tools"
    )


def test_a_chat_s_settings_reach_the_engine():
    chat = pb.Chat(messages=CHAT, tools=[{"name": "f", "strict": True}, {"name": "g"}])
    (plain,) = requests.requests(pb.GenerateRequest(chat=chat), [])
    assert [tool.strict for tool in plain.input.tools] == [True, False]
    assert plain.input.allowed_tools is plain.input.thinking is plain.thinking_token_budget is None
    chat.MergeFrom(pb.Chat(allowed_tools=["g"], thinking=False))
    (given,) = requests.requests(pb.GenerateRequest(chat=chat, thinking_token_budget=0), [])
    assert [tool.name for tool in given.input.usable_tools] == ["g"]
    assert (given.input.thinking, given.thinking_token_budget) == (False, 0)
