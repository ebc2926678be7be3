"""The public gRPC API, through the Python client and grpcurl."""

import asyncio
import json
import math
import shutil
import subprocess
import sys

import grpc
import pytest
import transformers
from grpc_health.v1 import health_pb2, health_pb2_grpc

import shardline
from shardline import AsyncClient, ShardlineError
from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub
from support.server import ROOT, SLOW

CHAT = [{"role": "user", "content": "Hello"}]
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
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_setting_is_named_and_reaches_no_shard(server, field, value):
    server.wait_idle()
    server.client.generate("x", max_tokens=1)  # its step comes after any that are still in flight
    steps = server.load.steps
    error = refusal(server.client.generate, "Hello", **{field: value})
    assert error.code == grpc.StatusCode.INVALID_ARGUMENT and f"`{field}`" in error.message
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


def test_the_public_names_are_documented_and_options_match_the_proto():
    docs = (ROOT / "docs/api.md").read_text()
    assert all(f"`{name}`" in docs for name in shardline.__all__)
    fields = {field.name for field in pb.GenerateRequest.DESCRIPTOR.fields}
    assert set(shardline.Options.__annotations__) == fields - {
        "prompt",
        "token_ids",
        "chat",
        "inputs",
    }
