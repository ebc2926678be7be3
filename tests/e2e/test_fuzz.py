"""Generated requests, nearly all bad. None may give a 500, hang, or restart a shard."""

import json
from collections import Counter

import grpc
import pytest
import schemathesis
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from shardline_proto import generation_pb2 as pb

SIZES = pytest.mark.parametrize(
    "count", [12, pytest.param(500, marks=[pytest.mark.full, pytest.mark.timeout(1800)])]
)
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
TGI = {"inputs": "a", "parameters": {"max_new_tokens": 3, "details": True, "do_sample": True}}
RESPONSE = {"input": "a", "max_output_tokens": 3}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA, "strict": True}
RESPONSE_TOOLS = {
    "tools": [
        {"type": "namespace", "name": "n", "tools": [FUNCTION]},
        {"type": "custom", "name": "c", "format": {"type": "grammar", "definition": "start: /a/"}},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [FUNCTION]},
}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a"},
    {"type": "function_call_output", "call_id": "1", "output": "a"},
    {"type": "additional_tools", "tools": [FUNCTION]},
]
MESSAGE_TOOLS = {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
BLOCKS = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
]
VALID = [
    (
        "/v1/completions",
        {"prompt": [[5, 6]], "max_tokens": 3, "echo": True, "logprobs": 1, "logit_bias": {"5": 1}},
    ),
    (
        "/v1/completions",
        {"prompt": "a", "max_tokens": 3, "structured_outputs": {"json": SCHEMA}, "adapters": []},
    ),
    (
        "/v1/chat/completions",
        CHAT
        | {"tools": [{"function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "required"},
    ),
    (
        "/v1/chat/completions",
        CHAT | {"messages": [{"role": "assistant", "tool_calls": [CALL]}], "stream": True},
    ),
    (
        "/invocations",
        CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ),
    ("/generate", TGI),
    (
        "/generate_stream",
        TGI | {"parameters": {"max_new_tokens": 3, "grammar": {"type": "regex", "value": "a+"}}},
    ),
    ("/chat_tokenize", CHAT),
    ("/v1/responses", RESPONSE | {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    ("/v1/responses", RESPONSE | RESPONSE_TOOLS | {"stream": True, "top_logprobs": 1}),
    ("/v1/responses", RESPONSE | {"input": ITEMS, "reasoning": {"effort": "low"}}),
    ("/v1/responses/input_tokens", RESPONSE_TOOLS | {"input": ITEMS}),
    ("/v1/messages", CHAT | MESSAGE_TOOLS | {"stream": True, "stop_sequences": ["b"]}),
    ("/v1/messages", CHAT | {"messages": BLOCKS, "system": [{"type": "text", "text": "a"}]}),
    ("/v1/messages/count_tokens", MESSAGE_TOOLS | {"messages": BLOCKS}),
]
EDGES = [0, -1, 1, 2, 399, 400, 2**31 - 1, -(2**31), 2**31, 2**63, 2**64, 10**400]
TEXTS = st.text(max_size=8) | st.sampled_from(
    ["{}", "(", "\x00", "<s>", "user", "f", "x" * 5000, "🙂" * 900]
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.sampled_from([*EDGES, "\ud800"]) | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=4,
)


def examples(count):
    return settings(
        max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )


def token_limit(path):
    """The field without which a reply would fill the context."""
    return "max_output_tokens" if path.startswith("/v1/responses") else "max_tokens"


@pytest.fixture
def tally(server):
    """Counts outcomes, and checks afterwards that no shard restarted and nothing raised."""

    def state():
        return [shard.pid for shard in server.shards()], server.load.recoveries

    before, start, counted = state(), len(server.log), Counter()
    yield counted
    server.wait_idle()
    assert state() == before and "Traceback" not in server.log[start:]
    print(f"{counted.total()} requests: {dict(counted)}")


@SIZES
def test_requests_from_the_openapi_document(server, tally, count):
    document = schemathesis.openapi.from_dict(server.http("/openapi.json")[1])
    operations = [found.ok() for found in document.get_all_operations()]
    checks = [schemathesis.checks.not_a_server_error]
    schemathesis.checks.load_all_checks()
    checks += schemathesis.checks.CHECKS.get_by_names(["response_schema_conformance"])
    assert {path for path, _ in VALID} < {operation.path for operation in operations}
    assert {operation.method for operation in operations} == {"get", "post", "delete"}
    for operation in operations:
        modes = schemathesis.GenerationMode

        @examples(count if operation.method == "post" or "{" in operation.path else 1)
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
        def send(case):
            if isinstance(case.body, dict):
                case.body.setdefault(token_limit(case.path), 3)
                if isinstance(parameters := case.body.setdefault("parameters", {}), dict):
                    parameters.setdefault("max_new_tokens", 3)
            reply = case.call(base_url=server.url, timeout=120)
            tally[reply.status_code] += 1
            case.validate_response(reply, checks=checks[: 1 if "[DONE]" in reply.text else 2])

        send()
    assert tally[200] > 5 and tally[400] and tally[422]


@SIZES
def test_valid_bodies_with_one_part_corrupted(server, tally, count):
    shapes = server.http("/openapi.json")[1]["components"]["schemas"].values()
    names = sorted({name for shape in shapes for name in shape.get("properties", ())})
    names += ["$ref", "anyOf"]
    for path, body in VALID:
        assert (reply := server.fetch(path, body))[0] == 200, (path, reply)

    def corrupt(value, data):
        keys = (
            list(value)
            if isinstance(value, dict)
            else range(len(value))
            if isinstance(value, list)
            else []
        )
        if not keys:
            return data.draw(JUNK)
        key = data.draw(
            st.sampled_from(names if isinstance(value, dict) and data.draw(st.booleans()) else keys)
        )
        value = value.copy()
        value[key] = (
            corrupt(value[key], data)
            if key in keys and data.draw(st.integers(0, 3))
            else data.draw(JUNK)
        )
        return value

    @examples(2 * len(VALID) * count)
    @given(st.sampled_from(VALID), st.data())
    def send(valid, data):
        body = corrupt(valid[1], data)
        limit = token_limit(valid[0])
        body[limit] = body.get(limit) or 3
        status, _, text = server.fetch(valid[0], json.dumps(body).encode())
        tally[status] += 1
        assert status in (200, 400, 404, 422), (body, text)
        assert "server_error" not in text and "api_error" not in text, (body, text)

    send()
    assert tally[200] and tally[400] + tally[422] > count


def fields(descriptor):
    """A strategy for a few of a message's fields, each with any value of its type."""

    def value(field):
        if (inner := field.message_type) and inner.GetOptions().map_entry:
            return st.dictionaries(*map(value, inner.fields), max_size=2)
        ints = st.sampled_from([n for n in EDGES if -(2**31) <= n < 2**31])
        one = fields(inner) if inner else {
            Field.TYPE_STRING: TEXTS, Field.TYPE_BOOL: st.booleans(),
            Field.TYPE_FLOAT: st.floats(width=32), Field.TYPE_UINT64: st.integers(0, 2**64 - 1),
        }.get(field.type, ints)  # fmt: skip
        return st.lists(one, max_size=3) if field.is_repeated else one

    entries = [st.tuples(st.just(field.name), value(field)) for field in descriptor.fields]
    return st.lists(st.one_of(entries), min_size=1, max_size=3).map(dict)


@SIZES
def test_random_grpc_messages(server, tally, stack, count):
    channel = stack.enter_context(grpc.insecure_channel(server.address))
    inputs = st.sampled_from([{"prompt": "a"}, {"chat": {"messages": CHAT["messages"]}}])
    methods = st.sampled_from(["Generate", "GenerateStream", "Tokenize"])

    @examples(14 * count)
    @given(
        methods, inputs, fields(pb.GenerateRequest.DESCRIPTOR), st.just(b"") | st.binary(max_size=4)
    )
    def send(method, input, changes, tail):
        message = pb.GenerateRequest(**input, max_tokens=3)
        message.MergeFrom(pb.GenerateRequest(**changes))
        call = channel.unary_stream(f"/shardline.v1.Generation/{method}")
        try:
            list(call(message.SerializeToString() + tail, timeout=120))
            tally["OK"] += 1
        except grpc.RpcError as error:
            tally[error.code().name] += 1
            assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), (message, error)

    send()
    assert tally["OK"] and tally["INVALID_ARGUMENT"] > count
