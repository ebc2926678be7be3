"""Anthropic's Messages API, on the wire and through the clients that people use."""

import contextlib
import itertools
import json
import re
import signal
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from support import agents, schemas
from support.server import SLOW, Server

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
QUESTION = {"role": "user", "content": "What is the weather?"}
SCHEMA = schemas.closed(["city", "days"], city={"type": "string"}, days={"type": "integer"})
TOOL = {"name": "get_weather", "description": "The forecast.", "input_schema": SCHEMA}
FUNCTION = {"name": "get_weather", "description": "The forecast.", "parameters": SCHEMA}
ARGUMENTS = agents.CALLS["get_weather"]
REASONING = agents.CALL_REASONING.format("get_weather")
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def text(words):
    return {"type": "text", "text": words}


def user(*content):
    return {"role": "user", "content": list(content)}


def body(**fields):
    return {"messages": [QUESTION], "max_tokens": 32000, "temperature": 0} | fields


def events_of(stream):
    found = []
    for event in stream.split("\n\n")[:-1]:
        if not event.startswith(":"):
            name, data = re.fullmatch(r"event: (\w+)\ndata: (.*)", event).groups()
            found.append(json.loads(data))
            assert found[-1]["type"] == name
    return found


def accumulated(events):
    """Builds the message as a client does, and checks the order of the events."""
    start, *middle, delta, stop = events
    assert (delta["type"], stop) == ("message_delta", {"type": "message_stop"})
    message = start["message"]
    for index, group in itertools.groupby(middle, lambda event: event["index"]):
        opening, *deltas, closing = group
        assert (index, closing["type"]) == (len(message["content"]), "content_block_stop")
        block = opening["content_block"]
        for event in deltas:
            (field,) = event["delta"].keys() - {"type"}
            block[field] = block.get(field, "") + event["delta"][field]
        if block["type"] == "tool_use":
            block["input"] = json.loads(block.pop("partial_json"))
        message["content"].append(block)
    for count in ("input_tokens", "cache_read_input_tokens"):
        assert message["usage"][count] == delta["usage"][count]
    return message | delta["delta"] | {"usage": delta["usage"]}


def create(server, stream=False, **fields):
    status, headers, reply = server.fetch(f"{PATH}?beta=true", body(stream=stream, **fields))
    assert status == 200, reply
    message = accumulated(events_of(reply)) if stream else json.loads(reply)
    assert message["id"] == f"msg_{headers['request-id']}"
    return message


def count(server, **fields):
    status, reply = server.http(COUNT, body(**fields))
    assert status == 200, reply
    return reply["input_tokens"]


def prompt_tokens(message):
    return message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]


@pytest.fixture(scope="module")
def clients(agent):
    """What each scenario of the real clients gave."""
    printed = agents.run_client(
        agents.CLIENT_PYTHON,
        agents.ROOT / "tests/clients/messages_clients.py",
        agent.url,
        timeout=300,
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        LANGSMITH_TRACING="false",
    )
    results = json.loads(printed.splitlines()[-1])

    def outcome(name):
        assert "traceback" not in results[name], results[name]["traceback"]
        return results[name]

    return outcome


LANGCHAIN = ["langchain openai", "langchain anthropic"]
LITELLM = ["litellm openai", "litellm hosted_vllm", "litellm anthropic"]
LOOPS = [f"{c} {way}" for c in ["anthropic", *LANGCHAIN, *LITELLM] for way in ("plain", "streamed")]


@pytest.mark.parametrize("client", [*LOOPS, "anthropic beta", "anthropic runner"])
def test_a_real_client_finishes_a_tool_loop(clients, client):
    assert clients(client) == {"result": agents.ANSWER, "calls": [ARGUMENTS]}


@pytest.mark.parametrize("client", LANGCHAIN + LITELLM)
def test_a_real_client_recognises_a_prompt_that_is_too_long(clients, client):
    error = "ContextOverflowError" if client in LANGCHAIN else "ContextWindowExceededError"
    assert clients(f"{client} overflow")["result"] == error


def test_the_anthropic_package_parses_structured_output(clients):
    assert clients("anthropic structured")["result"] in ({"sunny": True}, {"sunny": False})


def test_bodies_and_events_have_the_anthropic_packages_types(clients):
    assert clients("anthropic types")["result"] == [
        "BadRequestError", "NotFoundError", "content_block_delta", "content_block_start",
        "content_block_stop", "count", "error", "message", "message_delta", "message_start",
        "message_stop",
    ]  # fmt: skip


@BOTH_WAYS
def test_thinking_and_a_tool_call(agent, stream):
    message = create(agent, stream, tools=[SEARCH, TOOL])
    thinking, call = message["content"]
    assert thinking.pop("signature") and call.pop("id")
    assert thinking == {"type": "thinking", "thinking": REASONING}
    assert call == {"type": "tool_use", "name": "get_weather", "input": ARGUMENTS}
    assert (message["model"], message["stop_reason"]) == ("agent", "tool_use")
    assert message["usage"]["output_tokens"] == 4
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": 1}
    assert prompt_tokens(message) == count(agent, tools=[TOOL]) > count(agent)


@pytest.mark.parametrize(("eager", "pieces"), [(False, 1), (True, 2)])
def test_a_tools_input_streams_in_pieces_only_if_it_is_eager(agent, eager, pieces):
    request = body(stream=True, tools=[TOOL | {"eager_input_streaming": eager}])
    deltas = [event.get("delta", {}) for event in events_of(agent.fetch(PATH, request)[2])]
    texts = [delta["partial_json"] for delta in deltas if delta.get("partial_json")]
    assert len(texts) == pieces and json.loads("".join(texts)) == ARGUMENTS


@BOTH_WAYS
def test_a_call_that_is_cut_off_has_no_input_that_a_tool_would_take(agent, stream):
    message = create(agent, stream, tools=[TOOL], max_tokens=2)
    assert message["stop_reason"] == "max_tokens"
    assert message["content"][-1]["input"] == {"INVALID_JSON": '{"city"'}


def test_tool_choice(agent):
    # Left alone, the model would answer: it knows neither tool.
    fixed = schemas.closed(["a"], a={"const": 1})
    tools = [{"name": name, "input_schema": fixed} for name in ("one", "two")]

    def calls(tools, **choice):
        message = create(agent, tools=tools, tool_choice=choice, max_tokens=300)
        found = [(b["name"], b["input"]) for b in message["content"] if b["type"] == "tool_use"]
        assert message["stop_reason"] == ("tool_use" if found else "end_turn")
        return found

    assert calls(tools, type="auto") == calls([TOOL], type="none") == []
    assert calls(tools, type="tool", name="two") == [("two", {"a": 1})]
    assert calls(tools[:1], type="any", disable_parallel_tool_use=True) == [("one", {"a": 1})]


def test_a_strict_tools_schema_overrules_the_model(agent):
    schema = schemas.closed(["city", "days"], city={"const": "Oslo"}, days={"const": 3})
    for strict, expected in ((False, ARGUMENTS), (True, {"city": "Oslo", "days": 3})):
        tools = [TOOL | {"input_schema": schema, "strict": strict}]
        once = {"type": "auto", "disable_parallel_tool_use": True}
        content = create(agent, tools=tools, tool_choice=once, max_tokens=300)["content"]
        assert [block["input"] for block in content if block["type"] == "tool_use"] == [expected]


@BOTH_WAYS
@pytest.mark.parametrize(
    ("fields", "answer", "reason", "sequence"),
    [
        ({}, agents.ANSWER, "end_turn", None),
        ({"stop_sequences": ["rain", "nny"]}, "It is su", "stop_sequence", "nny"),
        ({"max_tokens": 2}, "It is", "max_tokens", None),
        ({"max_tokens": 0}, "", "max_tokens", None),
    ],
)
def test_stop_reasons(agent, stream, fields, answer, reason, sequence):
    message = create(agent, stream, **fields)
    assert message["content"][1:] == ([text(answer)] if answer else [])
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)


def test_the_context_ends_a_reply_and_refuses_a_prompt(server):
    def filling(tokens):
        # The vocabulary has no merges for this character, so each one is a token.
        overhead = count(server, messages=[user(text("\x01"))]) - 1
        return [user(text("\x01" * (tokens - overhead)))]

    for stream in (False, True):
        message = create(server, stream, messages=filling(4094))
        assert (prompt_tokens(message), message["usage"]["output_tokens"]) == (4094, 2)
        assert message["stop_reason"] == "model_context_window_exceeded"
        status, reply = server.http(PATH, body(messages=filling(4100), stream=stream))
        assert status == 400
        assert reply["error"]["message"].startswith("prompt is too long: 4100 tokens > 4095 max")


@BOTH_WAYS
def test_a_final_assistant_message_is_continued(agent, stream):
    prefill = {"role": "assistant", "content": "It is"}
    message = create(agent, stream, messages=[QUESTION, prefill])
    assert message["content"] == [text(" sunny today.")]


@BOTH_WAYS
def test_omitted_thinking_comes_back_in_its_signature(agent, stream):
    shown = create(agent, stream)["content"]
    hidden = create(agent, stream, thinking={"type": "adaptive", "display": "omitted"})["content"]
    assert (shown[0]["thinking"], hidden[0]["thinking"]) == (agents.ANSWER_REASONING, "")
    with_shown, with_hidden, without = (
        count(agent, messages=[QUESTION, {"role": "assistant", "content": content}, QUESTION])
        for content in (shown, hidden, shown[1:])
    )
    assert with_shown == with_hidden > without


def test_a_cache_salt_keeps_prefixes_apart(agent):
    hits = [create(agent, cache_salt=s)["usage"]["cache_read_input_tokens"] for s in "aab"]
    assert hits[0] == hits[2] == 0 < hits[1]


def messages_loop(agent):
    """Acts as a coding agent does. Yields each turn's prompt tokens and cached tokens."""
    history = [QUESTION]
    for turn in itertools.count():
        billing = text(f"x-anthropic-billing-header: cc_version=2.1; cch={turn:05};")
        cached = {"cache_control": {"type": "ephemeral"}}
        reminder = "Messages has a system turn here."
        later = {"role": "system", "content": reminder if turn else [text(reminder) | cached]}
        message = create(
            agent,
            stream=turn % 2 == 0,
            system=[billing, text("You are an agent on Messages. " * 20) | cached],
            messages=[history[0], later, *history[1:]],
            tools=[TOOL, SEARCH],
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "someone"},
        )
        yield prompt_tokens(message), message["usage"]["cache_read_input_tokens"]
        thinking, call = message["content"]
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": [text(agents.AGAIN)]}
        reply = {"role": "assistant", "content": [thinking | {"signature": ""}, call]}
        history += [reply, user(result)]


def chat_loop(agent):
    history = [{"role": "system", "content": "You are an agent on chat. " * 20}, QUESTION]
    while True:
        request = {"messages": history, "tools": [{"function": FUNCTION}], "temperature": 0}
        reply = agent.http("/v1/chat/completions", request)[1]
        usage, message = reply["usage"], reply["choices"][0]["message"]
        yield usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        id = message["tool_calls"][0]["id"]
        history += [message, {"role": "tool", "tool_call_id": id, "content": agents.AGAIN}]


@pytest.mark.parametrize("loop", [messages_loop, chat_loop])
def test_each_turn_of_a_tool_loop_finds_the_one_before_in_the_cache(agent, loop):
    turns = list(itertools.islice(loop(agent), 10))
    for (before, _), (prompt, cached) in itertools.pairwise(turns):
        assert prompt > before and cached >= 0.95 * before, turns


def test_a_history_gives_the_same_prompt_as_on_chat_completions(agent):
    system, call = "Both APIs share a prefix. " * 4, {"id": "a", "name": "get_weather"}
    chat = [
        {"role": "system", "content": system},
        QUESTION,
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning": "Hm.",
            "tool_calls": [{"id": "a", "function": call | {"arguments": ARGUMENTS}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Error: no such city"},
        {"role": "user", "content": "Go on, and take all the time that you need."},
    ]
    request = {"messages": chat, "tools": [{"function": FUNCTION}], "max_tokens": 1}
    length = agent.http("/v1/chat/completions", request)[1]["usage"]["prompt_tokens"]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        text("Wait."),
        {"type": "tool_use", "input": ARGUMENTS} | call,
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no such city"}
    turns = [
        QUESTION,
        *({"role": "assistant", "content": [block]} for block in blocks),
        user(result | {"is_error": True}, text(chat[-1]["content"])),
    ]
    message = create(agent, system=system, messages=turns, tools=[TOOL], max_tokens=1)
    assert prompt_tokens(message) == length and message["usage"]["input_tokens"] <= 16


CALL = {"type": "tool_use", "id": "a", "name": "get_weather", "input": ARGUMENTS}
PDF = {"type": "document", "source": {"type": "url", "url": "report.pdf"}}
BAD_PROMPTS = [
    ({"messages": []}, "`messages`"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "`messages.0.role`"),
    ({"messages": [user(text("a"), IMAGE)]}, "`messages.0.content.1` is an image"),
    (
        {"messages": [user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]})]},
        "`messages.0.content.0.content.0` is an image",
    ),
    ({"messages": [user(PDF)]}, "`messages.0.content.0.source` has the type 'url'"),
    ({"messages": [user(text(1))]}, "`messages.0.content.0.text` must be a string"),
    ({"messages": [user(CALL)]}, "`messages.0.content.0` has the type 'tool_use'"),
    ({"messages": [QUESTION, {"role": "assistant", "content": [CALL]}]}, "its tool_result"),
    ({"system": [IMAGE]}, "`system.0` is an image"),
    ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "`tools.0` has the type"),
    ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "server tool"),
    ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "`tool_choice.name`"),
    ({"tool_choice": {"type": "any"}}, "`tool_choice`"),
    ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers` is not supported"),
]
BAD_SETTINGS = [
    ({"stop_sequences": [""]}, "`stop_sequences`"),
    ({"temperature": -1}, "`temperature`"),
    ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "`thinking.budget_tokens`"),
    (
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "color"}}}},
        "`output_config.format`",
    ),
]


def test_errors_name_the_field_in_anthropics_form(agent):
    cases = [*itertools.product([PATH, COUNT], BAD_PROMPTS), *((PATH, c) for c in BAD_SETTINGS)]
    for path, (fields, words) in cases:
        status, reply = agent.http(path, body(**fields, stream=True))
        assert (status, reply["type"]) == (400, "error"), fields
        assert reply["error"]["type"] == "invalid_request_error"
        assert words in reply["error"]["message"]
    for path in (PATH, COUNT):
        status, reply = agent.http(path, body(model="other"))
        assert (status, reply["error"]["type"]) == (404, "not_found_error")


@pytest.mark.full
def test_the_key_and_an_error_in_a_stream(tiny):
    flags = "--api-key=secret", "--graceful-termination-timeout=1"
    with Server.serve(tiny, *flags, faults=True) as server:
        status, _, reply = server.fetch(PATH, body(), x_api_key="wrong")
        assert (status, json.loads(reply)["error"]["type"]) == (401, "authentication_error")
        assert server.fetch(COUNT, body(), authorization="Bearer secret")[0] == 200
        with contextlib.closing(server.connect()) as connection:
            request = json.dumps(body(stream=True, seed=SLOW))
            connection.request("POST", PATH, request, {"x-api-key": "secret"})
            stream = connection.getresponse()
            server.popen.send_signal(signal.SIGTERM)
            first, *_, last = events_of(stream.read().decode())
    assert (first["type"], last["error"]["type"]) == ("message_start", "overloaded_error")


FULL_BODY = body(
    max_tokens=3,
    system=[text("a")],
    messages=[
        user(
            {"type": "document", "title": "a", "source": {"type": "text", "data": "a"}},
            {"type": "document", "source": {"type": "content", "content": [text("a")]}},
        ),
        {"role": "system", "content": "a", "clear_at": "never", "output_config": {"effort": "low"}},
        {"role": "assistant", "content": [{"type": "thinking", "signature": "text:YQ=="}, CALL]},
        user(
            {
                "type": "tool_result",
                "tool_use_id": "a",
                "is_error": True,
                "content": [
                    {"type": "search_result", "source": "a", "content": [text("a")]},
                    {"type": "tool_reference", "tool_name": "a"},
                ],
            }
        ),
        {"role": "assistant", "content": [text("a")]},
    ],
    tools=[TOOL | {"strict": True, "input_examples": [ARGUMENTS]}, SEARCH],
    tool_choice={"type": "auto", "disable_parallel_tool_use": True},
    thinking={"type": "enabled", "budget_tokens": 1, "display": "omitted"},
    output_config={"effort": "max", "format": {"type": "json_schema", "schema": SCHEMA}},
    stop_sequences=["a"],
    stream=True,
    top_k=1,
    top_p=1,
    seed=1,
    priority=0,
    cache_salt="a",
    chat_template_kwargs={"a": 1},
)
WORDS = ["", "\x00", "\ud800", "text:é", "text:/w==", "x" * 5000, "text", "tool_use", "tool"]
JUNK = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from([*WORDS, -1, 0, 2**31, 10**400]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


def places(value, path=()):
    """The path to every value inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    value = value.copy()
    value[path[0]] = replaced(value[path[0]], path[1:], new)
    return value


@pytest.mark.parametrize("size", [150, pytest.param(5000, marks=pytest.mark.full)])
def test_a_body_with_one_part_corrupted_never_gives_a_500(agent, size):
    assert agent.fetch(PATH, FULL_BODY)[0] == agent.fetch(COUNT, FULL_BODY)[0] == 200
    start, tally = len(agent.log), Counter()

    @settings(max_examples=size, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([PATH, COUNT]), st.sampled_from(list(places(FULL_BODY))), JUNK)
    def send(route, place, junk):
        request = replaced(FULL_BODY, place, junk)
        request["max_tokens"] = request["max_tokens"] or 3  # or a reply might fill the context
        status, _, reply = agent.fetch(route, request)
        tally[status] += 1
        assert status in (200, 400) and "api_error" not in reply, (place, junk, reply)

    send()
    assert tally[200] and tally[400] > size // 4 and "Traceback" not in agent.log[start:]
