"""What a body of the Messages API becomes, where a reply would not show it."""

import json

import pytest

from shardline_router.api.messages import render
from shardline_router.api.messages.requests import MessagesBody
from shardline_router.api.messages.stream import BlockEncoder
from shardline_router.core.reply import Event, Finish, Part
from shardline_router.core.request import Constraint, Tool

QUESTION = {"role": "user", "content": "Why?"}


def translated(defaults=None, **fields):
    body = MessagesBody.parse(json.dumps({"messages": [QUESTION]} | fields).encode())
    return body.request([], defaults or {})


def text(words):
    return {"type": "text", "text": words}


def test_documents_search_results_and_tool_results_keep_their_text():
    found = {"type": "search_result", "title": "Sky", "source": "atlas", "content": [text("Blue.")]}
    note = {"type": "document", "title": "Note", "context": "Old."}
    content = [
        note | {"source": {"type": "text", "data": "Rain."}},
        {"type": "tool_result", "tool_use_id": "a", "content": [text("One:"), found]},
        {"type": "tool_result", "tool_use_id": "b"},
        {"type": "document", "source": {"type": "content", "content": [text("A"), text("B")]}},
    ]
    request = translated(messages=[{"role": "user", "content": content}, QUESTION])
    assert request.input.messages == [
        {
            "role": "tool",
            "content": "One:\n<search_result>\ntitle: Sky\nsource: atlas\nBlue.\n</search_result>",
            "tool_call_id": "a",
        },
        {"role": "tool", "content": "", "tool_call_id": "b"},
        {
            "role": "user",
            "content": "<document>\ntitle: Note\ncontext: Old.\nRain.\n</document>\n"
            "<document>\nA\nB\n</document>\nWhy?",
        },
    ]


@pytest.mark.parametrize(
    "system",
    [
        "Be brief.",
        "x-anthropic-billing-header: cch=1;\r\nBe brief.",
        [text("x-anthropic-billing-header: cch=2;"), text("Be brief.")],
    ],
)
def test_only_the_billing_line_is_dropped(system):
    messages = translated(system=system).input.messages
    assert messages == [{"role": "system", "content": "Be brief."}, QUESTION]


def test_a_system_turn_may_expire_and_may_change_the_effort():
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    answer = {"role": "assistant", "content": "So."}
    effort = {"role": "system", "output_config": {"effort": "low"}}
    chat = translated(
        messages=[QUESTION, passing, answer, QUESTION, passing, effort],
        output_config={"effort": "max"},
    ).input
    assert chat.messages == [QUESTION, answer, QUESTION, {"role": "system", "content": "Hurry."}]
    assert chat.variables == {"reasoning_effort": "low"}
    highest = translated(output_config={"effort": "max"}).input
    assert highest.variables == {"reasoning_effort": "high"}


def test_an_empty_prefill_is_no_prefill():
    chat = translated(messages=[QUESTION, {"role": "assistant", "content": []}]).input
    assert (chat.messages, chat.continue_final_message) == ([QUESTION], False)


@pytest.mark.parametrize(
    ("thinking", "switch", "budget"),
    [
        (None, None, None),
        ({"type": "adaptive"}, True, None),
        ({"type": "enabled", "budget_tokens": 1024}, True, 1024),
        ({"type": "disabled"}, False, None),
    ],
)
def test_thinking(thinking, switch, budget):
    request = translated(thinking=thinking)
    assert (request.input.thinking, request.thinking_token_budget) == (switch, budget)


def test_tools_and_formats():
    schema = {"type": "object"}
    tool = {"name": "f", "description": "Runs.", "input_schema": schema, "strict": True}
    request = translated(
        tools=[{"type": "web_fetch_20250910"}, tool | {"input_examples": [{"a": "é"}]}],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        output_format={"type": "json_schema", "schema": schema},
    )
    assert request.input.tools == [Tool("f", 'Runs.\nExample input: {"a":"é"}', schema, True)]
    assert not request.input.parallel_tool_calls
    assert request.constraint == Constraint("json_schema", schema)


def test_unset_sampling_fields_are_the_checkpoints():
    request = translated({"temperature": 0.6, "top_k": 20, "min_p": 0.1}, top_k=5)
    assert (request.temperature, request.top_k, request.min_p, request.top_p) == (0.6, 5, 0.1, 1)


def test_each_part_is_a_block_and_every_input_is_an_object():
    parts = [
        Part("text", "A"),
        Part("tool_call", "", 0, "a", "f"),
        Part("tool_call", "[1]", 1, "b", "f"),
        Part("tool_call", '{"n": N', 2, "c", "f"),
        Part("tool_call", "aN}", 2),
        Part("text", "B"),
    ]
    last = Event(0, "AB", None, 0, (), Finish.TOOL_CALLS, parts)
    sent = [
        json.loads(d) for _, d in BlockEncoder(False, ()).encode_all([last]) if type(d) is bytes
    ]
    texts = [(e["index"], e["delta"].get("text") or e["delta"].get("partial_json")) for e in sent]
    assert [entry for entry in texts if entry[1]] == [
        (0, "A"), (1, "{}"), (2, '{"INVALID_JSON":"[1]"}'), (3, '{"n":"NaN"}'), (4, "B"),
    ]  # fmt: skip
    whole = render.block(Part("tool_call", '{"n": NaN}', 0, "c", "f"), False)
    assert json.loads(render.encoded(whole))["input"] == {"n": "NaN"}
