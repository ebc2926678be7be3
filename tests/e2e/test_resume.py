"""ResumeStream: wherever a stream is cut, the rest is what it would have been."""

import random

import grpc
import pytest

from shardline import ShardlineError, collect
from shardline._client import requests
from shardline._client.attempts import Progress
from shardline._client.errors import rpc_errors
from shardline._client.replies import split
from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub
from support import adapters, agents, families, vision
from support.image_files import data_url, saved
from support.server import Server

CHAT = [{"role": "user", "content": "Will it rain?"}]
TOOL = {"name": "get_weather", "parameters": {"type": "object"}}
SCHEMA = {"type": "array", "items": {"enum": ["é€", 10, None]}, "minItems": 3, "maxItems": 4}


@pytest.fixture
def connect(stack):
    return lambda server: GenerationStub(stack.enter_context(grpc.insecure_channel(server.address)))


def read(call):
    with rpc_errors():
        return [message for coalesced in call for message in split(coalesced)]


def by_choice(messages):
    """Choices may interleave in any order, and whichever ends last has the total."""
    copies = [pb.GenerateStreamResponse.FromString(m.SerializeToString()) for m in messages]
    assert [m.HasField("total_usage") for m in copies] == [False] * (len(copies) - 1) + [True]
    total = copies[-1].total_usage.SerializeToString()
    copies[-1].ClearField("total_usage")
    return sorted(copies, key=lambda message: message.choice), total


def check_every_cut(stub, input, **options):
    """Returns the whole reply."""
    request = requests.generate(input, options)
    if "seed" in options:
        read(stub.GenerateStream(request))  # so that a choice that starts anew has the same hit
    whole = read(stub.GenerateStream(request))
    progress, expected = Progress(request), by_choice(whole)
    for cut, message in enumerate(whole, 1):
        progress.record(message)
        rest = read(progress.open(stub))
        # Without a seed, a choice that has sent nothing yet may become anything.
        if "seed" in options or len({m.choice for m in whole[:cut]}) == options.get("n", 1):
            assert by_choice(whole[:cut] + rest) == expected, (cut, options)
    return collect(whole)


def random_options(rng):
    """Each feature that keeps state along a reply, in about a third of the cases."""
    features = [
        {"n": 2},
        {"coalesce": True},
        {"prompt_logprobs": True, "top_logprobs": 2},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1},
        {"relative_frequency": True, "processed_logprobs": True},
        {"min_tokens": 6, "logit_bias": {1: 6}},
        {"stop_token_ids": rng.sample(range(2, 300), 12), "include_stop": rng.random() < 0.5},
        {"allowed_token_ids": range(2, 250), "bad_words": ["a", "the cat"]},
        {"json_schema": SCHEMA},
    ]
    options = {"max_tokens": 12, "seed": rng.randrange(2**64)}
    for feature in features:
        options |= feature if rng.random() < 0.35 else {}
    return options


@pytest.mark.quick(seed=range(10))
@pytest.mark.parametrize("seed", range(100))
def test_every_cut_of_a_random_request(server, connect, seed):
    rng = random.Random(seed)
    input = rng.choice(["Once upon a time, " * 5, CHAT, [[5, 6, 7], "Hello"]])
    check_every_cut(connect(server), input, **random_options(rng))


def test_held_back_characters_and_stop_strings(server, connect):
    options = {"constraint": {"regex": "😀é😀ab€abc€x"}, "stop": ["😀x", "abc€"], "seed": 1}
    reply = check_every_cut(connect(server), "a", **options)
    assert (reply.text, reply.stop_string) == ("😀é😀ab€", "abc€")
    assert any("\ufffd" in token.text for token in reply.tokens)


def test_a_request_with_no_seed_or_no_tokens(server, connect):
    stub = connect(server)
    check_every_cut(stub, "a", n=2, max_tokens=6, ignore_eos=True)
    check_every_cut(stub, ["ab", "cd"], max_tokens=0, prompt_logprobs=True, seed=1)


def test_usage_keeps_the_first_prefix_hit(server, connect):
    reply = check_every_cut(connect(server), [77, 78] * 20, max_tokens=20, ignore_eos=True)
    assert reply.usage.cached_tokens == 0


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"thinking_token_budget": 0}])
def test_reasoning_and_tool_calls(agent, connect, options):
    reply = check_every_cut(connect(agent), CHAT, tools=[TOOL], max_tokens=30, seed=5, **options)
    if "thinking_token_budget" not in options:
        assert reply.reasoning and reply.finish_reason == pb.FINISH_REASON_TOOL_CALLS


def test_a_thinking_budget_counts_the_replayed_tokens(agent, connect):
    # The scripted reasoning is one token, so this one is begun by hand and made of random bytes.
    chat = [*CHAT, {"role": "assistant", "reasoning": "So", "content": ""}]
    options = {"continue_final_message": True, "thinking_token_budget": 4, "max_tokens": 20}
    stub, letters = connect(agent), agent.client.tokenize("qwz", add_special_tokens=False).tokens
    bias = {token.id: 100 for token in letters[-3:]}
    reply = check_every_cut(stub, chat, seed=1, logit_bias=bias, **options)
    assert len(reply.reasoning) == 4 and reply.text


def test_tool_call_ids_differ_between_turns_and_choices(agent):
    history, ids = list(CHAT), []
    for _ in range(2):
        reply = collect(agent.client.stream(history, tools=[TOOL], seed=1, n=2))
        ids += [choice.tool_calls[0].id for choice in (reply, *reply.other_choices)]
        history += [reply, {"role": "tool", "tool_call_id": ids[-2], "content": agents.AGAIN}]
    assert len(set(ids)) == 4


def test_a_long_reply_is_replayed_in_pieces(server, connect):
    stub, options = connect(server), {"constraint": {"regex": "[0-9]{900}"}, "max_tokens": 700}
    request = requests.generate("a", options)
    whole, progress = read(stub.GenerateStream(request)), Progress(request)
    for message in whole[:-5]:
        progress.record(message)
    assert len(whole) > 300 and read(progress.open(stub)) == whole[-5:]


def test_the_seed_and_the_tokens_are_enough(server, connect):
    stub, request = connect(server), pb.GenerateRequest(prompt="a", seed=9, max_tokens=8)
    whole = read(stub.GenerateStream(request))
    received = pb.Received(token_ids=[message.token.id for message in whole[:3]])
    assert (
        read(stub.ResumeStream(pb.ResumeRequest(request=request, received=[received]))) == whole[3:]
    )


@pytest.mark.parametrize(
    ("options", "received", "field", "words"),
    [
        ({}, [{"token_ids": [5]}], "seed", "is missing"),
        ({"seed": 2}, [{"seed": 1}], "seed", "the request gives it 2"),
        ({}, [{"seed": 1, "choice": 1}], "choice", "from 0 to 0"),
        ({}, [{"seed": 1, "choice": -1}], "choice", "from 0 to 0"),
        ({}, [{"seed": 1}] * 2, "choice", "twice"),
        ({}, [{"seed": 1, "token_ids": [-1]}], "token_ids", "ids go from 0"),
        ({}, [{"seed": 1, "token_ids": [10**6]}], "token_ids", "ids go from 0"),
        ({"max_tokens": 2}, [{"seed": 1, "token_ids": [5] * 3}], "token_ids", "only 2"),
        ({}, [{"seed": 1, "token_ids": [5] * 10**6}], "token_ids", "may have only"),
        ({"stop_token_ids": [6]}, [{"seed": 1, "token_ids": [5, 6, 7]}], "token_ids", "ended"),
        ({"json_schema": SCHEMA}, [{"seed": 1, "token_ids": [5] * 9}], "token_ids", "grammar"),
        ({}, [{"seed": 1, "cached_tokens": 99}], "cached_tokens", "from 0"),
        ({}, [{"seed": 1, "fingerprint": "other"}], "fingerprint", "other weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_resume_data_is_named(server, connect, options, received, field, words):
    resume = pb.ResumeRequest(request=requests.generate("a", options), received=received)
    with pytest.raises(ShardlineError, match=f"INVALID_ARGUMENT.*{words}") as caught:
        read(connect(server).ResumeStream(resume))
    assert caught.value.field == f"received.{field}"
    server.wait_idle()


def test_the_fingerprint_stands_for_the_model_and_the_prompt(server, agent):
    def fingerprint(server, ids, **options):
        return next(server.client.stream(ids, max_tokens=1, **options)).received.fingerprint

    first = fingerprint(server, [5, 6])
    assert first == fingerprint(server, [5, 6], cache_salt="a")
    assert len({first, fingerprint(server, [5, 7]), fingerprint(agent, [5, 6])}) == 3


def test_adapters_and_x_lora_scalings(tiny, tmp_path, connect):
    adapters.lora(tiny, tmp_path / "a", 0)
    adapters.xlora(tiny, tmp_path / "x", [["q_proj", "up_proj"]] * 2)
    with Server.serve(tiny, f"--lora-adapters=a={tmp_path}/a,x={tmp_path}/x") as server:
        stub, options = connect(server), {"seed": 1, "max_tokens": 20, "ignore_eos": True}
        for after in (None, 0, 5):
            settings = {"model": "x", "scalings": True, "freeze_scalings_after": after}
            reply = check_every_cut(stub, list(range(2, 32)), **settings, **options)
            assert all(token.scalings for token in reply.tokens)
        received = next(server.client.stream("a", model="a")).received
        with pytest.raises(ShardlineError, match="other weights, adapters"):
            read(stub.ResumeStream(pb.ResumeRequest(request={"prompt": "a"}, received=[received])))


@pytest.mark.full
def test_a_chat_with_an_image(tmp_path, connect):
    image = {"type": "image_url", "image_url": {"url": data_url(saved(vision.picture(60, 40)))}}
    chat = [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]
    with Server.serve(vision.write("idefics3", tmp_path / "model")) as server:
        check_every_cut(connect(server), chat, max_tokens=20, seed=1, ignore_eos=True)


@pytest.mark.full
def test_a_model_with_recurrent_layers(tmp_path, connect):
    families.write("lfm2", tmp_path)
    with Server.serve(tmp_path) as server:
        check_every_cut(connect(server), list(range(2, 42)), max_tokens=40, seed=1, ignore_eos=True)
