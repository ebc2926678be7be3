"""The store of responses, and the parts of the translation that no scripted reply reaches."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline_router.api.responses.requests import ResponsesBody, Turn
from shardline_router.api.responses.store import ResponseStore, StoredResponse, item_id
from shardline_router.api.responses.tools import free_text_of
from shardline_router.core.errors import RequestError


def turn(**body):
    return Turn(ResponsesBody.parse(json.dumps({"input": "Hi"} | body).encode()), [], {})


def stored(number, history, size):
    previous_id = history[-1].id if history else None
    return StoredResponse(f"resp_{number}", previous_id, b"{}", [bytes(size)], 1)


def test_a_chain_takes_linear_memory_and_the_store_counts_it():
    store, previous_id = ResponseStore(1 << 30), None
    tracemalloc.start()
    try:
        for _ in range(200):
            one = turn(input="x" * 1000, previous_response_id=previous_id)
            store.add(one.stored(bytes(500), []), store.history(previous_id))
            previous_id = one.id
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 200 * 1500 < held < 1.1 * store.used < 200 * 3000


@given(st.lists(st.tuples(st.sampled_from("aaairg"), st.integers(0, 50), st.integers(0, 3000))))
def test_eviction_never_leaves_a_response_without_its_history(steps):
    store, ids = ResponseStore(10_000), []

    def survivors():
        return [id for id in ids if id in store._responses]

    for number, (action, pick, size) in enumerate(steps):
        picked = [None, *survivors()][pick % (len(survivors()) + 1)]
        if action == "a":
            history = store.history(picked)
            store.add(response := stored(number, history, size), history)
            ids.append(response.id)
        elif picked and action == "i":
            store.items([item_id("message", id, 0) for id in survivors()[pick % 3 :: 2]], "input")
        elif picked:
            (store.read if action == "r" else store.chain)(picked, "id")
        kept = store._responses.values()
        assert store.used == sum(response.size for response in kept) <= store.capacity
        assert {response.previous_id for response in kept} <= {None, *survivors()}


@pytest.mark.parametrize("deleted", [False, True])
def test_history_lost_during_a_reply_comes_back_unless_it_was_deleted(deleted):
    store = ResponseStore(10_000)
    store.add(stored(1, [], 5000), [])
    history = store.history("resp_1")
    if deleted:
        store.delete("resp_1", "id")
    store.add(stored(2, [], 5000), [])
    assert store.add(stored(3, history, 10), history)
    if deleted:
        with pytest.raises(RequestError, match="was deleted"):
            store.history("resp_3")
    else:
        assert [response.id for response in store.history("resp_3")] == ["resp_1", "resp_3"]


def test_a_reply_of_many_items_is_one_message():
    def said(text):
        return {"role": "assistant", "content": [{"type": "output_text", "text": text}]}

    def call(id):
        return {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}

    items = [
        {"role": "developer", "content": "Rules."},
        {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
        {"role": "user", "content": "Hi"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        *(said("One "), call("a"), said("two."), call("b")),
        *({"type": "function_call_output", "call_id": id, "output": id} for id in "ab"),
        *(said("Three."), said("Four.")),
    ]
    messages = turn(input=items).chat().messages
    assert [(message["role"], message["content"]) for message in messages] == [
        ("system", "Rules."), ("user", "Hi"), ("assistant", "One two."), ("tool", "a"),
        ("tool", "b"), ("assistant", "Three."), ("assistant", "Four."),
    ]  # fmt: skip
    assert messages[2]["reasoning_content"] == "Hm."
    assert [call["id"] for call in messages[2]["tool_calls"]] == ["a", "b"]


def test_effort_and_sampling_defaults():
    chats = [turn(reasoning={"effort": effort}).chat() for effort in (None, "none", "low")]
    assert [chat.thinking for chat in chats] == [None, False, True]
    assert chats[2].variables == {"reasoning_effort": "low"}
    request = turn(top_p=0.5).request([], {"temperature": 0.6, "top_p": 0.9})
    assert (request.temperature, request.top_p) == (0.6, 0.5)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"input": "a\\n\\u00e9", "b": 1}', "a\né"),
        ('{"input": "cut of', "cut of"),
        ('{"patch": "misnamed"}', "misnamed"),
        ('{"input": 1}', '{"input": 1}'),
        ("no JSON", "no JSON"),
    ],
)
def test_a_custom_tool_s_input(arguments, text):
    assert free_text_of(arguments) == text
