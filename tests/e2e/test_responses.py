"""The Responses API. Every body and event must fit the `openai` package's types, and our own."""

import itertools
import json

import openai
import pytest
from openai.types import responses as spec
from pydantic import TypeAdapter

from shardline_router.api.responses import schemas
from support import agents
from support.server import RAISE, Server, wait_for

BOTH = pytest.mark.parametrize("stream", [False, True])
EVENT, OUR_EVENT = TypeAdapter(spec.ResponseStreamEvent), TypeAdapter(schemas.ResponseEvent)
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
}
WEATHER = {"type": "function", "name": "get_weather", "parameters": PARAMETERS}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
LOOKUP = {"type": "function", "name": "lookup", "parameters": {"properties": {"id": {"enum": [7]}}}}
CRM = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [LOOKUP]}
HOSTED = [{"type": "web_search"}, {"type": "from_the_future", "name": 1, "tools": "all"}]
KEY = "sesame"


def create(server, stream=False, **body):
    """Returns the response. A stream's events must add up to it."""
    status, _, text = server.fetch("/v1/responses", {"input": "Hi", "stream": stream} | body)
    assert status == 200, text
    response = replay(text) if stream else json.loads(text)
    spec.Response.model_validate(response, strict=True)
    TypeAdapter(schemas.ResponseObject).validate_python(response, strict=True)
    return response


def replay(text):
    events = []
    for block in (b for b in text.split("\n\n") if b and not b.startswith(":")):
        name, data = block.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert name == f"event: {event['type']}" and event["sequence_number"] == len(events) - 1
        EVENT.validate_python(event, strict=True)
        OUR_EVENT.validate_python(event, strict=True)
    created, in_progress, *middle, last = events
    response = last["response"]
    assert [created["type"], in_progress["type"]] == ["response.created", "response.in_progress"]
    assert last["type"] == f"response.{response['status']}"
    assert created["response"]["id"] == response["id"]
    if response["status"] == "failed":
        return response
    groups = [list(own) for _, own in itertools.groupby(middle, lambda e: e["output_index"])]
    for (added, *inner, done), item in zip(groups, response["output"], strict=True):
        assert added["type"] == "response.output_item.added" and added["item"]["id"] == item["id"]
        assert done["type"] == "response.output_item.done" and done["item"] == item
        assert {event["item_id"] for event in inner} == {item["id"]}
        if "content" in item:
            part_added, *inner, part_done = inner
            assert part_added["part"]["text"] == "" and [part_done["part"]] == item["content"]
        *deltas, whole = inner
        assert "".join(event["delta"] for event in deltas) == text_of(item) == text_of(whole)
        if item["type"] == "message":
            listed = [entry for event in deltas for entry in event["logprobs"]]
            assert listed == whole["logprobs"] == item["content"][0]["logprobs"]
    return response


def text_of(item):
    holder = item["content"][0] if "content" in item else item
    return next(holder[key] for key in ("text", "arguments", "input") if key in holder)


def summary(response):
    return [(item["type"], text_of(item)) for item in response["output"]]


def result_for(response, output="sunny"):
    call = response["output"][-1]
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}


def count(server, **body):
    status, reply = server.http("/v1/responses/input_tokens", body)
    assert status == 200, reply
    return spec.InputTokenCountResponse.model_validate(reply, strict=True).input_tokens


def chat_tokens(server, messages, **body):
    status, reply = server.http("/chat_tokenize", {"messages": messages} | body)
    assert status == 200, reply
    return len(reply["tokenize_response"])


@pytest.fixture
def api(agent):
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@BOTH
def test_reasoning_then_an_answer(agent, stream):
    response = create(agent, stream, instructions="Be brief.", metadata={"a": "b"})
    assert summary(response) == [("reasoning", agents.ANSWER_REASONING), ("message", agents.ANSWER)]
    assert response["status"] == "completed" and response["metadata"] == {"a": "b"}
    usage = response["usage"]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert usage["input_tokens"] == chat_tokens(agent, messages)
    assert usage["input_tokens"] == count(agent, input="Hi", instructions="Be brief.")
    assert (usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]) == (5, 1)


@BOTH
@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        (WEATHER, {"type": "function_call", "name": "get_weather"}),
        (CRM, {"type": "function_call", "name": "lookup", "namespace": "crm"}),
        (PATCH, {"type": "custom_tool_call", "name": "apply_patch"} | agents.CALLS["apply_patch"]),
    ],
)
def test_each_kind_of_tool_is_called_and_taken_back(agent, stream, tool, expected):
    tools, question = [*HOSTED, tool], {"role": "user", "content": "Hi"}
    first = create(agent, stream, tools=tools, store=False)
    reasoning, call = first["output"]
    assert expected.items() <= call.items() and reasoning["type"] == "reasoning"
    assert first["usage"]["input_tokens"] == count(agent, input="Hi", tools=[tool])
    history = [question, *first["output"], result_for(first)]
    second = create(agent, stream, tools=tools, input=history)
    assert summary(second)[-1] == ("message", agents.ANSWER)

    # The reply came back as one assistant message, with the name and arguments that it had.
    name = "crm__lookup" if tool is CRM else tool["name"]
    if tool is not PATCH:
        assert json.loads(call["arguments"]) == agents.CALLS[name]
    function = {"name": name, "arguments": agents.CALLS[name]}
    messages = [
        question,
        {
            "role": "assistant",
            "reasoning": text_of(reasoning),
            "tool_calls": [{"function": function}],
        },
        {"role": "tool", "content": "sunny"},
    ]
    assert count(agent, input=history) == chat_tokens(agent, messages)


@pytest.mark.parametrize("way", ["whole history", "previous_response_id", "references"])
def test_each_of_ten_turns_finds_the_last_in_the_prefix_cache(agent, way):
    common = {"instructions": f"{way}. " + "Be brief. " * 60, "tools": [WEATHER]}
    items, before = [{"role": "user", "content": "Hi"}], None
    for turn in range(10):
        if way == "previous_response_id":
            history = {"input": items[-1:], "previous_response_id": before and before["id"]}
        else:
            history = {"input": items}
        response = create(agent, turn % 2 == 1, **common, **history)
        if before:
            cached = response["usage"]["input_tokens_details"]["cached_tokens"]
            assert cached >= 0.95 * before["usage"]["total_tokens"]
        items += [
            {"type": "item_reference", "id": item["id"]} if way == "references" else item
            for item in response["output"]
        ]
        items.append(result_for(before := response, agents.AGAIN + "." * 100))


def test_tool_choice_in_each_form(server):
    closed = {"type": "object", "properties": {}}
    tools = [{"type": "function", "name": name, "parameters": closed} for name in "ab"] + [CRM]

    def called(choice):
        response = create(
            server, tools=tools, tool_choice=choice, parallel_tool_calls=False,
            max_output_tokens=120 if choice != "none" else 3, temperature=0,
        )  # fmt: skip
        assert response["tool_choice"] == choice
        return [item["name"] for item in response["output"] if "name" in item]

    assert called("none") == [] and len(called("required")) == 1
    for name in ("a", "b", "lookup"):
        one = {"type": "function", "name": name}
        assert called(one) == [name]
        assert called({"type": "allowed_tools", "mode": "required", "tools": [one]}) == [name]


def test_a_forced_custom_tool(server):
    choice = {"type": "custom", "name": "apply_patch"}
    response = create(server, True, tools=[PATCH], tool_choice=choice, max_output_tokens=60, seed=1)
    assert [item["type"] for item in response["output"]] == ["custom_tool_call"]


def test_a_strict_function_overrules_the_model(agent):
    only_oslo = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    strict = WEATHER | {"parameters": only_oslo, "strict": True}
    response = create(agent, tools=[strict], max_output_tokens=100, temperature=0)
    call = next(item for item in response["output"] if item["type"] == "function_call")
    assert json.loads(call["arguments"]) == {"city": "Oslo"}


def test_an_item_may_add_tools(agent):
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    response = create(agent, input=[added, {"role": "user", "content": "Hi"}])
    assert response["output"][-1]["name"] == "get_weather"


@BOTH
def test_structured_output(server, stream):
    schema = {
        "properties": {"a": {"enum": ["é", 2]}},
        "type": "object", "required": ["a"], "additionalProperties": False,
    }  # fmt: skip
    text = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
    response = create(server, stream, text=text, max_output_tokens=100, seed=1)
    assert json.loads(text_of(response["output"][0])) in ({"a": "é"}, {"a": 2})


@BOTH
def test_a_cut_reply_is_incomplete_and_has_the_chat_route_s_logprobs(server, stream):
    settings = {"temperature": 0, "top_logprobs": 2, "ignore_eos": True}
    response = create(server, stream, max_output_tokens=6, **settings)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    (message,) = response["output"]
    assert response["status"] == message["status"] == "incomplete"
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6, "logprobs": True}
    (choice,) = server.http("/v1/chat/completions", chat | settings)[1]["choices"]
    assert text_of(message) == choice["message"]["content"]
    pairs = zip(message["content"][0]["logprobs"], choice["logprobs"]["content"], strict=True)
    for ours, theirs in pairs:
        assert ours["bytes"] == theirs["bytes"] and len(ours["top_logprobs"]) == 2
        assert ours["logprob"] == pytest.approx(theirs["logprob"], abs=0.05)


@BOTH
def test_replies_that_end_early(agent, stream):
    cut = create(agent, stream, tools=[WEATHER], max_output_tokens=2)
    assert cut["status"] == cut["output"][-1]["status"] == "incomplete"
    silent = create(agent, stream, stop="It is", max_output_tokens=10**6)
    assert summary(silent) == [("reasoning", agents.ANSWER_REASONING), ("message", "")]


def test_a_failure_ends_the_stream_with_a_failed_response(server):
    response = create(server, True, seed=RAISE, max_output_tokens=3)
    assert response["status"] == "failed" and response["error"]["code"] == "server_error"
    assert server.http(f"/v1/responses/{response['id']}")[0] == 404
    server.wait_ready()


def test_get_list_and_delete(agent, api):
    first = create(agent, tools=[WEATHER], instructions="Only now.")
    second = create(agent, input=[result_for(first)], previous_response_id=first["id"])
    assert agent.http(f"/v1/responses/{second['id']}") == (200, second)
    whole = [{"role": "user", "content": "Hi"}, *first["output"], result_for(first)]
    assert second["usage"]["input_tokens"] == count(agent, input=whole)

    page = agent.http(f"/v1/responses/{second['id']}/input_items?order=asc")[1]
    spec.ResponseItemList.model_validate(page, strict=True)
    TypeAdapter(schemas.ResponseItems).validate_python(page, strict=True)
    assert page["data"][1:3] == first["output"] and len(page["data"]) == 4
    ids = [item["id"] for item in page["data"]]
    for order, expected in (("asc", ids), ("desc", ids[::-1])):
        listed = api.responses.input_items.list(second["id"], limit=3, order=order)
        assert [item.id for item in listed] == expected
    for query in ("limit=0", "limit=%C2%B2", "order=up", "after=msg_1"):
        assert agent.http(f"/v1/responses/{second['id']}/input_items?{query}")[0] == 400

    api.responses.delete(first["id"])
    with pytest.raises(openai.NotFoundError):
        api.responses.retrieve(first["id"])
    with pytest.raises(openai.NotFoundError, match="was deleted"):
        api.responses.create(model="agent", input="Hi", previous_response_id=second["id"])
    with pytest.raises(openai.NotFoundError):
        api.responses.retrieve(create(agent, store=False)["id"])
    wait_for(lambda: "DELETE /v1/responses/{id}" in agent.log)
    assert first["id"] not in agent.log


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
REFUSED = [
    ({"background": True}, 400, "background"),
    ({"conversation": "conv_1"}, 400, "conversation"),
    ({"prompt": {"id": "pmpt_1"}}, 400, "prompt"),
    ({"input": [IMAGE]}, 400, "input.0.content.0"),
    ({"input": []}, 400, "input"),
    ({"input": "x" * 40000}, 400, "input"),
    ({"input": [{"content": "Hi"}]}, 400, "input.0.role"),
    ({"input": [{"type": "compaction"}]}, 400, "input.0.type"),
    ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, 400, "input"),
    ({"input": [{"id": "msg_²²²²²²"}]}, 404, "input"),
    ({"previous_response_id": "resp_1"}, 404, "previous_response_id"),
    ({"model": "other"}, 404, "model"),
    ({"max_output_tokens": 0}, 400, "max_output_tokens"),
    ({"temperature": -1}, 400, "temperature"),
    ({"reasoning": {"effort": "some"}}, 400, "reasoning.effort"),
    ({"text": {"format": {"type": "json_schema"}}}, 400, "text.format"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, 400, "text.format"),
    ({"tools": [{"type": "function", "function": WEATHER}]}, 400, "tools"),
    ({"tools": [CRM | {"name": ""}]}, 400, "tools"),
    ({"tool_choice": "some"}, 400, "tool_choice"),
    ({"tool_choice": {"name": "f"}}, 400, "tool_choice.type"),
    ({"tools": [WEATHER, WEATHER]}, 400, "tools"),
    ({"tools": [CRM | {"tools": [LOOKUP] * 100}] * 2}, 400, "tools"),
    ({"tools": HOSTED, "tool_choice": {"type": "web_search"}}, 400, "tool_choice"),
    ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "f"}}, 400, "tool_choice"),
]


@BOTH
def test_refusals_name_the_field(agent, stream):
    for body, status, field in REFUSED:
        got, reply = agent.http("/v1/responses", {"input": "Hi", "stream": stream} | body)
        assert (got, reply["error"]["param"]) == (status, field), reply


@pytest.fixture(scope="module")
def small(tiny):
    flags = f"--api-key={KEY}", "--response-store-mb=1"
    with Server.serve(tiny, *flags, key=KEY) as running:
        yield running


def test_the_store_evicts_what_was_used_least_recently(small):
    def add(kib, **body):
        return create(small, max_output_tokens=1, metadata={"a": "x" * (kib << 10)}, **body)

    kept, evicted = add(400), add(400)
    add(0, previous_response_id=kept["id"])
    add(400)
    too_large = add(1024)
    assert kept["store"] and not too_large["store"]
    assert small.http(f"/v1/responses/{kept['id']}")[0] == 200
    status, reply = small.http("/v1/responses", {"previous_response_id": evicted["id"]})
    assert status == 404 and "--response-store-mb" in reply["error"]["message"]


def test_the_key_may_come_in_either_header(small):
    def status(authorization, x_api_key):
        return small.fetch("/v1/responses/a", authorization=authorization, x_api_key=x_api_key)[0]

    assert status("", KEY) == status("Bearer no", KEY) == status(f"Bearer {KEY}", "no") == 404
    assert status("", "") == status("Bearer no", "no") == status(KEY, "") == 401
