"""The Python client's arguments and helpers. test_grpc.py tests the API behind it."""

import asyncio
import json
import pickle
import re
import socket

import grpc
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import pydantic_function_tool
from openai.types.chat import ChatCompletionMessage

import shardline
from shardline import AsyncClient, Client, ShardlineError, choices, collect
from shardline._client import pooling, requests
from shardline._client.options import ChatOptions
from shardline_proto import generation_pb2 as pb
from support import agents
from support.server import ROOT

CHAT = [{"role": "user", "content": "Hello"}]
SEEDED = {"max_tokens": 8, "seed": 3, "ignore_eos": True}
GUIDE = (ROOT / "docs/grpc-clients.md").read_text()


class get_weather(pydantic.BaseModel):
    """Looks up the weather."""

    city: str
    days: int


SCHEMA = {
    key: value for key, value in get_weather.model_json_schema().items() if key != "description"
}
FUNCTION = {"name": "get_weather", "description": "Looks up the weather.", "parameters": SCHEMA}


def refusal(call, *args, **options):
    with pytest.raises(ShardlineError) as caught:
        call(*args, **options)
    return caught.value


def test_a_list_of_inputs_gives_each_its_own_reply(server):
    inputs = ["Hello", [5, 6], CHAT, np.array([7, 8]), pb.Chat(messages=CHAT)]
    expected = [server.client.generate(input, **SEEDED).tokens for input in inputs]

    async def main():
        async with AsyncClient(server.address) as client:
            return await client.generate(inputs, **SEEDED)

    for reply in (server.client.generate(inputs, **SEEDED), asyncio.run(main())):
        assert [choice.tokens for choice in choices(reply)] == expected
        assert not choices(reply)[0].other_choices and len(reply.other_choices) == 4


def test_a_collected_stream_is_the_whole_reply(server, agent):
    options = {"n": 2, "prompt_logprobs": True, "top_logprobs": 1, **SEEDED}
    whole = server.client.generate(["a", "bc"], **options)
    assert collect(server.client.stream(["a", "bc"], **options)) == whole

    options = {"tools": [get_weather], "seed": 1, "prompt_logprobs": True}
    whole = agent.client.generate(CHAT, **options)
    messages = list(agent.client.stream(CHAT, **options))
    whole.tool_calls[0].id = whole.parts[1].tool_call.id = collect(messages).tool_calls[0].id
    assert collect(messages) == whole
    for message in messages:
        message.ClearField("parts")  # as from an older server
    assert collect(messages) == whole


@pytest.mark.parametrize(
    "tool",
    [
        get_weather,
        FUNCTION,
        {"type": "function", "function": FUNCTION},
        {"type": "function", **FUNCTION, "parameters": json.dumps(SCHEMA)},
        {**FUNCTION, "parameters": None, "input_schema": SCHEMA, "cache_control": {}},
        {**FUNCTION, "parameters": None, "inputSchema": SCHEMA, "title": "Weather"},
    ],
)
def test_every_form_of_a_tool_is_the_same_tool(tool):
    (sent,) = requests.generate(CHAT, {"tools": [tool]}).chat.tools
    assert (sent.name, sent.description, sent.strict) == ("get_weather", get_weather.__doc__, False)
    assert json.loads(sent.parameters_json) == SCHEMA


@pytest.mark.parametrize(
    ("choice", "field"),
    [
        ("none", {"tool_choice": pb.TOOL_CHOICE_NONE}),
        ("required", {"tool_choice": pb.TOOL_CHOICE_REQUIRED}),
        ("f", {"required_tool": "f"}),
        ({"type": "function", "function": {"name": "auto"}}, {"required_tool": "auto"}),
    ],
)
def test_chat_options_apply_to_every_chat_and_change_no_argument(choice, field):
    chat = pb.Chat(messages=CHAT)
    options = {"tool_choice": choice, "thinking": False, "template_variables": {"a": "é"}}
    expected = pb.Chat(messages=CHAT, thinking=False, template_variables_json='{"a": "é"}', **field)
    for inputs in ([chat, CHAT], both := pb.Inputs(inputs=[{"chat": chat}] * 2)):
        sent = requests.generate(inputs, options).inputs.inputs
        assert [input.chat for input in sent] == [expected, expected]
    assert chat == both.inputs[0].chat == pb.Chat(messages=CHAT)


def test_schemas_as_python_values(server):
    class Verdict(pydantic.BaseModel):
        model_config = pydantic.ConfigDict(extra="forbid")
        guilty: bool

    for options in (
        {"json_schema": Verdict},
        {"json_schema": pydantic.TypeAdapter(Verdict)},
        {"json_schema": Verdict.model_json_schema()},
        {"constraint": {"json_schema": Verdict}},
    ):
        Verdict.model_validate_json(server.client.generate("a", seed=1, **options).text)
    assert server.client.generate("a", constraint={"choice": ["yes", "no"]}).text in ("yes", "no")


def test_openai_messages_give_the_prompt_that_the_openai_route_does(agent):
    tools = [pydantic_function_tool(get_weather)]
    parts = [{"type": "text", "text": "Weather"}, {"type": "text", "text": "today?"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]

    def over_http():
        return agent.http("/v1/chat/completions", {"messages": messages, "tools": tools})[1]

    said = over_http()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "sunny"}
    messages += [said, result]
    expected = over_http()["usage"]["prompt_tokens"]
    for message in (said, ChatCompletionMessage(**said)):
        reply = agent.client.generate([*messages[:2], message, result], tools=tools)
        assert (reply.text, reply.usage.prompt_tokens) == (agents.ANSWER, expected)
        assert reply.usage.cached_tokens > expected - 17  # All its full blocks are the same.


@pytest.mark.parametrize("streamed", [False, True])
def test_a_ten_turn_tool_loop_stays_in_the_prefix_cache(agent, streamed):
    history = [{"role": "user", "content": f"Will it rain? {streamed} " * 10}]
    before = 0
    for turn in range(10):
        if streamed:
            reply = collect(agent.client.stream(history, tools=[get_weather]))
        else:
            reply = agent.client.generate(history, tools=[get_weather])
        assert reply.usage.cached_tokens >= 0.95 * before
        before = reply.usage.prompt_tokens + reply.usage.completion_tokens
        history.append(reply)
        for call in reply.tool_calls:
            assert json.loads(call.arguments_json) == agents.CALLS["get_weather"]
            result = agents.AGAIN if turn < 8 else "sunny"
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert (reply.text, len(history)) == (agents.ANSWER, 20)


def test_the_tool_loop_of_the_guide(agent, capsys):
    (code,) = [c for c in re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL) if "tools=" in c]
    exec(code.replace("localhost:50051", agent.address), {})
    assert capsys.readouterr().out == agents.ANSWER + "\n"


def test_the_proto_s_own_forms_are_sent_as_they_are():
    call = {"id": "1", "name": "f", "arguments_json": "{}"}
    message = {"role": "assistant", "reasoning": "r", "name": "n", "tool_calls": [call]}
    options = {
        "constraint": {"choice": {"texts": ["a"]}},
        "adapters": [{"name": "a", "weight": 0.5}, pb.AdapterUse(name="b")],
        "stop_token_ids": range(3),
        "logit_bias": {np.int64(1): np.float32(2)},
        "seed": None,
    }
    expected = pb.GenerateRequest(chat={"messages": [message]}, **options)
    assert requests.generate([message], options) == expected
    for ids in (np.arange(3), range(3), (0, 1, 2), pb.TokenIds(ids=[0, 1, 2]).ids):
        assert requests.generate(ids, {}) == pb.GenerateRequest(token_ids={"ids": [0, 1, 2]})


@pytest.mark.parametrize(
    ("input", "options", "start"),
    [
        (None, {}, "`input` must be text"),
        (CHAT[0], {}, "`input` must be text"),
        ([1.5], {}, "`input` must be a list, with each entry an integer"),
        (["a", 1], {}, "`input[1]` must be text"),
        ("\ud800", {}, "`input` must be a string of valid Unicode"),
        ([{"role": "user", "contnet": "a"}], {}, "`input[0]` has the unknown key 'contnet'; did"),
        ([{"role": "user", "content": 1}], {}, "`input[0].content` must be a string or a list"),
        ([{"content": [{"type": "input_audio"}]}], {}, "`input[0].content[0]` has the type"),
        ([{"content": [{"type": "image_url"}]}], {}, "`input[0].content[0]` must have one image"),
        ([{"content": [{"image": "a.png"}]}], {}, "`input[0].content[0].image` is 'a.png', which"),
        ([{"content": [ROOT / "no.png"]}], {}, "`input[0].content[0]` cannot be read"),
        ("a", {"max_token": 1}, "`max_token` is not an option of this call; did you mean `max_t"),
        ("a", {"max_tokens": "1"}, "`max_tokens` must be an integer"),
        ("a", {"seed": -1}, "`seed` must be an integer from 0"),
        ("a", {"seed": 10**5000}, "`seed` must be an integer from 0"),
        ("a", {"logit_bias": {"1": 1}}, "`logit_bias` must be a dict, with each key an integer"),
        ("a", {"tools": [FUNCTION]}, "`tools` needs a list of messages"),
        ("a", {"json_schema": int}, "`json_schema` must be a JSON schema"),
        ("a", {"json_schema": {"enum": {1}}}, "`json_schema` cannot be written as JSON"),
        ("a", {"json_schema": {}, "constraint": {}}, "`json_schema` is a second constraint"),
        ("a", {"timeout": "1"}, "`timeout` must be a number"),
        (CHAT, {"tools": FUNCTION}, "`tools` must be a list"),
        (CHAT, {"tools": [{"name": 1}]}, "`tools[0].name` must be a string"),
        (CHAT, {"allowed_tools": []}, "`allowed_tools` is empty"),
    ],
    ids=lambda value: ascii(value)[:30] if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(server, input, options, start):
    async def main():
        async with AsyncClient(server.address) as client:
            await client.generate(input, **options)

    for call in (
        lambda: server.client.generate(input, **options),
        lambda: list(server.client.stream(input, **options)),
        lambda: asyncio.run(main()),
    ):
        error = refusal(call)
        assert error.code == grpc.StatusCode.INVALID_ARGUMENT and error.message.startswith(start)
        assert error.field == re.match(r"`(\w+)", start)[1]


def test_a_bad_address_or_key_is_named_and_the_key_is_not_shown():
    assert refusal(Client, 50051).field == "address"
    error = refusal(Client, api_key="secret\n")
    assert error.field == "api_key" and "secret" not in error.message


KEYS = st.sampled_from(
    """role content parts type text tool_call tool_calls function name arguments arguments_json id
    index reasoning_content parameters strict json_schema regex choice texts weight
    image image_url url""".split()  # noqa: SIM905
)
ODDITIES = [
    get_weather, get_weather(city="a", days=1), pydantic.BaseModel, int, object(), len, b"\xff",
    "\ud800", 10**400, 2**31, -1, np.ones((2, 2)), np.array(1), np.array(["a"]), {1}, {1: 2},
    pb.Chat(), pb.Inputs(), pb.Tool(), pb.Part(), pb.GenerateResponse(), pb.ChatMessage(),
    "text", "function", "auto", CHAT[0], FUNCTION, "image_url", "data:;base64,é", "http://\ud800",
    ROOT, ROOT / "\0", pb.Image(),
]  # fmt: skip
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=2) | st.sampled_from(ODDITIES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
OPTIONS = sorted(shardline.Options.__annotations__)


def sent_or_named(input, options, argument):
    for translate in (requests.generate, requests.tokenize):
        try:
            translate(input, options).SerializeToString()
        except ShardlineError as error:
            assert error.field == argument and error.message.startswith(f"`{argument}")


def test_no_odd_value_of_any_argument_raises_another_error():
    for value in (*ODDITIES, *([value] for value in ODDITIES)):
        sent_or_named(value, {}, "input")
        for name in OPTIONS:
            sent_or_named(CHAT, {name: value}, name)


def test_no_odd_value_for_embed_or_rerank_raises_another_error():
    for value in (None, *ODDITIES, *([value] for value in ODDITIES), *(["a", v] for v in ODDITIES)):
        calls = [
            ("input", pooling.embed_request, value, {}),
            ("query", pooling.rerank_request, value, ["a"], {}),
            ("documents", pooling.rerank_request, "a", value, {}),
        ]
        for name in ("model", "dimensions", "normalize", "top_n", "prompt_name", "inputs"):
            calls.append((name, pooling.embed_request, "a", {name: value}))
            calls.append((name, pooling.rerank_request, "a", ["b"], {name: value}))
        for argument, translate, *arguments in calls:
            try:
                translate(*arguments)
            except ShardlineError as error:
                assert error.field == argument and error.message.startswith(f"`{argument}")


@settings(max_examples=300)
@given(KEYS, VALUES)
def test_no_nested_value_raises_another_error(key, value):
    for input in (value, [{key: value}], [{"content": [value]}], [{"tool_calls": [{key: value}]}]):
        sent_or_named(input, {}, "input")
    for name in ("tools", "tool_choice", "constraint", "json_schema", "adapters"):
        for wrapped in (value, {key: value}, [{key: value}]):
            sent_or_named(CHAT, {name: wrapped}, name)


def test_an_error_without_details_and_one_that_crosses_processes(server):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{not_listening.getsockname()[1]}") as client:
            error = refusal(client.info)
    assert (error.code, error.reason, error.field) == (grpc.StatusCode.UNAVAILABLE, None, None)
    error = refusal(server.client.generate, ["a", ""], timeout=float("inf"))
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error) and error.index == 1


def test_the_public_names_are_documented_and_options_match_the_proto():
    assert all(f"`{name}" in GUIDE for name in [*shardline.__all__, *ChatOptions.__annotations__])
    fields = {*pb.GenerateRequest.DESCRIPTOR.fields_by_name, *pb.Chat.DESCRIPTOR.fields_by_name}
    inputs = {"prompt", "token_ids", "chat", "inputs", "messages"}
    renamed = {"required_tool", "template_variables_json"}
    assert set(OPTIONS) - {"json_schema", "template_variables"} == fields - inputs - renamed
